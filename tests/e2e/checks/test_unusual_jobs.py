"""Jobs that work under torchrun and look as if they could not. Those in `cases` must not be harmed."""

from pathlib import Path

import pytest

from harness import ROOT

JOBS = Path(__file__).with_name("cases")
WRONG_INTERFACE = {"GLOO_SOCKET_IFNAME": "nosuch0"}
TRAINER_ARGUMENTS = "--model_name_or_path model --per_device_train_batch_size 4"
LARGE_MODEL = ROOT / "tests/unit/preflight/memory/data/llama3_70b.json"


@pytest.mark.parametrize(
    ("name", "env", "arguments", "warnings"),
    [
        ("nccl_with_fallback", {}, "", set()),
        ("nccl_behind_option", {}, "", set()),
        ("jax_trees_only", {"JAX_PLATFORMS": "cuda"}, "", set()),
        ("patched_collective", {}, "", set()),
        ("sweep_of_own_worlds", {}, "", {"divergent-branch"}),
        ("partner_at_exit", {}, "", {"divergent-branch"}),
        ("counts_a_large_model", {}, TRAINER_ARGUMENTS, {"memory-tight"}),
    ],
)
def test_the_checks_of_source_and_host_accept_it(lab, name, env, arguments, warnings):
    lab.write("model/config.json", LARGE_MODEL.read_text())
    job = lab.run(f"check --skip reachability --nproc 2 {JOBS}/{name}.py {arguments}", env=env)
    assert {finding["code"] for finding in job.report["findings"]} == warnings


@pytest.mark.parametrize("name", ["store_only", "variables_from_table"])
def test_it_runs_although_the_probe_fails(lab, name):
    job = lab.run(f"--nproc 2 {JOBS}/{name}.py", env=WRONG_INTERFACE)
    assert (job.out, job.report["checks"]["reachability"]) == ("OK!\nOK!\n", "warn")


def test_its_own_signals_and_descriptors(lab):
    assert lab.run(f"--nproc 2 {JOBS}/signals_and_warm_start.py").out == "OK! [10, 14] 1 True 1\n" * 2


def test_a_child_syncs_its_log(lab):
    job = lab.run(f"--nproc 2 {JOBS}/child_syncs_its_log.py")
    assert (job.out, job.err.count("saved\n")) == ("OK!\nOK!\n", 2)


@pytest.mark.xfail(strict=True, reason="a rank's output is a pipe, which has no position")
def test_it_tells_its_position(lab):
    assert lab.start(f"{JOBS}/tells_its_position.py").code == 0


def test_nodes_may_be_given_their_own_roles(lab):
    words = (f"{JOBS}/own_arguments_on_each_node.py --part {part}" for part in ("learner", "actor"))
    nodes = lab.nodes(*words)
    assert [node.ends().out for node in nodes] == ["OK! learner\n", "OK! actor\n"]
