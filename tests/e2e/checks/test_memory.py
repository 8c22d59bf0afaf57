import json
import re

import pytest

from harness import ROOT

LLAMA = ROOT / "tests/unit/preflight/memory/data/llama3_70b.json"
ON_TRAINIUM = f"--model {LLAMA} --device trn1 --world-size 64 --tp 32 --micro-batch 8 --seq-len 4096"
TINY = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 100, "n_positions": 64}


def test_the_memory_command_refuses_70b_on_16_gib(lab):
    assert "no batch size helps" in lab.run(f"memory {ON_TRAINIUM}", exits=78).out
    report = json.loads(lab.run(f"memory --json {ON_TRAINIUM}", exits=78).out)
    assert (report["outcome"], report["findings"][0]["code"]) == ("refused", "memory-exceeded")


def test_such_a_launch_starts_no_rank(lab):
    lab.script("touch('ran')")
    assert "no batch size helps" in lab.run(f"--nproc 2 {ON_TRAINIUM} job.py", exits=78).cause["message"]
    assert not (lab.folder / "ran").exists()


def test_on_cpu_the_hosts_memory_is_the_budget(lab):
    lab.write("tiny/config.json", json.dumps(TINY))
    assert (
        lab.run("--nproc 2 --device cpu --model tiny --no-python true").report["checks"]["memory"] == "pass"
    )
    assert (
        lab.run(f"--nproc 8 --device cpu --model {LLAMA} --no-python true", exits=78).cause["code"]
        == "memory-exceeded"
    )


@pytest.mark.parametrize(("backend", "status", "code"), [("gloo", "unchecked", 0), ("nccl", "fail", 78)])
def test_only_a_job_that_uses_the_gpu_is_refused_for_it(lab, hardware, backend, status, code):
    hardware.two_gpus()
    lab.script(f"import torch.distributed as dist\ndist.init_process_group('{backend}')")
    job = lab.run(f"check --skip reachability,devices,scan --model {LLAMA} job.py", exits=code)
    assert job.report["checks"]["memory"] == status


def test_without_a_model_it_says_how_to_turn_it_on(lab):
    assert "memory (pass --model)" in lab.run("--no-python true").err


def test_a_script_that_shards_is_warned_not_refused(lab):
    lab.script("fully_shard = None")
    assert lab.run(f"--model {LLAMA} --device h100 job.py").report["checks"]["memory"] == "warn"


def test_degrees_that_do_not_divide_the_job(lab):
    job = lab.run(f"--nproc 3 --tp 2 --model {LLAMA} --device h100 --no-python true", exits=78)
    assert job.cause["code"] == "layout-impossible"


def test_the_scripts_own_arguments_can_warn_but_not_refuse(lab):
    lab.script("touch('ran')")
    lab.write("ds.json", json.dumps({"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}))
    arguments = f"job.py --model_name_or_path {LLAMA} --per_device_train_batch_size 4 --deepspeed ds.json"
    job = lab.run(f"--device h100 {arguments}")
    assert (job.report["checks"]["memory"], (lab.folder / "ran").exists()) == ("warn", True)
    assert re.search(r"Read from ds.json:[^\n]* --zero 2", job.err)
    memory = json.loads(lab.run(f"memory --json --device h100 {arguments}").out)["memory"]
    assert (memory["preset"], memory["expected"]["settings"]["micro_batch"]) == ("hf-trainer", 4)


def test_a_job_is_judged_without_the_settings_that_it_does_not_get(lab):
    lab.script("touch('ran')")
    lab.write("accelerate.yaml", "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n")
    described = f"--model {LLAMA} --device h100 --world-size 512 --activation-checkpointing full"
    job = lab.run(f"{described} --settings-from accelerate.yaml job.py")
    assert [finding["code"] for finding in job.report["findings"]] == ["settings-not-applied", "memory-tight"]
    assert "rankrun wrap accelerate launch --config_file accelerate.yaml" in job.cause["fix"]
    assert (lab.folder / "ran").exists()
    assert lab.run("--settings-from accelerate.yaml job.py").cause["code"] == "settings-not-applied"
    trusted = lab.run(f"{described} --settings-from accelerate.yaml --skip settings-not-applied job.py")
    assert (trusted.report["checks"]["memory"], trusted.report["findings"]) == ("pass", [])


def test_a_job_file_describes_the_job(lab):
    lab.write("ds.json", json.dumps({"zero_optimization": {"stage": 3}}))
    lab.write(
        "job.toml",
        f'model = "{LLAMA}"\ndevice = "p5.48xlarge"\nsettings-from = "ds.json"\nsequence-parallel = false\n'
        'lora-rank = 8\nlora-targets = ["q_proj", "o"]\nactivation-checkpointing = "full"',
    )
    text = lab.run("memory --config job.toml").out
    assert "--lora-targets q,o" in text
    assert text.splitlines()[-1].startswith("memory pass: it fits")


def test_nodes_of_a_named_instance_bring_all_their_gpus(lab):
    text = lab.run(f"memory --model {LLAMA} --device p5.48xlarge --nnodes 4 --preset torchtitan").out
    assert "--world-size 32" in text
