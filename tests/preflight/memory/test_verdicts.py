import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from rankrun_preflight.memory import Device, LayoutError, Training, assess, device_named

TWO_TRN1_HOSTS = Training(world_size=64, tp=32, micro_batch=8, seq_len=4096)
SMALL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}


@pytest.fixture
def llama_1b(model_from, llama_70b_values):
    return model_from({**llama_70b_values, **SMALL, "tie_word_embeddings": True})


def check(model, training, device="trn1"):
    return assess(model, training, device_named(device)).check()


def test_70b_on_two_trn1_hosts_is_refused(llama_70b):
    result = check(llama_70b, TWO_TRN1_HOSTS)
    (finding,) = result.findings
    assert (result.status, finding.code, result.note) == (
        "fail",
        "memory-exceeded",
        "at least 17.37 of 16 GiB a core",
    )
    assert finding.message.splitlines()[0].endswith("no batch size helps")
    assert "2,331,910,144 a core" in finding.message
    lines = finding.render().splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 110


@pytest.mark.parametrize("world_size", [256, 1024])
def test_the_recipe_that_aws_publishes_passes(world_size, llama_70b):
    training = Training(world_size=world_size, tp=32, pp=8, micro_batch=1, seq_len=4096)
    assert check(llama_70b, training).status == "pass"


@pytest.mark.parametrize(
    "change", [{"zero": 1}, {"pp": 2}, {"optimizer": "adafactor"}, {"optimizer": "adam-8bit"}]
)
def test_look_alikes_that_could_fit_only_warn(change, llama_70b):
    result = check(llama_70b, replace(TWO_TRN1_HOSTS, **change))
    assert (result.status, result.findings[0].code) == ("warn", "memory-tight")


@pytest.mark.parametrize(
    ("training", "device"),
    [(TWO_TRN1_HOSTS, "trn1"), (Training(), "h100"), (Training(64, 8, zero=3, micro_batch=64), "h100")],
)
def test_following_the_fix_passes(training, device, llama_70b):
    advice = check(llama_70b, training, device).findings[0].fix.partition(", and expect")[0]
    options = re.findall(r"--(\S+) (\S+)", advice)
    change = {name.replace("-", "_"): int(value) if value.isdigit() else value for name, value in options}
    assert check(llama_70b, replace(training, **change), device).status == "pass"


def test_a_refusal_for_the_batch_names_the_largest_that_might_fit(llama_1b):
    training = Training(micro_batch=64, seq_len=4096, activation_checkpointing="none")
    message = check(llama_1b, training, "h100").findings[0].message
    batch = int(re.search(r"micro-batch of (\d+) or less might fit", message)[1])
    assert check(llama_1b, replace(training, micro_batch=batch), "h100").status == "warn"
    assert check(llama_1b, replace(training, micro_batch=batch + 1), "h100").status == "fail"
    assert check(llama_1b, replace(training, activation_checkpointing=None), "h100").status == "warn"
    assert check(llama_1b, training, "v5p").status == "warn"


def test_a_refusal_for_the_length_says_so(llama_1b):
    training = Training(seq_len=1 << 22)
    assert "no batch size helps at this length" in check(llama_1b, training, "t4").findings[0].message
    assert check(llama_1b, replace(training, world_size=32, cp=32), "t4").status == "warn"


def test_an_unstated_precision_never_refuses(llama_1b):
    assert check(llama_1b, Training(precision="fp32"), "t4").status == "fail"
    assert check(llama_1b, Training(), "t4").status == "warn"


def test_experts_may_be_spread_over_the_ranks(model_from, llama_70b_values):
    experts = {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2}
    model = model_from({**llama_70b_values, **SMALL, **experts})
    assert check(model, Training(), "h100").status == "fail"
    assert check(model, Training(world_size=8), "h100").status == "warn"


def test_between_the_usable_and_the_most_is_a_warning(llama_1b):
    with_swap = Device("cpu", "cpu", usable_bytes=4 << 30, most_bytes=16 << 30)
    assert assess(llama_1b, Training(), with_swap).check().status == "warn"
    (finding,) = assess(llama_1b, Training(), replace(with_swap, most_bytes=4 << 30)).check().findings
    assert finding.severity == "error"
    assert "--world-size" not in finding.fix


@pytest.mark.parametrize(
    ("impossible", "cause", "possible"),
    [
        (Training(world_size=48, tp=32), "multiple of 32, not 48", Training(world_size=48, tp=24)),
        (Training(world_size=83, pp=83), "80 layers", Training(world_size=82, pp=82)),
        (Training(tp=0), "--tp must be from 1", Training(world_size=128, tp=128)),
        (Training(zero=4), "--zero must be one of", Training(zero=3)),
        (Training(optimizer="adma"), "did you mean adam", Training(optimizer="adam")),
    ],
)
def test_impossible_options(impossible, cause, possible, llama_70b):
    with pytest.raises(LayoutError, match=cause):
        check(llama_70b, impossible)
    assert check(llama_70b, possible).note.endswith("GiB a core")


def test_json_gives_whole_bytes(llama_70b):
    report = json.loads(json.dumps(assess(llama_70b, TWO_TRN1_HOSTS, device_named("trn1")).to_json()))
    assert report["at_least"]["bytes"]["peak"] == 8 * report["parameters_per_core"] == 8 * 2_331_910_144
    assert {type(size) for size in report["expected"]["bytes"].values()} == {int}


def test_answering_imports_no_framework(llama_70b_file):
    script = (
        "import sys; from rankrun_preflight.memory import *\n"
        "assess(read_model(sys.argv[1]), Training(), device_named('trn1')).check()\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, llama_70b_file], text=True).split()
    assert {"torch", "jax", "transformers", "numpy", "pynvml", "psutil", "rankrun"}.isdisjoint(modules)
