"""A few seeds of the fault campaign."""

import contextlib

import pytest

from campaign import recovery
from campaign.faults import Fault
from campaign.faulty_run import FaultyRun
from harness.hosts import Hosts
from harness.launching import Lab

# A full disk, a network cut, a SIGSTOP, and the deaths of a rank and of a coordinator.
SEEDS = (30, 14, 46, 54, 55)


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: str(Fault.drawn(seed)))
def test_a_fault_is_blamed_correctly_and_leaves_nothing_behind(lab, tmp_path_factory, seed):
    fault = Fault.drawn(seed)
    with Hosts(tmp_path_factory.mktemp("hosts"), *fault.services) as hosts:
        attempt = FaultyRun(fault, lab, hosts)
        assert attempt.run() == {}, attempt


def test_a_stalled_job_under_srun_ends_with_the_weights_of_an_undisturbed_one(lab, tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("undisturbed"))) as other:
        weights = recovery.undisturbed_weights(other)
    scenario = recovery.Scenario(0, "stall-one", "spare", "srun", rank=2, step=25)
    with Hosts(tmp_path_factory.mktemp("hosts"), *scenario.services, workers=recovery.HOSTS) as hosts:
        launch, wrong = recovery.run(scenario, lab, hosts, weights)
        assert wrong == [], launch
