import re

import pytest
import yaml
from huggingface_hub import constants, try_to_load_from_cache

from harness import ROOT, require
from harness.launching import RANKRUN, TORCHRUN


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_each_job_file_loads_and_names_a_real_script(lab, config):
    job = lab.run(f"--config {config} --dry-run", env={"RANKRUN_REPORT": ""})
    assert job.err == ""
    assert (ROOT / re.search(r"\S+\.py", job.out)[0]).is_file()


def test_the_demo_passes_its_checks_and_learns(lab):
    job = lab.run(f"--config {ROOT}/configs/demo.toml")
    assert set(job.report["checks"].values()) == {"pass"}
    first, *_, last = map(float, re.findall(r"loss (\S+)", job.out))
    assert last < first / 2
    assert re.findall(r"rank (\d) profiled", job.out) == ["0"]


def test_a_trainer_script_has_the_same_losses_as_under_torchrun(lab):
    weights = try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors")
    require(isinstance(weights, str), "distilgpt2 is not downloaded; `make test` fetches it")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    ours, theirs = (
        lab.run(f"--nproc-per-node 2 {ROOT}/examples/finetune.py", command=command, env=offline)
        for command in (RANKRUN, TORCHRUN)
    )
    assert ours.report["checks"]["reachability"] == "pass"
    losses = [re.search(r"2 ranks, losses \[.+,.+,.+\]", job.out)[0] for job in (ours, theirs)]
    assert losses[0] == losses[1]


def test_the_manifest_gives_each_pod_its_node_rank(lab, hardware):
    hardware.two_gpus()
    manifest = yaml.safe_load((ROOT / "configs/jobset.yaml").read_text())
    job = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    environ = {"JOB_COMPLETION_INDEX": "1", **{entry["name"]: entry["value"] for entry in container["env"]}}
    plan = lab.run("--dry-run", *container["command"][1:], env=environ).out
    assert f"{job['completions']}, rendezvous at train-node-0-0.train:29500; this is node 1" in plan
