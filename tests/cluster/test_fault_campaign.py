"""A few seeds of the fault campaign."""

import pytest

from campaign.faults import Fault
from campaign.faulty_run import FaultyRun
from harness.hosts import Hosts

# A full disk, a network cut, a SIGSTOP, and the deaths of a rank and of a coordinator.
SEEDS = (30, 14, 46, 54, 55)


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: str(Fault.drawn(seed)))
def test_a_fault_is_blamed_correctly_and_leaves_nothing_behind(lab, tmp_path_factory, seed):
    fault = Fault.drawn(seed)
    with Hosts(tmp_path_factory.mktemp("hosts"), *fault.services) as hosts:
        attempt = FaultyRun(fault, lab, hosts)
        assert attempt.run() == {}, attempt
