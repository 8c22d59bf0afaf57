"""The optimisations that let the watch follow a large job must not change its conclusions."""

import contextlib
import json
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from rankrun.core.codec import decode, to_json
from rankrun.core.snapshots import (
    Call,
    CallHistory,
    CallRecord,
    Group,
    NodeSnapshot,
    ProcessSnapshot,
    RankClaim,
    SourceExcerpt,
    Wait,
    format_members,
    parse_members,
)
from rankrun.diagnose.deadlock import find_deadlock
from rankrun.diagnose.wait_graph import WaitGraph
from rankrun.inrank.compat.torch.calls import describe
from rankrun.protocol.watch_messages import PackedNodeSnapshot, pack, unpack

KEYS = st.sampled_from(["a", "b", "0", "1"])
SMALL, TIMES = st.integers(0, 2), st.floats(0, 1e9)


def few(strategy):
    return st.lists(strategy, max_size=3).map(tuple)


ENTRIES = few(st.builds(CallRecord, KEYS, SMALL, SMALL, TIMES))
SNAPSHOTS = st.builds(
    ProcessSnapshot,
    SMALL,
    SMALL,
    claims=few(st.builds(RankClaim, KEYS, SMALL, SMALL, st.booleans())),
    histories=st.dictionaries(KEYS, st.builds(CallHistory, SMALL, SMALL, few(SMALL))),
    recent=ENTRIES,
    gated=ENTRIES,
    waits=few(st.builds(Wait, KEYS, SMALL, SMALL, st.just("certain"), st.booleans(), TIMES)),
)


@given(few(SNAPSHOTS))
def test_a_node_snapshot_survives_packing(snapshots):
    twins = tuple(replace(snapshot, rank=7, pid=8) for snapshot in snapshots)
    node_snapshot = NodeSnapshot(
        "a", snapshots + twins, excerpts={"job.py:1": SourceExcerpt("pass")}, ended=(3,)
    )
    packed = decode(PackedNodeSnapshot, json.loads(to_json(pack(node_snapshot))))
    arrived = unpack(packed)
    listed = tuple(replace(snapshot, recent=tuple(snapshot.recent)) for snapshot in arrived.processes)
    assert replace(arrived, processes=listed) == node_snapshot
    assert len(packed.templates) <= len(snapshots)


@given(
    st.sets(st.integers(0, 40), min_size=1) | st.builds(range, SMALL, st.integers(3, 999), st.integers(1, 9))
)
def test_members_are_formatted_without_loss(ranks):
    assert list(parse_members(format_members(ranks))) == sorted(ranks)


@given(st.text("0123456789-/,", max_size=9))
def test_any_text_parses_as_members_or_is_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert all(rank >= 0 for rank in parse_members(text)[:3])


def test_a_strided_group_has_a_short_name():
    assert format_members(range(3, 16384, 8)) == "3-16379/8"


def receiving(sources):
    """Each rank waits in a recv from its source, or runs if it has none."""
    snapshots, groups = [], {}
    for rank, source in enumerate(sources):
        snapshot = ProcessSnapshot(rank, rank, claims=(RankClaim("w", len(sources), rank, True, "joined"),))
        if source is not None and source != rank:
            key = f"{source}>{rank}"
            groups[key] = Group("w", format_members([rank, source]), "channel")
            waits = (Wait(key, 1, 1, "certain", True, 0),)
            snapshot = replace(
                snapshot,
                calls=(Call("recv", "transfer"),),
                histories={key: CallHistory(1, 1, (0,))},
                waits=waits,
            )
        snapshots.append(snapshot)
    return WaitGraph(
        [(NodeSnapshot("a", tuple(snapshots), groups), 0)], dict.fromkeys(range(len(sources)), "a")
    )


@given(st.lists(st.none() | st.integers(0, 7), min_size=8, max_size=8))
def test_exactly_the_ranks_on_a_cycle_of_waits_are_deadlocked(sources):
    def is_on_a_cycle(rank):
        at = rank
        return sources[rank] != rank and any(at is not None and (at := sources[at]) == rank for _ in sources)

    deadlock = find_deadlock(receiving(sources))
    named = [each.process.rank for each in deadlock.waiters] if deadlock else []
    assert named == list(filter(is_on_a_cycle, range(8)))


def test_a_long_pipeline_behind_a_rank_that_runs_is_no_deadlock():
    assert find_deadlock(receiving([*range(1, 500), None])) is None


def test_ragged_exchanges_read_alike_on_all_ranks():
    calls = {describe(("all_to_all", None, "torch.float32", ((rows, 64), (7, 64)))) for rows in (3, 5)}
    assert [call.detail for call in calls] == ["2 x float32[*, 64]"]
    assert describe(("all_gather", None, "torch.int8", ((3,), (5,)))).detail == "int8[3], int8[5]"
