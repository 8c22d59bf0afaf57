"""Diagnoses where the host runs ahead of its device, as with NCCL, from the facts that an agent sends."""

import pytest

from rankrun.core.snapshots import (
    Call,
    CallHistory,
    CallRecord,
    Group,
    NodeSnapshot,
    ProcessSnapshot,
    RankClaim,
    Wait,
)
from rankrun.diagnose.mismatch import are_alike
from rankrun.diagnose.proofs import prove
from rankrun.diagnose.straggler import explain_straggler, find_straggler
from rankrun.diagnose.wait_graph import WaitGraph

WORLD, GROUP = "torch 29500 3 #0", "all"
REDUCE = Call("all_reduce", "all_reduce", "float32 4", site=("train.py:10",))
GATHER = Call("all_gather", "all_gather", "float32 12", site=("train.py:20",))
BARRIER = Call("barrier", "barrier", site=("train.py:30",))


def rank(number, *calls, unfinished=0, blocking="likely", state="joined", size=3, **more):
    """Builds a rank that is blocked at a line that needs a result, far from the call at fault."""
    first = len(calls) - unfinished + 1
    return ProcessSnapshot(
        number,
        pid=100 + number,
        claims=(RankClaim(WORLD, size, number, True, state),),
        calls=calls,
        histories={GROUP: CallHistory(len(calls), 1, tuple(range(len(calls))))},
        recent=tuple(CallRecord(GROUP, index + 1, index, 0.0) for index in range(len(calls))),
        waits=(Wait(GROUP, first, len(calls), blocking, True, 0.0),) if unfinished else (),
        site=("train.py:99",),
        **more,
    )


def wait_graph(*snapshots):
    groups = {GROUP: Group(WORLD, f"0-{len(snapshots) - 1}", "device")}
    node_snapshots = [
        (NodeSnapshot(f"gpu{snapshot.rank // 8}", (snapshot,), groups), 20.0) for snapshot in snapshots
    ]
    return WaitGraph(node_snapshots, {snapshot.rank: f"gpu{snapshot.rank // 8}" for snapshot in snapshots})


def diagnosis(*snapshots):
    found = (proof := prove(wait_graph(*snapshots), {})) and proof.finding
    return found and (found.code, found.ranks, found.locations[0].line)


def test_the_call_at_fault_is_named_and_not_the_line_that_blocks():
    usual = [rank(n, REDUCE, REDUCE, REDUCE, unfinished=2) for n in (0, 2)]
    at_fault = rank(1, REDUCE, GATHER, REDUCE, REDUCE, unfinished=3)
    assert diagnosis(*usual, at_fault) == ("collective-mismatch", (1,), 20)


def test_a_mismatch_names_both_calls():
    graph = wait_graph(rank(0, GATHER, unfinished=1), *(rank(n, REDUCE, unfinished=1) for n in (1, 2)))
    headline = prove(graph, {}).finding.message.partition("\n")[0]
    assert headline == "rank 0 called all_gather where ranks 1-2 called all_reduce (collective #1)"


def test_different_calls_that_finished_are_no_proof():
    assert diagnosis(rank(0, BARRIER), rank(1, REDUCE), rank(2, REDUCE)) is None


def test_a_rank_that_runs_ahead_of_slow_ones_is_only_delayed():
    snapshots = [rank(0, REDUCE, REDUCE, REDUCE, unfinished=2), rank(1, REDUCE), rank(2, REDUCE)]
    assert diagnosis(*snapshots) is None
    assert find_straggler(wait_graph(*snapshots)).slow_ranks == {1, 2}


@pytest.mark.parametrize("how", [{"state": "left"}, {"condition": "ended"}])
def test_a_wait_for_ranks_that_have_left(how):
    gone = [rank(n, REDUCE, **how) for n in (1, 2)]
    assert diagnosis(rank(0, REDUCE, GATHER, REDUCE, unfinished=2), *gone) == ("collective-skipped", (0,), 20)
    assert diagnosis(rank(0, REDUCE, unfinished=1), *gone) is None
    assert diagnosis(rank(0, REDUCE, GATHER, unfinished=1, blocking="none"), *gone) is None


@pytest.mark.parametrize(("other", "is_alike"), [("int32", True), ("uint8", True), ("bfloat16", False)])
def test_a_ragged_exchange_may_differ_only_in_types_of_one_width(other, is_alike):
    assert are_alike(Call("all_to_all", "all_to_all", dtype) for dtype in ("float32", other)) == is_alike


def test_a_rank_that_is_exiting_may_still_issue_the_call_from_a_destructor():
    exiting = [rank(n, REDUCE, condition="exiting") for n in (1, 2)]
    assert diagnosis(rank(0, REDUCE, BARRIER, unfinished=1), *exiting) is None


def test_a_collective_that_all_have_issued_blames_nobody_in_particular():
    graph = wait_graph(*(rank(n, REDUCE, unfinished=1) for n in range(3)))
    assert prove(graph, {}) is None
    assert find_straggler(graph).on_busy_devices
    assert (
        "check them and the network"
        in explain_straggler(graph, find_straggler(graph), 80, is_fatal=False).fix
    )


def test_a_finding_about_a_thousand_ranks_fits_a_screen():
    snapshots = [
        rank(n, REDUCE, GATHER if n == 700 else REDUCE, unfinished=1, size=1000) for n in range(1000)
    ]
    finding = prove(wait_graph(*snapshots), {}).finding
    assert (finding.ranks, finding.hosts) == ((700,), ("gpu87",))
    assert len(finding.render()) < 600
