"""On random wait graphs, the diagnosis never breaks, accuses no correct program, and finds each deadlock."""

from dataclasses import replace
from typing import get_args

from hypothesis import given, settings
from hypothesis import strategies as st

from rankrun.core.snapshots import (
    Blocking,
    Call,
    CallHistory,
    CallRecord,
    CaughtException,
    Condition,
    Group,
    GuardKind,
    NodeSnapshot,
    ProcessSnapshot,
    RankClaim,
    SourceExcerpt,
    SourceGuard,
    Wait,
    format_members,
)
from rankrun.diagnose.mismatch import mismatches
from rankrun.diagnose.proofs import (
    explain_mismatch,
    proofs,
    prove,
    prove_setup_error,
    trace_to_first_mismatch,
)
from rankrun.diagnose.status_view import build_status_view
from rankrun.diagnose.straggler import explain_straggler, find_straggler
from rankrun.diagnose.wait_graph import WaitGraph
from rankrun_preflight.codes import CODES

WORLD = "torch 29500 #0"
SITES = [f"train.py:{line}" for line in (1, 2, 3)]
REDUCE = Call("all_reduce", "all_reduce", "float32 4", site=("train.py:1",))
SEND, RECV = (Call(name, "transfer", site=("train.py:2",)) for name in ("send", "recv"))


class Job:
    """Ranks that run lists of blocking calls, as on gloo. A call ends once all its members have issued it."""

    def __init__(self, programs, groups):
        self.programs, self.groups = programs, groups
        self.issued = [0] * len(programs)

    def count(self, rank, group):
        return sum(name == group for name, _ in self.programs[rank][: self.issued[rank]])

    def is_blocked(self, rank):
        if not self.issued[rank]:
            return False
        group = self.programs[rank][self.issued[rank] - 1][0]
        return any(self.count(member, group) < self.count(rank, group) for member in self.groups[group])

    def step(self, rank):
        can_go_on = self.issued[rank] < len(self.programs[rank]) and not self.is_blocked(rank)
        if can_go_on:
            self.issued[rank] += 1
        return can_go_on

    def snapshot(self, rank):
        steps = self.programs[rank][: self.issued[rank]]
        own = {
            group: [index for index, (name, _) in enumerate(steps) if name == group]
            for group, members in self.groups.items()
            if rank in members
        }
        recent = tuple(CallRecord(name, own[name].index(i) + 1, i, 0.0) for i, (name, _) in enumerate(steps))
        waits = tuple(
            Wait(last.group, last.position, last.position, "certain", True, 0.0)
            for last in recent[-1:]
            if self.is_blocked(rank)
        )
        return ProcessSnapshot(
            rank,
            100 + rank,
            "running" if waits or steps != self.programs[rank] else "ended",
            claims=(RankClaim(WORLD, len(self.programs), rank, True, "joined"),),
            calls=tuple(call for _, call in steps),
            histories={group: CallHistory(len(calls), 1, tuple(calls)) for group, calls in own.items()},
            recent=recent,
            waits=waits,
        )

    def wait_graph(self):
        kinds = {name: "channel" if ">" in name else "host" for name in self.groups}
        groups = {
            name: Group(WORLD, format_members(members), kinds[name]) for name, members in self.groups.items()
        }
        snapshots = tuple(map(self.snapshot, range(len(self.programs))))
        ended = tuple(snapshot.rank for snapshot in snapshots if snapshot.condition == "ended")
        hosts = dict.fromkeys(range(len(snapshots)), "gpu-01")
        return WaitGraph([(NodeSnapshot("gpu-01", snapshots, groups, ended=ended), 30.0)], hosts)


@st.composite
def correct_jobs(draw):
    """Every rank takes its part in one order of calls, so each call can finish."""
    size = draw(st.integers(2, 6))
    teams = st.lists(st.integers(0, size - 1), min_size=2, unique=True)
    programs, groups = [[] for _ in range(size)], {}
    for members, is_transfer in draw(st.lists(st.tuples(teams, st.booleans()), min_size=1, max_size=10)):
        parts = (
            dict(zip(members, (SEND, RECV), strict=False)) if is_transfer else dict.fromkeys(members, REDUCE)
        )
        name = "{}>{}#0/0".format(*members) if is_transfer else format_members(members)
        groups[name] = list(parts)
        for rank, call in parts.items():
            programs[rank].append((name, call))
    return Job(programs, groups)


@given(correct_jobs(), st.randoms())
def test_no_moment_of_a_correct_program_gives_a_proof(job, random):
    ranks = list(range(len(job.programs)))
    while any(job.step(rank) for rank in random.sample(ranks, len(ranks))):
        assert prove(job.wait_graph(), {}) is None
    assert not any(map(job.is_blocked, ranks))


@settings(max_examples=300)
@given(correct_jobs(), st.randoms())
def test_a_program_that_skips_or_reorders_calls_gives_a_proof_just_if_it_hangs(job, random):
    ranks = range(len(job.programs))
    program = random.choice([program for program in job.programs if program])
    moved = program.pop(random.randrange(len(program)))
    if random.random() < 0.7:
        program.insert(random.randrange(len(program) + 1), moved)
    while any(map(job.step, ranks)):
        pass
    proof = prove(job.wait_graph(), {})
    assert bool(proof) == any(map(job.is_blocked, ranks))
    assert proof is None or proof.finding.code in ("collective-skipped", "collective-cycle")


def some(values):
    return st.lists(values, max_size=2).map(tuple)


SITE = st.sampled_from(SITES)
CAUGHT = st.builds(CaughtException, SITE, st.just("ValueError: a bad batch"), st.integers(1, 2))
CALLS = st.builds(
    lambda names, **more: Call(*names, **more),
    st.sampled_from(
        [
            ("barrier", "barrier"),
            ("all_reduce", "all_reduce", "float32 1"),
            ("all_reduce", "all_reduce", "int32 1", "[1]"),
            ("all_gather", "all_gather", "float32 8"),
            ("broadcast", "broadcast 0", "int64 4"),
            ("send", "transfer"),
            ("recv", "transfer"),
            ("init_process_group", "rendezvous"),
        ]
    ),
    site=some(SITE),
    gate=st.sampled_from(["", "", "", "profile"]),
    handling=st.none() | CAUGHT,
    reduction=st.sampled_from(["", "sum", "max"]),
)
GUARDS = st.builds(
    SourceGuard,
    st.sampled_from(get_args(GuardKind)),
    SITE,
    st.just("if rank == 0:"),
    st.booleans(),
    st.just("") | SITE,
    st.none() | st.integers(0, 4),
)
EXCERPTS = st.dictionaries(SITE, st.builds(SourceExcerpt, st.just("step()"), some(GUARDS)))


def any_snapshot(random, calls, rank, claim, groups):
    """Any counts, waits and states, whether or not a program could bring them about."""
    histories, recent, waits = {}, [], []
    for name in groups:
        count = random.randrange(4)
        indexes = [random.randrange(len(calls)) for _ in range(count)]
        forgotten = random.choice([0, 0, 0, count // 2])
        histories[name] = CallHistory(count, forgotten + 1, tuple(indexes[forgotten:]))
        recent += [CallRecord(name, position, index, 0.0) for position, index in enumerate(indexes, 1)]
        if count and random.random() < 0.6:
            blocking = random.choice(["certain", *get_args(Blocking)])
            first = random.randrange(count + 1)
            waits.append(Wait(name, first, count, blocking, first > 0, 0.0, queued=random.random() < 0.2))
    snapshot = ProcessSnapshot(
        rank, 100 + rank, claims=(claim,), calls=calls, histories=histories, recent=tuple(recent)
    )
    flags = {name: random.random() < 0.2 for name in ("awaits_child", "may_catch")}
    flags |= {name: random.random() < 0.8 for name in ("is_only_caller", "is_main")}
    return replace(
        snapshot,
        condition=random.choice(["running"] * 6 + list(get_args(Condition))),
        waits=tuple(waits),
        gated=tuple(entry for entry in recent if calls[entry.call].gate),
        handling=random.choice([None, *(call.handling for call in calls)]),
        site=tuple(random.sample(SITES, random.randrange(3))),
        **flags,
    )


def any_wait_graph(random, calls, excerpts):
    size = random.randint(1, 5)
    ports = ["29500", "29501", "29502"][: random.choice([1, 1, 2, 3])]
    sizes = {port: size + 1 if random.random() < 0.2 else size for port in ports}
    members, groups = {}, {}
    for port, count in sizes.items():
        for name in ("", "new_group 1", "new_group 1", "0:gloo", "1:nccl")[: random.randint(1, 5)]:
            ranks = random.sample(range(count), random.randint(1, count)) if name else range(count)
            kind = random.choice(["host", "device", "channel"]) if ":" in name else "meeting"
            key = f"{port}/{name}/{format_members(ranks)}"
            members[key], groups[key] = ranks, Group(port, format_members(ranks), kind, random.random() < 0.2)
    snapshots = []
    for rank in [*range(size), *random.sample(range(size), random.randrange(2))]:
        port = random.choice(ports)
        claimed = rank if random.random() < 0.8 else random.randrange(size)
        state = random.choice(["joining", "joined", "joined", "left"])
        claim = RankClaim(port, sizes[port], claimed, random.random() < 0.5, state, "gpu-01", port)
        own = [key for key, group in groups.items() if group.world == port and claimed in members[key]]
        if random.random() < 0.9:
            snapshots.append(any_snapshot(random, calls, rank, claim, own))
    ended, unobserved, fallen = (tuple(r for r in range(size) if random.random() < 0.15) for _ in range(3))
    node_snapshot = NodeSnapshot("gpu-01", tuple(snapshots), groups, excerpts, ended, unobserved)
    return WaitGraph([(node_snapshot, 30.0)], dict.fromkeys(range(size), "gpu-01"), fallen)


@given(st.randoms(use_true_random=True), st.lists(CALLS, min_size=1, max_size=3).map(tuple), EXCERPTS)
def test_any_wait_graph_is_diagnosed_without_a_fault(random, calls, excerpts):
    for _ in range(50):
        wait_graph = any_wait_graph(random, calls, excerpts)
        pairings = {each.group: explain_mismatch(wait_graph, each) for each in mismatches(wait_graph)}
        found = filter(None, [prove_setup_error(wait_graph), *proofs(wait_graph, {"profile": [0]})])
        findings = [trace_to_first_mismatch(proof, pairings).finding for proof in found]
        if straggler := find_straggler(wait_graph):
            findings.append(explain_straggler(wait_graph, straggler, 30, is_fatal=True))
        for finding in findings:
            assert CODES[finding.code].source == "watch"
            assert CODES[finding.code].severity in ("error", "either")
            assert finding.ranks
            assert set(finding.ranks) <= set(wait_graph.hosts)
        assert build_status_view(wait_graph, 0.0, [0], [(group, 1) for group in pairings], "", {}).lanes
