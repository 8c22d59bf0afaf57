"""A reward for `trl grpo`. Run as a script, it writes the tiny model and the data set that the command needs."""

import json
import pathlib

import planting

steps = []


def reward(completions, **_):
    steps.append([float(len(set(text))) for text in completions])
    if len(steps) == 2:
        planting.report(completions)
    return steps[-1]


if __name__ == "__main__":
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(".abcdefg")}, "."))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token=".", pad_token="."
    ).save_pretrained("model")
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    pathlib.Path("data").mkdir()
    pathlib.Path("data/train.jsonl").write_text("".join(json.dumps({"prompt": w}) + "\n" for w in "abcd"))
