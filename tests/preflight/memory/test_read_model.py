import json

import pytest

from rankrun_preflight.memory import ModelError, Training, assess, device_named, read_model

PARAMETERS = 70_553_706_496
HEAD = 128256 * 8192


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n}", ",\n}"),
        lambda text: text.replace("\n}", ', // it\'s "last"\n}'),
        lambda text: "# mine\n/* a\nblock */" + text,
        lambda text: text.replace("{", '{"url": "https://a.example/#b,} \\" /*",'),
        lambda text: text.replace("8192", "8192.0"),
        lambda text: text.replace("8192", '"8192"').replace("llama", " Llama "),
    ],
    ids=["bom", "utf16", "crlf", "comma", "comma-comment", "comments", "marks-in-string", "float", "typed"],
)
def test_files_as_people_save_them(save, model_from, llama_70b_values):
    assert model_from(save(json.dumps(llama_70b_values, indent=1))).shape.parameters == PARAMETERS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "config.json is empty"),
        ('{\n"a": oops}', "config.json:2:6: this is not JSON"),
        ("[1]", "one JSON object"),
        ('{"bos_token": "<s>"}', "not a Hugging Face model config"),
        ("[" * 200_000, "nested too deeply"),
        ('"\\' * 200_000, "not JSON"),
        (" " * (9 << 20), "larger than the limit"),
        (b"\x80\x02", "not UTF-8"),
    ],
    ids=["empty", "syntax", "list", "tokenizer", "deep", "quotes", "huge", "binary"],
)
def test_unusable_files_name_the_cause(content, cause, model_from):
    with pytest.raises(ModelError, match=cause):
        model_from(content)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("hidden_size", value) for value in (-1, 0, 1.5, True, "big", {}, float("nan"), 10**400)),
        ("tie_word_embeddings", "no"),
        ("model_type", 3),
        ("text_config", "llama"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_wrong_values_name_the_key(key, value, model_from, llama_70b_values):
    with pytest.raises(ModelError, match=rf"config.json: {key} must be"):
        model_from({**llama_70b_values, key: value})


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("meta-llama/Llama-3-8B", "hub name"),
        ("modle.json", "did you mean model.json"),
        (".", "has no config.json"),
    ],
)
def test_missing_paths(path, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.json").touch()
    with pytest.raises(ModelError, match=cause):
        read_model(path)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "mamba"}, "'mamba'"),
        ({"model_type": None}, "no model_type"),
        ({"vocab_size": None}, "no vocab_size"),
        ({"intermediate_size": [1, 2]}, "layer to layer"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "dense and expert"),
    ],
)
def test_what_cannot_be_counted_is_unchecked(changes, reason, model_from, llama_70b_values):
    budget = assess(model_from({**llama_70b_values, **changes}), Training(), device_named("t4"))
    assert budget.check().status == "unchecked"
    for said in (budget.check().note, budget.render(), budget.to_json()["unchecked"]):
        assert reason in said


def test_a_multimodal_config_counts_its_text_model_and_says_so(model_from, llama_70b_values):
    model = model_from({"model_type": "llava", "tie_word_embeddings": True, "text_config": llama_70b_values})
    assert model.shape.parameters == PARAMETERS - HEAD
    assert "text model alone" in assess(model, Training(), device_named("t4")).check().note


@pytest.mark.parametrize(("task", "head"), [("CausalLM", HEAD), ("SequenceClassification", 0)])
def test_only_a_generating_model_has_a_head(task, head, model_from, llama_70b_values):
    model = model_from({**llama_70b_values, "architectures": [f"LlamaFor{task}"]})
    assert model.shape.parameters == PARAMETERS - HEAD + head


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_an_fp32_checkpoint_sets_the_assumption_but_not_the_bound(key, model_from, llama_70b_values):
    figures = assess(
        model_from({**llama_70b_values, key: "float32"}), Training(), device_named("t4")
    ).to_json()
    assert figures["expected"]["settings"]["precision"] == "fp32"
    assert figures["at_least"]["settings"]["precision"] == "bf16"
