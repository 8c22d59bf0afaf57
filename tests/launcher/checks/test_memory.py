import json

from harness import ROOT

LLAMA = ROOT / "tests/preflight/memory/data/llama3_70b.json"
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


def test_without_a_model_it_says_how_to_turn_it_on(lab):
    assert "memory unchecked (name the model with --model)" in lab.run("--no-python true").err


def test_a_script_that_shards_is_warned_not_refused(lab):
    lab.script("fully_shard = None")
    assert lab.run(f"--model {LLAMA} --device h100 job.py").report["checks"]["memory"] == "warn"


def test_degrees_that_do_not_divide_the_job(lab):
    job = lab.run(f"--nproc 3 --tp 2 --model {LLAMA} --device h100 --no-python true", exits=78)
    assert job.cause["code"] == "layout-impossible"
