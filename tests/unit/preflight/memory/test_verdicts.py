import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from rankrun_preflight.memory.budget import assess
from rankrun_preflight.memory.check import assess_request
from rankrun_preflight.memory.description import JobDescription, LayoutError
from rankrun_preflight.memory.device import GIB, Device, device_named
from rankrun_preflight.memory.models.shape import Component, Model
from rankrun_preflight.memory.request import MemoryRequest, ScriptContext, read_settings

TWO_TRN1_HOSTS = {"world_size": 64, "tp": 32, "micro_batch": 8, "seq_len": 4096}
SMALL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
EIGHT_B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


@pytest.fixture
def llama_1b(model_from, llama_70b_values):
    return model_from({**llama_70b_values, **SMALL, "tie_word_embeddings": True})


@pytest.fixture
def llama_8b(model_from, llama_70b_values):
    return model_from({**llama_70b_values, **EIGHT_B})


def budget(model, device="trn1", preset="", inferred=None, **given):
    device = device_named(device) if isinstance(device, str) else device
    return assess(JobDescription(model, device, given, preset, inferred or {}))


def check(*job, **given):
    return budget(*job, **given).check()


def peak(*job, **given):
    return budget(*job, **given).fit.worst.terms


def test_70b_on_two_trn1_hosts_is_refused_with_layouts_that_fit(llama_70b):
    result = check(llama_70b, **TWO_TRN1_HOSTS)
    (finding,) = result.findings
    assert (result.status, finding.code) == ("fail", "memory-exceeded")
    assert result.note == "at least 17.37 of 16 GiB per NeuronCore"
    assert finding.message.splitlines()[0].endswith("no batch size helps")
    assert "2,331,910,144 per NeuronCore" in finding.message
    lines = finding.render().splitlines()
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 110
    pasted = re.findall(r"((?:--\S+ \S+\s+)+)\(expect", finding.fix)
    assert len(pasted) == 3
    assert "--world-size" not in pasted[0]
    for options in pasted:
        pairs = re.findall(r"--(\S+) (\S+)", options)
        change = {name.replace("-", "_"): int(value) if value.isdigit() else value for name, value in pairs}
        assert check(llama_70b, **TWO_TRN1_HOSTS | change).status == "pass"


@pytest.mark.parametrize("preset", ["", "neuronx-distributed"])
@pytest.mark.parametrize("world_size", [256, 1024])
def test_the_recipe_that_aws_publishes_passes(world_size, preset, llama_70b):
    recipe = {"world_size": world_size, "tp": 32, "pp": 8, "micro_batch": 1, "seq_len": 4096}
    assert check(llama_70b, "trn1", preset, **recipe).status == "pass"


@pytest.mark.parametrize(
    "change",
    [{"zero": 1}, {"pp": 2}, {"optimizer": "adafactor"}, {"lora_rank": 16}, {"offload": "optimizer"}],
)
def test_similar_jobs_that_could_fit_only_warn(change, llama_70b):
    result = check(llama_70b, **TWO_TRN1_HOSTS | change)
    assert (result.status, result.findings[0].code) == ("warn", "memory-tight")


def test_it_says_when_more_hosts_are_needed(llama_70b):
    refused = budget(llama_70b, "v6e-16", "maxtext")
    assert "more hosts are needed" in refused.check().findings[0].fix
    assert all(suggestion.options["world_size"] > 16 for suggestion in refused.suggestions)


def test_the_largest_batch_is_the_last_that_fits(llama_8b):
    job = {"world_size": 8, "seq_len": 4096}
    batch = budget(llama_8b, "h100", "torchtitan", **job).largest_batch
    verdicts = [
        budget(llama_8b, "h100", "torchtitan", **job, micro_batch=batch + more).verdict for more in (0, 1)
    ]
    assert verdicts == ["fits", "uncertain"]


def test_a_refusal_for_the_batch_names_the_largest_that_might_fit(llama_1b):
    job = {"micro_batch": 64, "seq_len": 4096, "activation_checkpointing": "none"}
    message = check(llama_1b, "h100", **job).findings[0].message
    batch = int(re.search(r"micro-batch of (\d+) or less might fit", message)[1])
    assert check(llama_1b, "h100", **job | {"micro_batch": batch}).status == "warn"
    assert check(llama_1b, "h100", **job | {"micro_batch": batch + 1}).status == "fail"
    assert check(llama_1b, "h100", micro_batch=64, seq_len=4096).status == "warn"


def test_a_refusal_for_the_length_says_so(llama_1b):
    assert (
        "no batch size helps at this sequence length"
        in check(llama_1b, "t4", seq_len=1 << 22).findings[0].message
    )
    assert check(llama_1b, "t4", seq_len=1 << 22, world_size=32, cp=32).status == "warn"


def test_an_unstated_precision_never_refuses(llama_1b):
    assert check(llama_1b, "t4", precision="fp32").status == "fail"
    assert check(llama_1b, "t4").status == "warn"


def test_an_inferred_setting_can_save_a_job_but_not_refuse_one(llama_1b, llama_8b):
    heavy = {
        "precision": "fp32",
        "engine": "deepspeed",
        "micro_batch": 64,
        "seq_len": 8192,
        "preset": "hf-trainer",
    }
    assert check(llama_1b, "t4", inferred=heavy).status == "warn"
    assert check(llama_8b, "t4").status == "fail"
    assert check(llama_8b, "t4", inferred={"model": "config.json"}).status == "warn"
    assert check(llama_8b, "l40s", inferred={"lora_rank": 8}).status == "pass"


def test_a_presets_variable_defaults_do_not_refuse(llama_8b):
    job = {"world_size": 8, "micro_batch": 6, "seq_len": 8192}
    assert budget(llama_8b, "h100", "torchtitan", **job).verdict == "uncertain"
    stated = {"loss": "full", "activation_checkpointing": "full"}
    assert budget(llama_8b, "h100", "torchtitan", **job, **stated).verdict == "will-not-fit"


def test_every_setting_is_shown_with_its_source(llama_8b):
    job = JobDescription(
        llama_8b, device_named("h100"), {"tp": 2}, "megatron", {"seq_len": 99}, {"seq_len": "ds.json"}
    )
    text = assess(job).text()
    for shown in (
        "Given: --tp 2",
        "Read from ds.json: --seq-len 99",
        "Default of megatron:",
        "Assumed: --world-size 2",
    ):
        assert shown in text


def test_experts_may_be_spread_over_the_ranks(model_from, llama_70b_values):
    experts = {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2}
    model = model_from({**llama_70b_values, **SMALL, **experts})
    assert check(model, "h100").status == "fail"
    assert check(model, "h100", world_size=8).status == "warn"
    assert check(model, "h100", world_size=8, ep=1).status == "fail"
    assert check(model, "h100", world_size=8, ep=8).status == "pass"
    both, alone = (peak(model, "h100", workload="inference", tp=8, ep=ep).weights for ep in (8, 1))
    assert both == alone  # the same eight ranks cannot split the experts twice
    with pytest.raises(LayoutError, match="divide the model's 16 experts"):
        check(model, "h100", world_size=6, ep=3)


@pytest.mark.parametrize(("degrees", "cores"), [({}, 8), ({"tp": 2}, 8), ({"pp": 2}, 16), ({"cp": 3}, 24)])
def test_an_unstated_world_size_is_the_smallest_that_holds_the_experts(
    degrees, cores, model_from, llama_70b_values
):
    model = model_from({**llama_70b_values, "model_type": "mixtral", "num_local_experts": 8})
    assert budget(model, "h100", ep=8, **degrees).fit.job.usual.settings.world_size == cores


def test_hybrid_sharding_holds_what_the_smaller_job_holds(llama_8b):
    hybrid, small = (peak(llama_8b, "h100", zero=3, world_size=ranks, shard_size=8) for ranks in (64, 8))
    assert hybrid == small
    assert peak(llama_8b, "h100", zero=3, world_size=64).weights == pytest.approx(small.weights / 8)


def test_the_first_stage_holds_a_micro_batch_for_each_stage(llama_8b):
    job = {"pp": 4, "seq_len": 8192, "loss": "fused"}
    one, two, many = (
        budget(llama_8b, "h100", "megatron", **job, grad_accum=count).fit for count in (1, 2, 64)
    )
    assert many.worst.stage == 0
    each = two.peaks["forward"].terms.activations - one.peaks["forward"].terms.activations
    assert many.peaks["forward"].terms.activations == pytest.approx(4 * each, rel=0.1)


def test_the_kv_cache_keeps_whole_heads(llama_70b):
    job = {"workload": "inference", "micro_batch": 2, "seq_len": 1024}
    whole = 2 * 1024 * 80 * 2 * 8 * 128 * 2
    assert [peak(llama_70b, "h100", **job, tp=tp).kv_cache for tp in (1, 8, 16)] == [
        whole,
        whole // 8,
        whole // 8,
    ]
    assert peak(llama_70b, "h100", **job, kv_cache="fp8").kv_cache == whole // 2


def test_loading_that_fails_although_the_model_fits(llama_8b):
    job = {"workload": "inference", "tp": 2, "seq_len": 512}
    assert check(llama_8b, "inf2", **job).status == "pass"
    # CUDA cuts the block to size.
    assert check(llama_8b, "l4", **job, loading="transformers").status == "pass"
    (warning,) = check(llama_8b, "neuron:12", **job, loading="transformers").findings
    assert warning.message.startswith("possible OOM while loading, although the model fits once loaded")
    (refusal,) = check(llama_8b, "neuron:12", **job, loading="whole").findings
    assert refusal.message.startswith("OOM while loading, although the model fits once loaded")
    assert (refusal.severity, "--loading sharded" in refusal.fix) == ("error", True)


def test_an_unknown_architecture_is_refused_or_unchecked_but_never_passes():
    model = Model("config.json", 10**10, exact=False, caveat="its layers are not understood")
    assert check(model, "t4").status == "fail"
    result = check(model, "b300", precision="bf16")
    assert result.status == "unchecked"
    assert re.fullmatch(r"at least 74.51 of \S+ GiB per GPU; its layers are not understood", result.note)


def test_a_pipelines_parts_may_take_turns():
    parts = (Component("transformer", 12 * 10**9), Component("text_encoder", 5 * 10**9))
    flux = Model("model_index.json", 17 * 10**9, components=parts, is_pipeline=True)
    assert [check(flux, device).status for device in ("t4", "rtx4090", "h100")] == [
        "fail",
        "warn",
        "unchecked",
    ]
    assert check(flux, "rtx4090", offload="none").status == "fail"
    assert check(flux, "t4", offload="weights").status == "unchecked"


def test_between_the_usable_and_the_most_is_a_warning(llama_1b):
    with_swap = Device("cpu", "cpu", usable_bytes=4 * GIB, most_bytes=16 * GIB)
    assert check(llama_1b, with_swap).status == "warn"
    (finding,) = check(llama_1b, replace(with_swap, most_bytes=4 * GIB)).findings
    assert finding.severity == "error"
    assert "--world-size" not in finding.fix


@pytest.mark.parametrize(
    ("impossible", "cause", "possible"),
    [
        ({"world_size": 48, "tp": 32}, "multiple of 32, not 48", {"world_size": 48, "tp": 16}),
        ({"pp": 83}, "80 layers", {"pp": 82}),
        ({"pp": 8, "virtual_stages": 11}, "80 layers", {"pp": 8, "virtual_stages": 10}),
        ({"tp": 24}, "64 attention heads; these do: 1, 2, 4", {"tp": 64}),
        ({"tp": 0}, "--tp must be from 1", {"tp": 1}),
        ({"zero": 4}, "--zero must be one of", {"zero": 3}),
        ({"ep": 2}, "has none", {"ep": 1}),
        ({"world_size": 8, "shard_size": 3}, "must divide the 8 ranks", {"world_size": 8, "shard_size": 4}),
        ({"quantization": "int4", "lora_rank": 0}, "cannot be trained", {"quantization": "int4"}),
        ({"optimizer": "adma"}, "did you mean adam", {"optimizer": "adam"}),
        ({"microbatch": 1}, "did you mean micro_batch", {"micro_batch": 1}),
    ],
)
def test_impossible_options(impossible, cause, possible, llama_70b):
    with pytest.raises(LayoutError, match=cause):
        budget(llama_70b, "h100", **impossible)
    assert budget(llama_70b, "h100", **possible).fit.worst.expected > 0


def test_neuron_pads_heads(llama_70b):
    assert check(llama_70b, "inf2", workload="inference", tp=24).status == "pass"


def test_json_gives_whole_bytes(llama_70b):
    report = json.loads(json.dumps(budget(llama_70b, **TWO_TRN1_HOSTS).to_json()))
    assert report["at_least"]["bytes"]["peak"] == 8 * report["parameters_per_core"] == 8 * 2_331_910_144
    sizes = report["expected"]["bytes"]
    assert {"weights", "gradients", "optimizer", "activations", "logits", "buffers", "peak"} <= sizes.keys()
    assert {type(size) for size in sizes.values()} == {int}
    assert report["given"] == {**TWO_TRN1_HOSTS, "pp": 1, "cp": 1} | dict.fromkeys(
        ["zero", "precision", "optimizer", "activation_checkpointing"]
    )
    assert [phase["name"] for phase in report["phases"]] == ["load", "forward", "backward", "optimizer step"]


def test_json_credits_the_script_only_with_what_was_taken_from_it(llama_70b):
    arguments = "--model_name_or_path other --per_device_train_batch_size 2 --max_length 64".split()
    request, script = (
        MemoryRequest(llama_70b, device_named("h100"), {"seq_len": 8}),
        ScriptContext("t.py", arguments, {}),
    )

    def read_from(request):
        return set(assess_request(request, script, read_settings(request, script), 1).to_json()["read_from"])

    assert read_from(request) == {"micro_batch", "preset"}
    assert read_from(replace(request, preset="torchtune")) == {"micro_batch"}


def test_answering_imports_no_framework(llama_70b_file):
    script = "import sys, rankrun; rankrun.memory.estimate(sys.argv[1], 'trn1'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, llama_70b_file], text=True).split()
    assert {"torch", "jax", "transformers", "numpy", "pynvml", "psutil", "asyncio"}.isdisjoint(modules)


def test_settings_that_imply_others(llama_8b):
    for implying in ({"engine": "fsdp2"}, {"shard_size": 8}):
        assert peak(llama_8b, "h100", world_size=8, **implying) == peak(
            llama_8b, "h100", world_size=8, zero=3
        )
    assert peak(llama_8b, "cpu", workload="inference", offload="weights").weights > 14 * GIB


@pytest.mark.parametrize(
    ("script", "options", "settled"),
    [
        (ScriptContext("job.py", [], {}, frozenset({"saves-memory"})), {}, {"zero": 0}),
        (ScriptContext("job.py", ["--lora_rank", "8"], {}), {}, {"zero": 0}),
        (ScriptContext("job.py", ["--deepspeed", "missing.json"], {}), {}, {"zero": 0}),
        (ScriptContext("job.py", ["--do_eval"], {}), {}, {"workload": "training"}),
        (ScriptContext("job.py", [], {}, device_count=1, drives_many=True), {}, {"zero": 0}),
        (
            ScriptContext("job.py", [], {}, frozenset({"loads-to-device"})),
            {"workload": "inference"},
            {"world_size": 1},
        ),
        (
            ScriptContext("job.py", [], {}, frozenset({"saves-memory"})),
            {"workload": "inference"},
            {"quantization": "none"},
        ),
    ],
)
def test_signs_of_a_smaller_job_only_warn(script, options, settled, llama_70b):
    def status(given):
        request = MemoryRequest(llama_70b, device_named("h100"), given)
        return assess_request(request, script, read_settings(request, script), 1).check().status

    assert (status(options), status(options | settled)) == ("warn", "fail")


def test_vllm_starts_its_own_workers(llama_70b):
    request, script = (
        MemoryRequest(llama_70b, device_named("h100"), {"tp": 4}, "vllm"),
        ScriptContext("job.py", [], {}, device_count=1),
    )
    assert (
        assess_request(request, script, read_settings(request, script), 1).fit.job.usual.settings.world_size
        == 4
    )
