import itertools
from dataclasses import astuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun_preflight.hardware.neuron_specs import NeuronLayout, ParallelRanks


def tp_group(layout, dp=0, pp=0):
    places = {rank: layout.place_of(rank) for rank in range(layout.world_size)}
    members = [rank for rank, place in places.items() if (place.dp, place.pp, place.cp) == (dp, pp, 0)]
    return sorted(members, key=lambda rank: places[rank].tp)


def test_tp_counts_fastest_then_cp_dp_and_pp():
    layout = NeuronLayout(64, 32, 8, 2, 2, "trn1", 1)
    places = [layout.place_of(rank) for rank in (1, 8, 16, 32)]
    assert places == [
        ParallelRanks(1, 0, 0, 0),
        ParallelRanks(0, 0, 0, 1),
        ParallelRanks(0, 0, 1, 0),
        ParallelRanks(0, 1, 0, 0),
    ]
    assert [str(layout.place_of(rank)) for rank in (19, 27)] == ["tp 3, pp 0, dp 1", "tp 3, pp 0, dp 1, cp 1"]


def test_trn1_spreads_a_group_of_four_over_its_host():
    layout = NeuronLayout(64, 32, 4, family="trn1")
    assert (tp_group(layout, dp=1), tp_group(layout, dp=8)) == ([1, 9, 17, 25], [32, 40, 48, 56])
    assert tp_group(NeuronLayout(24, 24, 4, family="inf2")) == [0, 6, 12, 18]
    assert tp_group(NeuronLayout(64, 64, 4, family="trn2", logical_core_size=2)) == [0, 1, 2, 3]


@pytest.mark.parametrize(("size", "cores"), [(2, 64), (1, 128)])
def test_trn2_pairs_the_outer_rows_of_a_host(size, cores):
    layout, row = NeuronLayout(2 * cores, cores, cores // 2, 2, 1, "trn2", size), cores // 4
    assert tp_group(layout) == [*range(row), *range(3 * row, cores)]
    assert tp_group(layout, dp=1, pp=1) == list(range(cores + row, cores + 3 * row))


def test_half_a_trn2_host_is_in_order():
    assert tp_group(NeuronLayout(32, 32, 32, 1, 1, "trn2", 2)) == list(range(32))


@pytest.mark.parametrize(
    "layout",
    [
        NeuronLayout(12, 12, 8),
        NeuronLayout(2, 2, 8),
        NeuronLayout(8, 8, 0),
        NeuronLayout(0, 8),
        NeuronLayout(32, 32, 4, 2, 1, "trn1"),
        NeuronLayout(64, 32, 4, 1, 2, "trn1"),
        NeuronLayout(64, 16, 32, 1, 1, "trn2", 2),
    ],
)
def test_what_cannot_be_arranged_has_no_place(layout):
    assert layout.place_of(0) is None


@given(
    st.integers(1, 4),
    st.sampled_from([("trn1", 1, 32), ("inf2", 1, 24), ("trn2", 2, 64), ("trn2", 1, 128), ("trn3", 2, 64)]),
    st.sampled_from([1, 2, 4, 4, 8, 32, 64]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([1, 2]),
)
def test_every_place_is_taken_once_and_a_tp_group_stays_on_its_host(hosts, instance, tp, pp, cp):
    family, size, cores = instance
    world = hosts * cores
    places = list(map(NeuronLayout(world, cores, tp, pp, cp, family, size).place_of, range(world)))
    if None in places:
        assert set(places) == {None}
        assert world % (tp * pp * cp) or tp == 4
        return
    axes = map(range, (tp, pp, world // (tp * pp * cp), cp))
    assert sorted(map(astuple, places)) == list(itertools.product(*axes))
    if cores % tp == 0:
        assert len({(p.pp, p.dp, p.cp, rank // cores) for rank, p in enumerate(places)}) == world // tp
