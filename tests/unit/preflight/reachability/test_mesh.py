"""The mesh test's choice of pairs and of the hosts at fault, against simulated networks."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun_preflight.ranksets import Node
from rankrun_preflight.reachability.mesh import (
    ALL_PAIRS_UP_TO,
    MAX_PARTNERS,
    MeshAttempt,
    MeshEndpoint,
    MeshHost,
    first_pairs,
    loopback_faults,
    network_faults,
    second_pairs,
    slow_links,
)

SIZES = st.integers(3, 40) | st.integers(41, 1024) | st.just(1024)


def mesh_hosts(count, **endpoint):
    endpoint = {"address": "192.0.2.1", "transport": "gloo", "proven": True, **endpoint}
    return [MeshHost(MeshEndpoint(str(n), **endpoint), (Node(f"h{n}", n, n, 1),)) for n in range(count)]


def simulate(count, outcome, **endpoint):
    attempts = [MeshAttempt(*pair, outcome(*pair)) for pair in first_pairs(count)]
    again = second_pairs(attempts)
    assert max(Counter(source for source, _ in again).values(), default=0) <= MAX_PARTNERS
    return network_faults(
        mesh_hosts(count, **endpoint), attempts + [MeshAttempt(*p, outcome(*p)) for p in again]
    )


def named(faults):
    return [(fault.finding.code, set(fault.finding.ranks)) for fault in faults]


@given(SIZES)
def test_every_host_is_tried_both_ways_a_bounded_number_of_times(count):
    pairs = first_pairs(count)
    assert {(target, source) for source, target in pairs} == set(pairs)
    assert all(source != target for source, target in pairs)
    dials = Counter(source for source, _ in pairs)
    assert len(dials) == count
    assert set(dials.values()) == {count - 1} if count <= ALL_PAIRS_UP_TO else max(dials.values()) <= 6


@given(SIZES, st.sampled_from(["in", "out", "both"]), st.sampled_from(["silent", "stalled"]), st.data())
def test_the_culprits_are_named_and_no_victim(count, way, failure, data):
    bad = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=min(30, count // 3)))

    def outcome(source, target):
        return failure if (way != "out" and target in bad) or (way != "in" and source in bad) else "ok"

    faults = simulate(count, outcome)
    assert named(faults) == [("ports-blocked" if failure == "silent" else "large-packets-dropped", bad)]
    assert len(faults[0].finding.render().splitlines()) < 15


@given(st.integers(ALL_PAIRS_UP_TO + 8, 1024), st.data())
def test_a_host_whose_partners_were_all_bad_is_cleared(count, data):
    victim = data.draw(st.integers(0, count - 1))
    bad = {target for source, target in first_pairs(count) if source == victim}
    faults = simulate(count, lambda *pair: "ok" if bad.isdisjoint(pair) else "silent")
    assert named(faults) == [("ports-blocked", bad)]


@given(SIZES, st.booleans(), st.data())
def test_a_broken_link_is_blamed_on_its_ends(count, one_way, data):
    link = data.draw(st.sampled_from(first_pairs(count)))
    faults = simulate(
        count, lambda *pair: "silent" if pair == link or (not one_way and pair == link[::-1]) else "ok"
    )
    assert named(faults) == [("network-partition", set(link))]


@given(SIZES, st.integers(1, 5))
def test_what_fails_only_once_or_is_unsure_is_no_fault(count, every):
    seen = set()

    def flaky(*pair):
        is_new = pair not in seen
        seen.add(pair)
        return "silent" if is_new and sum(pair) % every == 0 else "ok"

    assert simulate(count, flaky) == simulate(count, lambda *_: "unsure") == []


def test_an_address_that_the_control_connection_does_not_use_may_be_the_wrong_one():
    faults = simulate(3, lambda *pair: "silent" if 1 in pair else "ok", proven=False)
    assert named(faults) == [("address-unreachable", {1})]


def test_nccl_may_never_use_a_broken_link():
    assert simulate(4, lambda *pair: "silent" if pair == (0, 2) else "ok", transport="nccl")[0].caveat
    assert not simulate(4, lambda *pair: "silent" if 2 in pair else "ok", transport="nccl")[0].caveat


def test_only_two_hosts_on_loopback_are_certain_to_fail():
    stuck = mesh_hosts(2, address="127.0.1.1")
    assert not loopback_faults(stuck)[0].caveat
    assert loopback_faults([stuck[0], mesh_hosts(2)[1]])[0].caveat


@pytest.mark.parametrize(
    ("seconds_per_mib", "round_trip", "warned"),
    [([0.5, 0.6], 0.001, True), ([0.5, 0.02], 0.001, False), ([0.5], 0.1, False), ([0.1], 0.001, False)],
    ids=["slow", "slow once", "a busy host", "fast enough"],
)
def test_a_slow_host(seconds_per_mib, round_trip, warned):
    attempts = [MeshAttempt(*pair, "ok", 0.005, 0.001) for pair in first_pairs(3) if 2 not in pair]
    attempts += [
        MeshAttempt(*pair, "ok", seconds, round_trip)
        for pair in first_pairs(3)
        if 2 in pair
        for seconds in seconds_per_mib
    ]
    assert [finding.hosts for finding in slow_links(mesh_hosts(3), attempts)] == [("h2",)] * warned


def test_a_network_that_is_slow_everywhere_has_no_slow_link():
    assert slow_links(mesh_hosts(3), [MeshAttempt(*pair, "ok", 2.0, 0.001) for pair in first_pairs(3)]) == []
