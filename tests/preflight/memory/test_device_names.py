import pytest

from rankrun_preflight.memory import UnknownDeviceError, device_named
from rankrun_preflight.memory.device import CAPACITIES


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
        (" CPU ", "cpu"),
    ],
)
def test_spellings(spelling, name):
    assert device_named(spelling).name == name


@pytest.mark.parametrize("name", CAPACITIES)
def test_every_listed_name_is_accepted(name):
    device = device_named(name)
    assert device.name == name
    assert 0 < device.usable_bytes <= device.most_bytes


def test_a_name_of_two_sizes_warns_at_the_smaller_and_refuses_at_the_larger():
    assert (device_named("a100").usable_bytes, device_named("a100").most_bytes) == (40 << 30, 80 << 30)


def test_cpu_is_shared_among_the_ranks():
    assert device_named("cpu", 4).usable_bytes == device_named("cpu").usable_bytes // 4


def test_an_unknown_name_offers_the_nearest():
    with pytest.raises(UnknownDeviceError, match=r"did you mean trn1\?"):
        device_named("tran1")
