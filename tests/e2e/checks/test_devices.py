"""The devices check in real launches. Its rules are tested in tests/unit/preflight/devices."""

import os
import resource

import pytest

from harness import CASES
from harness.launching import RANKRUN

NCCL = "import torch.distributed as dist; dist.init_process_group('nccl'); dist.barrier()"


def test_more_ranks_than_gpus(lab, hardware):
    hardware.two_gpus()
    lab.script(NCCL)
    assert lab.run("--nproc 3 job.py", exits=78).cause["code"] == "too-many-ranks"


def test_ranks_that_may_share_a_gpu_only_get_a_warning(lab, hardware):
    hardware.two_gpus()
    lab.script(NCCL.removesuffix("; dist.barrier()"))
    findings = lab.run("check --skip reachability --nproc 3 job.py").report["findings"]
    assert ("too-many-ranks", "warning") in [(each["code"], each["severity"]) for each in findings]


def test_every_node_with_a_faulty_gpu_is_named(lab, hardware):
    hardware.two_gpus()
    faults = [{}, {"FAKE_ECC": "1"}, {"FAKE_ECC": "2"}, {"FAKE_REMAP_FAILED": "1"}]
    environments = [{"CUDA_VISIBLE_DEVICES": "0", **fault} for fault in faults]
    nodes = lab.nodes(*["--skip reachability"] * 4, env=environments, command=(*RANKRUN, "check"))
    found = [(each["code"], each["ranks"]) for each in nodes[0].ends().report["findings"]]
    assert found == [("gpu-ecc-errors", [1]), ("gpu-ecc-errors", [2]), ("gpu-remap-failed", [3])]


def test_a_cpu_job_on_a_gpu_host_is_left_alone(lab, hardware):
    hardware.two_gpus()
    assert lab.run(f"check --strict --nproc 3 {CASES}/healthy/train_ddp.py").report["findings"] == []


def test_an_nccl_job_on_a_build_of_torch_without_cuda(lab, hardware):
    hardware.two_gpus()
    lab.script(NCCL)
    job = lab.run("check job.py", exits=78, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert job.cause["code"] == "cpu-fallback"


@pytest.mark.parametrize(
    ("source", "arguments", "code"),
    [(NCCL, "", 78), (NCCL, "--help", 0), (f"import torch\nif torch.cuda.is_available(): {NCCL}", "", 0)],
)
def test_an_nccl_job_with_no_gpu(lab, source, arguments, code):
    lab.script(source)
    words = f"check --skip reachability --nproc 2 job.py {arguments}"
    job = lab.run(words, exits=code, env={"CUDA_VISIBLE_DEVICES": ""})
    assert [finding["code"] for finding in job.report["findings"]] == (["device-missing"] if code else [])


def test_the_holder_of_a_neuron_core_is_named_on_its_node(lab, hardware):
    hardware.trn1(devices=1, holder={"pid": os.getpid(), "command": "python old.py"})
    lab.script("import torch_xla; torch_xla.device()")
    job = lab.run("--nproc neuron job.py", exits=78)
    assert (job.cause["code"], job.cause["ranks"]) == ("device-held", [0, 1])
    assert f"pid {os.getpid()}" in job.cause["message"]


def test_an_unsupported_degree_warns_and_can_be_skipped(lab):
    words = "check --runtime neuron --skip reachability --device trn1.32xlarge --nproc 32 --tp 3"
    assert "neuron-tp-unsupported" in lab.run(words).err
    assert "neuron-tp-unsupported" not in lab.run(f"{words} --skip neuron-tp-unsupported").err


@pytest.mark.parametrize("word", ["tpu", "neuron"])
def test_no_such_device_to_count(lab, word):
    assert "this host has no" in lab.run(f"--nproc {word} --no-python true", exits=2).err


def test_ranks_get_raised_soft_limits(lab):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    job = lab.run(
        "--no-python sh -c 'ulimit -n'", command=("sh", "-c", 'ulimit -Sn 200; exec "$@"', "-", *RANKRUN)
    )
    assert int(job.out) >= min(hard, 4096)
