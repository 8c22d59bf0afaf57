"""Files that describe a job whose ranks never get their settings."""

import json

import pytest

from rankrun_preflight.memory import MemoryRequest, ScriptContext, without_unapplied_files

ZERO_3 = {"distributed_type": "DEEPSPEED", "mixed_precision": "bf16", "deepspeed_config": {"zero_stage": 3}}
FSDP_2 = {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2, "fsdp_offload_params": True}}
PLAIN = {"distributed_type": "MULTI_GPU", "num_processes": 4, "mixed_precision": "no"}
DEEPSPEED = {"zero_optimization": {"stage": 2}}
LAUNCHED = "ACCELERATE_USE_DEEPSPEED=true ACCELERATE_MIXED_PRECISION=bf16 ACCELERATE_DEEPSPEED_ZERO_STAGE="
TRAINER = "--per_device_train_batch_size 2"


@pytest.fixture
def lost(scratch, monkeypatch):
    """Returns what the warning says that the job lacks, or None if there is no warning."""
    monkeypatch.chdir(scratch.folder)

    def find(config, arguments="", variables="", traits=()):
        scratch.write("settings.json", json.dumps(config))
        environ = dict(word.split("=") for word in variables.split())
        script = ScriptContext("train.py", arguments.split(), environ, frozenset(traits), 8)
        request, warnings = without_unapplied_files(MemoryRequest(settings_files=("settings.json",)), script)
        assert bool(warnings) == bool(request.notes) == (not request.settings_files)
        return warnings[0].message.splitlines()[0].partition(": ")[2] if warnings else None

    return find


def test_accelerates_file_does_nothing_without_its_launcher(lost):
    assert lost(ZERO_3, traits=["saves-memory"]) == "DeepSpeed, ZeRO-3, bf16-mixed precision"
    assert lost(FSDP_2) == "FSDP2, ZeRO-3, weights offload"


def test_the_launchers_variables_apply_it_unless_they_say_otherwise(lost):
    assert lost(ZERO_3, variables=f"{LAUNCHED}3") is None
    assert lost(ZERO_3, variables=f"{LAUNCHED}2") == "ZeRO-3"


def test_a_file_that_changes_nothing_loses_nothing(lost):
    assert lost(PLAIN) is None
    assert lost({**PLAIN, "mixed_precision": "bf16"}, f"{TRAINER} --bf16 --dtype bfloat16") is None


def test_the_trainer_needs_to_be_given_deepspeeds_file(lost):
    assert lost(DEEPSPEED, TRAINER) == "DeepSpeed, ZeRO-2"
    assert lost(DEEPSPEED, f"{TRAINER} --deepspeed settings.json") is None


def test_a_script_may_open_deepspeeds_file_itself(lost):
    assert lost(DEEPSPEED) is None
    assert lost(DEEPSPEED, TRAINER, traits=["saves-memory"]) is None
