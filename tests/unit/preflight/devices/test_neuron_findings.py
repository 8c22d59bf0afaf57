import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.checks.devices import runtime_facts
from rankrun.runtimes.base import NodeContext
from rankrun_preflight.devices.check import DeviceRequest, check_devices
from rankrun_preflight.hardware.inventory import Inventory
from rankrun_preflight.hardware.limits import Limits

TRN1 = Inventory("neuron", "trn1", 32)
NEURON = runtime_facts(NodeContext("neuron"))


def fixes(inventory=TRN1, nproc=32, **fields):
    findings = check_devices(inventory, Limits(), DeviceRequest(nproc, runtime=NEURON, **fields)).findings
    ours = [finding for finding in findings if finding.code.startswith("neuron-")]
    assert all(finding.severity == "warning" for finding in ours)
    return {finding.code: finding.fix for finding in ours}


@pytest.mark.parametrize("tp", [1, 2, 4, 8, 32])
def test_llama_70b_on_trn1_is_healthy(tp):
    assert fixes(tp=tp, heads=64, kv_heads=8) == {}


def test_a_degree_that_the_instance_lacks():
    assert fixes(tp=12) == {"neuron-tp-unsupported": "use a TP degree of 1, 2, 4, 8, 16 or 32."}
    assert fixes(Inventory("neuron", "inf2", 24), 24, tp=12) == {}
    assert fixes(Inventory("neuron", "trn3", 64, 2), 24, tp=12) == {}


def test_a_degree_that_the_heads_do_not_allow():
    assert fixes(tp=8, heads=28, kv_heads=4) == {"neuron-heads-uneven": "use a TP degree of 1, 2 or 4."}
    assert fixes(tp=8, heads=40, kv_heads=10) == {"neuron-heads-uneven": "use a TP degree of 1 or 2."}


def test_worker_counts():
    expected = {"neuron-workers-unsupported": "use --nproc-per-node 1, 2, 8 or 32."}
    assert fixes(nproc=12) == fixes(nproc=4, tp=4) == expected
    assert fixes(nproc=16, tp=16) == fixes(nproc=4, drives_many=True) == {}
    assert fixes(nproc=12, may_use_device=False) == {}


@pytest.mark.parametrize(
    ("name", "tp", "fix"),
    [
        ("ml.trn1n.32xlarge", 32, None),
        ("trn1.2xlarge", 8, "use a TP degree of 1 or 2."),
        ("inf2.24xlarge", 24, "use a TP degree of 1, 2, 4, 8 or 12."),
        ("TRN2", 128, "use a TP degree of 1, 2, 4, 8, 16, 32 or 64."),
        ("h100", 3, None),
    ],
)
def test_a_named_instance_stands_in(name, tp, fix):
    assert fixes(Inventory(), 1, tp=tp, named_device=name).get("neuron-tp-unsupported") == fix


@given(st.sampled_from(["trn1", "inf2", "trn2", "trn3"]), *[st.integers(1, 96)] * 3)
def test_every_degree_that_is_offered_passes(family, tp, heads, kv_heads):
    job = {"named_device": family, "heads": heads, "kv_heads": kv_heads}
    for fix in fixes(Inventory(), 1, tp=tp, **job).values():
        for offered in filter(str.isdigit, (word.strip(",.") for word in fix.split())):
            assert fixes(Inventory(), 1, tp=int(offered), **job) == {}
