"""The NCCL probe, on simulated GPUs."""

import pytest

from harness.hosts import Hosts
from harness.stacks import GPUSIM, SimulatedGpus

BY_GLOBAL_RANK = GPUSIM / "cases/healthy/device_by_global_rank.py"


def reachability(launch):
    report = launch.ends().report
    return report["checks"]["reachability"], report["check_notes"]["reachability"]


def test_two_nodes_on_one_host_are_probed_on_gpus_of_their_own(gpu):
    nodes = gpu.nodes(*[f"--nproc 2 {BY_GLOBAL_RANK}"] * 2, env=[{"GPUSIM_EXCLUSIVE": "1"}] * 2)
    for node in nodes:
        assert reachability(node) == ("pass", "nccl")
        assert (node.out.count("sum 4.0"), node.report["findings"]) == (2, [])


def test_ranks_that_must_share_a_gpu_leave_reachability_unchecked(gpu):
    check = (*gpu.rankrun, "check")
    for node in gpu.nodes(BY_GLOBAL_RANK, BY_GLOBAL_RANK, env=[{"GPUSIM_DEVICES": "1"}] * 2, command=check):
        status, note = reachability(node)
        assert (status, node.report["findings"]) == ("unchecked", [])
        assert "the same GPU" in note


@pytest.fixture
def two_hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts"), workers=2) as hosts:
        yield hosts


def test_two_hosts_sum_within_each_and_then_across(gpu, two_hosts):
    words = f"--nnodes 2 --nproc 2 --master-addr {two_hosts.names[1]} --node-rank {{}} {BY_GLOBAL_RANK}"
    with SimulatedGpus() as first, SimulatedGpus() as second:
        nodes = []
        for number, machine in enumerate((first, second)):
            variables = {**machine.variables, "GPUSIM_DEVICES": "2", "GPUSIM_LOG": "1", "RANKRUN_DEBUG": "1"}
            settings = (f"{name}={value}" for name, value in variables.items())
            nodes.append(two_hosts.start(gpu, number + 1, words.format(number), *settings))
        for node in nodes:
            assert reachability(node) == ("pass", "nccl")
            assert (node.out.count("sum 4.0"), node.report["findings"]) == (2, [])
            of_the_probe = [line for line in node.err.splitlines() if "the probe server: gpusim" in line]
            assert [line[-1] for line in of_the_probe if "of a communicator of" in line] == list("2244")
