"""The benchmark's procedure and findings, on a model of a cluster."""

import asyncio
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankrun_preflight.benchmark import AllReduce, Device, Host, Matmul, Results, check_benchmark, measure
from rankrun_preflight.benchmark.pairs import first_rounds, in_rounds

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=40)


class Model:
    """Hosts of two GPUs. A speed is a share of the healthy one, and `noise` gives each measurement's."""

    def __init__(
        self, hosts, *, gpu=(), inside=(), nic=(), link=(), corrupt=(), noise=lambda: 1, free=80 << 30
    ):
        self.gpu, self.inside, self.nic, self.link = map(dict, (gpu, inside, nic, link))
        self.corrupt, self.noise = corrupt, noise
        self.devices = [Device(rank, f"GPU {rank % 2}", "H100", str(rank), free) for rank in range(2 * hosts)]
        self.rounds = 0

    async def matmul(self, ranks, size):
        return [
            Matmul(
                self.devices[rank],
                size,
                "float16",
                2e-3 / self.gpu.get(rank, 1) / self.noise(),
                rank not in self.corrupt,
            )
            for rank in sorted(ranks)
        ]

    async def all_reduce(self, groups, largest):
        ranks = [rank for group in groups for rank in group]
        assert len(ranks) == len(set(ranks))
        self.rounds += 1
        return [self._all_reduce(group, largest) for group in groups]

    def _all_reduce(self, group, size):
        hosts = tuple(sorted({rank // 2 for rank in group}))
        if len(hosts) == 1:
            speed, is_wrong = self.inside.get(hosts[0], 1), False
        else:
            speeds = [self.nic.get(host, 1) for host in hosts]
            speed, is_wrong = (
                min(*speeds, self.link.get(hosts, 1)),
                any(f"h{n}" in self.corrupt for n in hosts),
            )
        return AllReduce(len(group), size, 0.01 / speed / self.noise(), tuple(group) if is_wrong else ())

    def check(self):
        pairs = zip(self.devices[::2], self.devices[1::2], strict=True)
        results = Results([Host(f"h{n}", f"h{n}", devices) for n, devices in enumerate(pairs)], "nccl")
        asyncio.run(measure(self, results))
        self.result = check_benchmark(results)
        return {finding.code: " ".join(finding.hosts) for finding in self.result.findings}


@pytest.mark.parametrize(
    ("hosts", "faults", "expected", "text"),
    [
        (1, {"gpu": {1: 0.5}}, {"matmul-slow": "h0"}, "GPU 1 (H100): 274.9 TFLOP/s, 50% of the usual 549.8"),
        (2, {"inside": {0: 0.3}}, {"all-reduce-slow": "h0"}, "slow within h0"),
        (3, {"nic": {1: 0.5}}, {"network-slow": "h1"}, "h1, at best with 2 partners"),
        (5, {"nic": {0: 0.1, 1: 0.5, 3: 0.2}}, {"network-slow": "h0 h1 h3"}, "with h[0-1,3] is slow"),
        (3, {"link": {(0, 2): 0.001}}, {"route-slow": "h0 h2"}, "under 1% of the usual"),
        (3, {"corrupt": [3]}, {"matmul-wrong": "h1"}, "a wrong result on GPU 1 of h1"),
        (4, {"corrupt": ["h2"]}, {"all-reduce-wrong": "h2"}, "a wrong sum on h2"),
    ],
)
def test_a_fault_is_pinned_on_its_host(hosts, faults, expected, text):
    model = Model(hosts, **faults)
    assert model.check() == expected
    assert model.result.status == ("fail" if "corrupt" in faults else "warn")
    assert text in model.result.findings[0].message
    assert ("WRONG" if "corrupt" in faults else "SLOW") in model.result.table


def test_two_hosts_cannot_tell_who_is_slow_and_the_note_says_so():
    model = Model(2, nic={1: 0.1})
    assert model.check() == {}
    assert "three hosts" in model.result.note


def test_a_host_whose_first_partners_are_all_slow_is_cleared():
    partners = {host for pairs in first_rounds(16, 3) for pair in pairs if 9 in pair for host in pair} - {9}
    found = Model(16, nic=dict.fromkeys(partners, 0.2)).check()
    assert set(found["network-slow"].split()) == {f"h{host}" for host in partners}


@QUICK
@given(st.integers(3, 60), st.data())
def test_exactly_the_slow_hosts_are_named_in_a_few_rounds(hosts, data):
    slow = data.draw(st.sets(st.integers(0, hosts - 1), min_size=1, max_size=hosts // 3))
    model = Model(hosts, nic=dict.fromkeys(slow, 0.4))
    assert model.check() == {"network-slow": " ".join(sorted(f"h{host}" for host in slow))}
    assert model.rounds <= 17


@pytest.mark.parametrize("seed", range(20))
def test_equal_hosts_on_a_noisy_machine_are_no_outliers(seed):
    dice = random.Random(seed)
    assert Model(8, noise=lambda: dice.uniform(0.85, 1) if dice.random() < 0.9 else 0.1).check() == {}


def test_a_machine_that_gets_busy_makes_no_outliers():
    # The first three devices are measured before the load begins, and everything else under it.
    speeds = itertools.chain([1] * 3, itertools.repeat(0.1))
    assert Model(4, noise=lambda: next(speeds)).check() == {}


def test_only_devices_of_one_model_are_compared():
    model = Model(2, gpu={2: 0.3, 3: 0.3}, inside={1: 0.3})
    model.devices[2:] = [Device(rank, "GPU", "A100", str(rank)) for rank in (2, 3)]
    assert model.check() == {}


def test_a_shared_device_is_measured_once():
    model = Model(1)
    model.devices = [Device(rank, "CPU", "EPYC") for rank in (0, 1)]
    model.check()
    assert [(each["rank"], each["size"]) for each in model.result.data["matmul"]] == [(0, 512)]


@pytest.mark.parametrize(
    ("free", "matrix", "message"), [(80 << 30, 8192, 1 << 30), (600 << 20, 4096, 64 << 20), (0, 256, 1 << 20)]
)
def test_the_sizes_follow_the_free_memory(free, matrix, message):
    model = Model(1, free=free)
    model.check()
    assert (model.result.data["matmul"][0]["size"], model.result.data["all_reduce"][0]["bytes"]) == (
        matrix,
        message,
    )


def test_bus_bandwidth_is_that_of_nccl_tests():
    assert AllReduce(8, 10**9, 0.5).bus_bandwidth == 2e9 * 14 / 8


def test_a_large_table_keeps_the_worst_rows_and_the_json_keeps_all():
    model = Model(500, gpu={777: 0.5})
    model.check()
    assert len(model.result.table.splitlines()) < 45
    assert "h388" in next(line for line in model.result.table.splitlines() if "SLOW" in line)
    assert len(model.result.data["matmul"]) == 1000


def test_an_unfinished_benchmark_is_unchecked():
    result = check_benchmark(Results([], ""), unfinished="out of memory")
    assert (result.status, result.note, result.table) == ("unchecked", "out of memory", "")


@QUICK
@given(st.integers(2, 200))
def test_each_host_meets_new_partners(hosts):
    rounds = first_rounds(hosts, 3)
    pairs = [pair for each in rounds for pair in each]
    assert in_rounds(rounds[0], 1) == rounds[:1]
    assert all(len({host for pair in each for host in pair}) == 2 * len(each) for each in rounds)
    assert len(set(pairs)) == len(pairs)
    assert all(sum(host in pair for pair in pairs) >= min(2, hosts - 1) for host in range(hosts))
