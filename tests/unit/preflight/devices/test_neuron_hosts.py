import json

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import eventually
from rankrun_preflight.hardware import neuron
from rankrun_preflight.hardware.neuron import visible_cores

GIB = 1 << 30
MASK = "NEURON_RT_VISIBLE_CORES"
SYSFS = "sys/devices/virtual/neuron_device"


def listing(devices, cores=2, gib=32, held=(), **more):
    process = {"pid": 4242, "command": "python old.py --api-key abcdefgh", "neuron_runtime_version": "2.0.0"}
    return [
        {
            "neuron_device": device,
            "bdf": f"0000:00:{4 + device:02x}.0",
            "numa_node": "-1",
            "connected_to": None,
            "nc_count": cores,
            "memory_size": gib * GIB,
            "neuroncore_ids": list(range(device * cores, (device + 1) * cores)),
            "neuron_processes": [process] if device in held else [],
            **more,
        }
        for device in range(devices)
    ]


def sysfs(host, devices, family="Trn1", used_gib=(0, 0)):
    for device in range(devices):
        directory = f"{SYSFS}/neuron{device}"
        host.write(f"{directory}/core_count", len(used_gib))
        host.write(f"{directory}/info/architecture/instance_type", family)
        for core, gib in enumerate(used_gib):
            host.write(f"{directory}/neuron_core{core}/stats/memory_usage/device_mem/total", gib * GIB)


@pytest.mark.parametrize(
    ("output", "family", "count"),
    [
        (listing(16), "trn1", 32),
        (listing(12), "inf2", 24),
        (listing(1), "", 2),
        (listing(1, instance_type="inf2.xlarge"), "inf2", 2),
        (listing(16, 4, 96, logical_neuroncore_config=2), "trn2", 64),
        (listing(16, 8, 96, logical_neuroncore_config=1), "trn2", 128),
        (listing(16, 4, 96), "trn2", 64),
        (listing(16, 4, 144, logical_neuroncore_config=2), "trn3", 64),
        (listing(16, nc_count=None, neuron_processes=None), "trn1", 32),
        (listing(16, memory_size=None, neuroncore_ids=None), "", 32),
    ],
)
def test_neuron_ls_is_enough(output, family, count, host):
    host.neuron_ls(output)
    inventory = host.inventory()
    assert (inventory.kind, inventory.family, inventory.count) == ("neuron", family, count)
    assert host.findings(count, "neuron") == {}


def test_the_jobs_path_comes_first(host):
    host.neuron_ls(listing(16), directory="tools")
    host.write("opt/aws/neuron/bin/neuron-ls", "#!/bin/sh\nexit 1").chmod(0o755)
    assert host.inventory(PATH=str(host.root / "tools")).describe() == "32 x trn1 NeuronCore"


@pytest.mark.parametrize(
    ("environ", "size"),
    [
        ({}, 2),
        ({"NEURON_LOGICAL_NC_CONFIG": "1", "NEURON_RT_VIRTUAL_CORE_SIZE": "2"}, 1),
        ({"NEURON_RT_VIRTUAL_CORE_SIZE": "2", "NEURON_CC_FLAGS": "--lnc=1"}, 2),
        ({"NEURON_CC_FLAGS": "-O1 --logical-nc-config 1"}, 1),
        ({"NEURON_CC_FLAGS": "--lnc=2 -lnc 1"}, 1),
        ({"NEURON_CC_FLAGS": "--no-lnc=1 --lnc=16", "NEURON_LOGICAL_NC_CONFIG": "x"}, 2),
    ],
)
def test_the_logical_core_size(environ, size, host):
    host.neuron_ls(listing(16, 4, 96, logical_neuroncore_config=2))
    inventory = host.inventory(**environ)
    assert (inventory.logical_core_size, inventory.count) == (size, 128 // size)


def test_trn1_has_no_logical_cores(host):
    host.neuron_ls(listing(16))
    assert host.inventory(NEURON_LOGICAL_NC_CONFIG="2").count == 32


@pytest.mark.parametrize("output", ["", "Segmentation fault", '{"a": 1}', "[1]", "[{}]", "[" * 9999])
def test_garbage_is_unchecked_unless_sysfs_knows(output, host):
    host.neuron_ls(output)
    assert (host.findings(2, "neuron"), host.result.status) == ({}, "unchecked")
    assert "neuron-ls" in host.result.note
    sysfs(host, 1)
    assert host.inventory().describe() == "2 x trn1 NeuronCore"


KEYS = st.sampled_from([*listing(1)[0], "logical_neuroncore_config", "instance_type", "pid", "command"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(suppress_health_check=list(HealthCheck))
@given(rows=st.lists(st.dictionaries(KEYS, VALUES), max_size=3))
def test_no_listing_breaks_the_check(rows, host):
    host.neuron_ls(json.dumps(rows))
    host.findings(2, "neuron", {MASK: "0-1"})


def test_the_tools_without_a_driver_are_a_cpu_host(host):
    host.neuron_ls("", then="exit 1")
    inventory = host.inventory()
    assert (inventory.kind, inventory.unread) == ("cpu", "")


def test_a_stuck_tool_is_ended(host, monkeypatch):
    monkeypatch.setattr(neuron, "DEADLINE", 0.2)
    host.neuron_ls("", then="exec /bin/sleep 600")
    assert "did not answer" in host.inventory().unread
    eventually(lambda: "sleep" not in [child.name() for child in psutil.Process().children()])


def test_sysfs_alone(host):
    sysfs(host, 16, used_gib=(0, 12))
    host.write("sys/devices/virtual/dmi/id/product_name", "trn1n.32xlarge")
    inventory = host.inventory()
    assert (inventory.count, inventory.instance_type) == (32, "trn1n.32xlarge")
    assert host.findings(32, "neuron") == {"device-memory-low": "warning"}
    assert host.findings(1, "neuron", {MASK: "0"}) == {}


def test_a_container_with_one_device_of_a_busy_host(host):
    sysfs(host, 16, used_gib=(12, 12))
    host.write("dev/neuron0")
    assert host.findings(2, "neuron") == {}
    host.neuron_ls(listing(1, neuroncore_ids=[6, 7]))
    assert host.findings(2, "neuron", {MASK: "0-1"}) == host.findings(2, "neuron", {MASK: "6-7"}) == {}


@pytest.mark.parametrize(
    ("mask", "cores"),
    [
        ("3", [3]),
        ("4-6, 0", [4, 5, 6, 0]),
        ("", None),
        ("0-3,2", None),
        ("3-1", None),
        ("0,", None),
        ("0-99999999999", None),
    ],
)
def test_visible_cores(mask, cores):
    assert visible_cores({MASK: mask}) == cores
    assert visible_cores({}) is None


@pytest.mark.parametrize(
    ("mask", "nproc", "expected"),
    [
        ("8-15", 8, {}),
        ("", 32, {}),
        ("", 64, {"too-many-ranks": "error"}),
        ("0-1", 8, {"too-many-ranks": "error"}),
        ("0-3,2-5", 8, {"device-mask-invalid": "error"}),
        ("a", 1, {"device-mask-invalid": "error"}),
        ("32", 1, {"device-mask-invalid": "error"}),
        ("0-63", 32, {"device-mask-invalid": "warning"}),
        ("", 8, {"devices-idle": "warning"}),
    ],
)
def test_masks_and_counts(mask, nproc, expected, host):
    host.neuron_ls(listing(16))
    assert host.findings(nproc, "neuron", {MASK: mask}) == expected


def test_only_torch_xla_is_known_to_reject_an_overlap(host):
    host.neuron_ls(listing(16))
    assert host.findings(1, "jax", {MASK: "0-3,2"}, drives_many=True) == {"device-mask-invalid": "warning"}


def test_a_holder_is_certain_only_if_the_job_takes_its_whole_device(host):
    host.neuron_ls(listing(16, held=[0]))
    host.process(4242, "python old.py")
    assert host.findings(32, "neuron") == {"device-held": "error"}
    assert "NeuronCores 0-1: pid 4242 of root: python old.py --api-key <secret" in host.text
    assert host.findings(2, "neuron", {MASK: "1-2"}) == {"device-held": "warning"}
    assert host.findings(8, "neuron", {MASK: "8-15"}) == {}
    assert host.findings(1, "jax", {"NEURON_RT_NUM_CORES": "8"}, drives_many=True) == {}


def test_memory_in_use_tells_which_neuroncore_is_held(host):
    host.neuron_ls(listing(1, held=[0]))
    sysfs(host, 1, used_gib=(3, 0))
    assert host.findings(1, "neuron", {MASK: "1"}) == {}
    assert host.findings(1, "neuron", {MASK: "0"}) == {"device-held": "warning"}
    assert host.findings(2, "neuron") == {"device-held": "error"}


def test_an_eks_node_sets_the_core_size_in_a_file(host):
    sysfs(host, 1, "Trn2", used_gib=(0,) * 8)
    assert (host.inventory().logical_core_size, host.inventory().count) == (2, 4)
    host.write("opt/aws/neuron/logical_nc_config", "NEURON_LOGICAL_NC_CONFIG=1")
    assert (host.inventory().logical_core_size, host.inventory().count) == (1, 8)
    assert host.inventory(NEURON_LOGICAL_NC_CONFIG="2").count == 4
