"""The real pynvml module, against a small library that answers as NVML does."""

import shutil
import subprocess
import sys

import pytest

from harness import ROOT, require

CHECK = """
import os, pathlib, sys
from rankrun.checks.devices import runtime_facts
from rankrun.runtimes.base import NodeContext
from rankrun_preflight.devices import check
from rankrun_preflight.hardware import inventory, limits
found = inventory.take_inventory(os.environ, pathlib.Path(sys.argv[1]))
torch = runtime_facts(NodeContext("torch"))
request = check.DeviceRequest(int(sys.argv[2]), runtime=torch, needs_device=True)
result = check.check_devices(found, limits.Limits(), request)
print(result.status, result.note, *(finding.render() for finding in result.findings))
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    require(shutil.which("cc"), "there is no C compiler")
    directory = tmp_path_factory.mktemp("nvml")
    source = ROOT / "tests/harness/fake_nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", directory / "libnvidia-ml.so.1", source], check=True)
    return directory


@pytest.mark.parametrize(
    ("environ", "nproc", "parts"),
    [
        ({"CUDA_VISIBLE_DEVICES": "GPU-00000001"}, 1, ["pass 1 x H100"]),
        ({}, 2, ["warn 2 x H100", "8.0 GiB free of 80.0 GiB", "GPU 1: pid 4242"]),
        ({"FAKE_ECC": "3"}, 1, ["warn", "GPU 0 had 3 uncorrectable ECC errors", "[gpu-ecc-errors]"]),
        ({"FAKE_REMAP_PENDING": "1"}, 1, ["[gpu-remap-pending]"]),
        ({"FAKE_REMAP_FAILED": "1"}, 1, ["[gpu-remap-failed]"]),
        ({"FAKE_CLOCK_REASONS": "0x48"}, 1, ["because of overheating [gpu-throttled]"]),
        ({}, 3, ["fail", "[too-many-ranks]"]),
        ({"FAKE_LOST": "1"}, 2, ["fail", "lost GPU 1 [gpu-lost]"]),
        ({"FAKE_INIT": "18"}, 2, ["fail", "[driver-mismatch]"]),
        ({"FAKE_INIT": "9"}, 2, ["fail", "[device-missing]"]),
    ],
)
def test_through_ctypes(environ, nproc, parts, library, tmp_path):
    command = [sys.executable, "-c", CHECK, tmp_path, str(nproc)]
    output = subprocess.check_output(command, env={"LD_LIBRARY_PATH": str(library), **environ}, text=True)
    assert [part for part in parts if part not in output] == [], output
