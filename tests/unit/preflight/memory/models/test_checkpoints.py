import json

import pytest

from rankrun_preflight.memory.models import read_model

NOVEL = {
    "model_type": "novel",
    "architectures": ["NovelForCausalLM"],
    "vocab_size": 100,
    "num_hidden_layers": 1,
}
TABLE = {"model.embed_tokens.weight": ("BF16", 100, 8)}
LAYER = {"model.layers.0.mlp.weight": ("BF16", 32, 8)}
PARAMETERS = 100 * 8 + 32 * 8


def test_one_copy_of_the_weights_is_counted(read, save_weights):
    save_weights("model.safetensors", {**TABLE, **LAYER})
    for other in ("model.fp16", "consolidated", "adapter_model", "optimizer"):
        save_weights(f"{other}.safetensors", TABLE)
    model = read(NOVEL)
    assert (model.parameters, model.stored_bytes, model.dtype) == (PARAMETERS, 2 * PARAMETERS, "bfloat16")
    assert (model.shape, model.exact) == (None, False)
    assert "stored weights" in model.caveat


@pytest.mark.parametrize("pattern", ["model-{}-of-2", "model.fp16-{}-of-2", "model-{}-of-2.fp16"])
def test_shards_without_an_index(pattern, read, save_weights):
    save_weights(pattern.format(1) + ".safetensors", TABLE)
    assert read(NOVEL).stored_bytes == 0
    save_weights(pattern.format(2) + ".safetensors", LAYER)
    assert read(NOVEL).stored_bytes == 2 * PARAMETERS


def test_an_index_names_the_shards(read, save_weights, tmp_path):
    save_weights("model-1-of-1.safetensors", TABLE)
    shards = {"a": save_weights("a.safetensors", TABLE), "b": save_weights("b.safetensors", LAYER)}
    index = {"weight_map": {name: path.name for name, path in shards.items()}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert read(NOVEL).stored_bytes == 2 * PARAMETERS
    shards["b"].unlink()
    assert read(NOVEL).stored_bytes == 0


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:40],
        lambda data: data[:-1],
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
        lambda data: (1 << 40).to_bytes(8, "little") + data[8:],
    ],
    ids=["empty", "cut-header", "cut-data", "pointer", "huge-header"],
)
def test_a_broken_file_is_passed_over(spoil, read, save_weights, llama):
    path = save_weights("model.safetensors", TABLE)
    path.write_bytes(spoil(path.read_bytes()))
    assert read(llama).stored_bytes == 0
    save_weights("model.fp16.safetensors", TABLE)
    assert read(llama).stored_bytes == 1600


def test_weights_beside_a_file_of_another_name_are_not_its_own(save_weights, llama, tmp_path):
    save_weights("model.safetensors", TABLE)
    (tmp_path / "larger.json").write_text(json.dumps(llama))
    assert read_model(str(tmp_path / "larger.json")).stored_bytes == 0


@pytest.mark.parametrize(
    ("tensor", "changes", "added"),
    [
        ({"lm_head.weight": ("BF16", 100, 8)}, {}, 0),
        ({"lm_head.weight": ("BF16", 100, 8)}, {"tie_word_embeddings": False}, 800),
        ({"lm_head.dense.weight": ("BF16", 8, 8)}, {"architectures": ["NovelModel"]}, 0),
        ({"model.layers.1.mlp.weight": ("BF16", 32, 8)}, {}, 0),
        ({f"model.layers.0.experts.{n}.weight": ("BF16", 4, 8) for n in range(3)}, {}, 96),
        ({"mtp.layers.0.mlp.weight": ("BF16", 32, 8)}, {}, 0),
        ({"h.0.attn.bias": ("F32", 1, 1, 8, 8), "rotary.inv_freq": ("F32", 4), "ids": ("I64", 9)}, {}, 0),
        ({"q.weight": ("F8_E4M3", 8, 8), "q.weight_scale_inv": ("F32", 2, 2)}, {}, 64),
        (
            {"q.qweight": ("I32", 1, 8), "q.qzeros": ("I32", 1, 1), "q.scales": ("F16", 1, 8)},
            {"quantization_config": {"quant_method": "gptq", "bits": 4}},
            64,
        ),
        (
            {"q.weight": ("U8", 32, 1), "q.weight.absmax": ("F32", 1)},
            {"quantization_config": {"load_in_4bit": True}},
            64,
        ),
    ],
    ids=[
        "tied",
        "untied",
        "unused-head",
        "draft-layer",
        "experts",
        "draft-head",
        "buffers",
        "fp8",
        "gptq",
        "nf4",
    ],
)
def test_only_what_is_sure_to_be_a_parameter_counts(tensor, changes, added, read, save_weights):
    save_weights("model.safetensors", {**TABLE, **LAYER, **tensor})
    assert read({**NOVEL, **changes}).parameters == PARAMETERS + added


def test_stored_weights_complete_an_unknown_multimodal_model(read, save_weights):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    save_weights("model.safetensors", {**TABLE, **LAYER, "tower.weight": ("BF16", 50, 50)})
    model = read({**NOVEL, "text_config": {**NOVEL, **sizes, "model_type": "llama"}})
    assert model.parameters == model.shape.parameters == PARAMETERS + 2500


def test_a_stored_head_unties_t5(read, save_weights):
    sizes = {"d_model": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1, "vocab_size": 100}
    config = {"model_type": "t5", **sizes, "tie_word_embeddings": False}
    bound = read(config)
    save_weights("model.safetensors", {"lm_head.weight": ("F32", 100, 8)})
    assert (bound.exact, read(config).exact, read(config).parameters) == (False, True, bound.parameters + 800)
