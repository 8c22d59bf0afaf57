import subprocess
import sys

import pytest

from rankrun_preflight.hardware.specs import CHIP_ALIASES, CHIPS, INSTANCES
from rankrun_preflight.memory.device import UnknownDeviceError, device_named

GIB = 1 << 30


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("trn1.32xlarge", "trn1"),
        ("ml.trn1n.32xlarge", "trn1"),
        ("inf2.xlarge", "inf2"),
        ("v6e-16", "v6e"),
        ("TPU v4-128", "v4"),
        ("v5litepod-8", "v5e"),
        ("tpu7x-16", "v7x"),
        ("A100_40GB", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("v100-32", "v100-32gb"),
        ("a100-80g", "a100-80gb"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA A800-SXM4-80GB", "a800"),
        ("NVIDIA H20-3e", "h20-141gb"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GH200 144G HBM3e", "gh200-144gb"),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA RTX A6000", "a6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000-ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtxpro6000"),
        ("AMD Instinct MI300X VF", "mi300x"),
        ("AMD Radeon RX 7900 XTX", "rx7900xtx"),
        ("TPU v5 lite", "v5e"),
        ("ml.p4de.24xlarge", "a100-80gb"),
        ("p5en", "h200"),
        ("Standard_ND96isr_MI300X_v5", "mi300x"),
        (" CPU ", "cpu"),
    ],
)
def test_spellings(spelling, name):
    assert device_named(spelling).name == name


@pytest.mark.parametrize("name", CHIPS)
def test_every_listed_name_is_accepted(name):
    device = device_named(name)
    assert device.name == name
    assert 0 < device.usable_bytes <= device.most_bytes


def test_a_name_of_two_sizes_warns_at_the_smaller_and_refuses_at_the_larger():
    assert device_named("a100").usable_bytes == device_named("a100-40gb").usable_bytes
    assert device_named("a100").most_bytes == device_named("a100-80gb").most_bytes


def test_every_alias_and_machine_type_leads_to_its_chip():
    chips = CHIP_ALIASES | {name: chip for name, (chip, _) in INSTANCES.items()}
    assert {name: device_named(name).name for name in chips} == chips


@pytest.mark.parametrize(
    ("name", "gib"),
    [("t4", 14.74), ("a100-80gb", 79.33), ("h100", 79.65), ("h20", 95.22), ("gb200", 185.03), ("v5p", 95.74)],
)
def test_the_largest_size_in_public_logs_is_not_refused(name, gib):
    assert device_named(name).most_bytes >= gib * GIB


@pytest.mark.parametrize(
    ("name", "cores", "per_host"),
    [
        ("h100", 0, 8),
        ("p5.48xlarge", 8, 8),
        ("g5.12xlarge", 4, 4),
        ("g2-standard-24", 2, 2),
        ("ct6e-standard-4t", 4, 4),
        ("v3-32", 32, 8),
        ("v4-128", 64, 4),
        ("v5p-8", 4, 4),
        ("v5litepod-1", 1, 1),
        ("v6e-8", 8, 8),
        ("v6e-16", 16, 4),
        ("tpu7x-16", 16, 8),
        ("trn1", 0, 32),
        ("trn1.2xlarge", 2, 2),
        ("ml.trn1n.32xlarge", 32, 32),
        ("trn2.48xlarge", 64, 64),
        ("trn2.6xlarge", 0, 64),
    ],
)
def test_device_counts(name, cores, per_host):
    assert (device_named(name).cores, device_named(name).cores_per_host) == (cores, per_host)


@pytest.mark.parametrize("name", ["l4", "h100", "mi300x", "trn1", "v6e", "gpu:48", "neuron:16", "tpu:32"])
def test_every_runtime_but_the_tpus_has_an_overhead(name):
    device = device_named(name)
    assert (device.runtime_bytes > 0) == (device.group_bytes > 0) == (device.kind != "tpu")


@pytest.mark.parametrize(("name", "kind", "gib"), [("gpu:48", "gpu", 48), ("TPU: 15.75 GiB", "tpu", 15.75)])
def test_a_plain_size(name, kind, gib):
    device = device_named(name)
    assert (device.kind, device.usable_bytes, device.most_bytes) == (kind, gib * GIB, gib * GIB)
    assert device_named(device.name) == device


@pytest.mark.parametrize("name", ["gpu:", "gpu:0", "gpu:-1", "gpu:nan", "gpu:1e999", "cuda:0", "npu:64"])
def test_a_bad_size_shows_the_form(name):
    with pytest.raises(UnknownDeviceError, match="gpu:48"):
        device_named(name)


def test_a_name_needs_no_device_reader():
    script = "import sys, rankrun_preflight.memory.device as d; d.device_named('h100'); print(*sys.modules)"
    assert "rankrun_preflight.hardware.inventory" not in subprocess.check_output(
        [sys.executable, "-c", script], text=True
    )


def test_cpu_is_shared_among_the_ranks():
    assert device_named("cpu", 4).usable_bytes == device_named("cpu").usable_bytes // 4


@pytest.mark.parametrize(("name", "nearest"), [("tran1", "trn1"), ("p5.48xlarg", "p5.48xlarge")])
def test_an_unknown_name_offers_the_nearest(name, nearest):
    with pytest.raises(UnknownDeviceError, match=rf"did you mean {nearest}\?"):
        device_named(name)
