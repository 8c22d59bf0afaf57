import json
import os
import resource
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.checks.devices import runtime_facts
from rankrun.runtimes.base import NodeContext
from rankrun_preflight.devices.check import DeviceRequest, check_devices
from rankrun_preflight.hardware.facts import DeviceSettings
from rankrun_preflight.hardware.inventory import Inventory
from rankrun_preflight.hardware.limits import OPEN_FILES_WANTED, Limits, read_limits

MIB = 1 << 20
ROOMY = Limits(96, 96, 1 << 36, 1 << 36, None, 65536)
LAPTOP_CONTAINER = Limits(2, 2, 64 * MIB, 64 * MIB, 65536, 256)
GPUS = Inventory("nvidia", "H100", 8)
TORCH, JAX = runtime_facts(NodeContext("torch")), runtime_facts(NodeContext("jax"))
GPU_JOB = DeviceRequest(8, 2, TORCH, needs_device=True)


def codes(inventory=GPUS, request=GPU_JOB, **limits):
    findings = check_devices(inventory, replace(ROOMY, **limits), request).findings
    assert all(finding.severity == "warning" for finding in findings)
    return [finding.code for finding in findings]


@given(st.integers(1, 8), st.sampled_from(["torch", "jax", "xla", "none"]), st.booleans())
def test_cpu_ranks_on_a_laptop_are_healthy(nproc, runtime, may_use):
    request = DeviceRequest(nproc, runtime=runtime_facts(NodeContext(runtime, nproc)), may_use_device=may_use)
    result = check_devices(Inventory(), LAPTOP_CONTAINER, request).strict()
    assert (result.status, result.note) == ("pass", "2 CPUs")


def test_unknown_limits_are_no_finding():
    assert check_devices(GPUS, Limits(), GPU_JOB).status == "pass"


def test_shared_memory():
    assert codes(shm_bytes=64 * MIB, shm_free_bytes=64 * MIB) == codes(shm_free_bytes=MIB) == ["shm-small"]
    assert codes(shm_bytes=1024 * MIB, shm_free_bytes=1024 * MIB) == []
    assert codes(Inventory("tpu", "v4", 8), replace(GPU_JOB, runtime=JAX), shm_free_bytes=MIB) == []


def test_locked_memory_matters_only_to_rdma():
    low = {"memlock_bytes": 8 * MIB, "has_rdma": True}
    assert codes(**low) == ["memlock-low"]
    assert codes(memlock_bytes=8 * MIB) == codes(has_rdma=True) == []
    assert codes(request=replace(GPU_JOB, nnodes=1), **low) == []
    assert codes(replace(GPUS, settings=DeviceSettings(rdma_off=True)), **low) == []


def test_open_files():
    assert codes(open_files=1024) == []
    assert (
        codes(open_files=256)
        == codes(request=replace(GPU_JOB, nnodes=128), open_files=1024)
        == ["open-files-low"]
    )


def test_cpus():
    assert codes(cpus=1) == codes(cpus=8) == codes(cpus=4, host_cpus=4) == ["cpus-few"]
    assert codes(cpus=16) == codes(cpus=8, host_cpus=8) == []
    assert codes(request=DeviceRequest(1, 1, JAX, drives_many=True), cpus=1) == ["cpus-few"]
    assert codes(Inventory(), DeviceRequest(4), cpus=1) == ["cpus-few"]
    assert codes(Inventory(), DeviceRequest(4), cpus=4) == codes(Inventory(), DeviceRequest(1), cpus=1) == []


@pytest.mark.parametrize(
    ("group", "files", "cpus"),
    [
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"}, 3),
        ("0::/job", {"job/cpu.max": "max 100000", "other/cpu.max": "1000 100000"}, 16),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_cpu_quotas(group, files, cpus, host, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    host.write("proc/self/cgroup", group)
    for name, content in files.items():
        host.write(f"sys/fs/cgroup/{name}", content)
    assert read_limits(host.root).cpus == cpus


def test_rdma_shm_and_the_right_to_lock(host):
    bare = read_limits(host.root)
    assert (bare.has_rdma, bare.shm_bytes) == (False, None)
    host.write("dev/infiniband/uverbs0")
    host.write("dev/shm/segment")
    host.write("proc/self/status", "CapEff:\t0000000000004000")
    limits = read_limits(host.root)
    assert (limits.has_rdma, limits.memlock_bytes) == (True, None)
    assert limits.shm_bytes >= limits.shm_free_bytes > 0


def raised_from(open_files):
    code = f"""
import json, resource as r
from rankrun_preflight.hardware.limits import raise_soft_limits
r.setrlimit(r.RLIMIT_NOFILE, ({open_files}, r.getrlimit(r.RLIMIT_NOFILE)[1]))
r.setrlimit(r.RLIMIT_MEMLOCK, (0, r.getrlimit(r.RLIMIT_MEMLOCK)[1]))
raise_soft_limits()
print(json.dumps([r.getrlimit(r.RLIMIT_NOFILE)[0], r.getrlimit(r.RLIMIT_MEMLOCK)[0]]))
"""
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def test_soft_limits_rise_and_never_fall():
    files, memlock = (resource.getrlimit(n)[1] for n in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK))
    assert raised_from(64) == [min(files, OPEN_FILES_WANTED), memlock]
    assert raised_from(files) == [files, memlock]


def test_a_cpu_host_imports_nothing_heavy(tmp_path):
    code = f"""
import pathlib, sys
from rankrun_preflight.devices import check
from rankrun_preflight.hardware import inventory, limits
assert not {{"pynvml", "psutil"}} & set(sys.modules)
root = pathlib.Path({str(tmp_path)!r})
check.check_devices(inventory.take_inventory({{}}, root), limits.read_limits(root), check.DeviceRequest(2))
assert not {{"psutil", "torch", "jax", "rankrun"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
