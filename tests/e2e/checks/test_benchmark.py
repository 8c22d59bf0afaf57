"""`rankrun check --benchmark` on the CPU. Its rules are tested in tests/unit/preflight/benchmark."""

import json

from harness.launching import RANKRUN

BENCHMARK = (*RANKRUN, "check", "--benchmark")


def patch_torch(lab, text):
    """Returns the environment in which only the benchmark's ranks run `text` as they start."""
    lab.write(
        "site/sitecustomize.py", "import sys\nif sys.argv[-1].endswith('benchmark.torch'): import patch"
    )
    lab.write("site/patch.py", text)
    return {"PYTHONPATH": str(lab.folder / "site")}


def test_torch_needs_no_script(lab):
    job = lab.run("--nproc 2 --json", command=BENCHMARK)
    report = json.loads(job.out)
    assert (report["checks"]["benchmark"], report["benchmark"]) == ("pass", job.report["benchmark"])
    (matmul,), (all_reduce,) = report["benchmark"]["matmul"], report["benchmark"]["all_reduce"]
    assert (matmul["device"], matmul["correct"]) == ("CPU", True)
    assert (all_reduce["scope"], all_reduce["devices"], all_reduce["correct"]) == ("within", 2, True)
    assert all_reduce["busbw_gb_per_s"] == all_reduce["bytes"] / all_reduce["seconds"] / 1e9
    assert "FLOP/s  correct" in job.err
    assert "bus bandwidth" in job.err


def test_jax_on_nodes_with_several_devices(lab):
    two_devices = [{"JAX_NUM_CPU_DEVICES": "2"}] * 2
    for node in lab.nodes(
        "", "", options="--runtime jax --skip reachability", env=two_devices, command=BENCHMARK
    ):
        assert node.ends().report["checks"]["benchmark"] == "pass"
        measured = [(each["scope"], each["devices"]) for each in node.report["benchmark"]["all_reduce"]]
        assert measured == [("within", 2), ("within", 2), ("between", 4)]


def test_a_product_that_goes_wrong_only_once_is_an_error(lab):
    flip = """
        import itertools, torch
        mm, calls = torch.mm, itertools.count()
        def faulty(a, b, out):
            mm(a, b, out=out)
            if next(calls) == 2: out[5, 7] += 1
        torch.mm = faulty
    """
    job = lab.run("--no-preflight --cold-start", command=BENCHMARK, env=patch_torch(lab, flip), exits=78)
    assert job.cause["code"] == "matmul-wrong"


def test_a_rank_that_dies_is_named_and_the_rest_is_kept(lab):
    die = """
        import os, signal, torch.distributed as dist
        dist.all_reduce = lambda _: os.abort() if os.environ["RANK"] == "1" else signal.pause()
    """
    job = lab.run("--no-preflight --cold-start --nproc 2", command=BENCHMARK, env=patch_torch(lab, die))
    assert (job.cause["code"], job.cause["ranks"]) == ("benchmark-failed", [1])
    assert "SIGABRT" in job.cause["message"]
    assert job.report["benchmark"]["matmul"][0]["correct"]


def test_gpus_that_the_framework_cannot_use_are_not_a_pass(lab, hardware):
    hardware.two_gpus()
    report = lab.run("--no-preflight", command=BENCHMARK, env={"CUDA_VISIBLE_DEVICES": "0"}).report
    assert report["checks"]["benchmark"] == "unchecked"
    assert "1 x H100 went unmeasured" in report["check_notes"]["benchmark"]


def test_a_job_without_a_framework_is_unchecked(lab):
    report = lab.run("--no-python true", command=BENCHMARK).report
    assert (report["checks"]["benchmark"], "benchmark" in report) == ("unchecked", False)
    assert "--runtime" in report["check_notes"]["benchmark"]
