"""Explains why ranks never meet: their ports or ranks are wrong, or their process groups are out of step.

None of these is proof of a deadlock by itself. Each is the cause of a wait or a failure that it accounts for.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rankrun.core.snapshots import Call, Claim
from rankrun.diagnose import activity
from rankrun.diagnose.activity import Side, short
from rankrun.diagnose.wait_graph import Process, WaitGraph
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_ranks

CODE = "rendezvous-mismatch"
_NEW_GROUP = "/new_group "

# A process, and the group and the call that it is stuck in.
Stuck = tuple[Process, str, Call]


@dataclass(frozen=True)
class SetupError:
    """`ranks` are at fault, and `sites` are the lines to look at, the likeliest first."""

    headline: str
    table: list[Side]
    remarks: list[str]
    fix: str
    ranks: list[int]
    sites: list[str]

    def finding(self, wait_graph: WaitGraph) -> Finding:
        paragraphs = [[self.headline], activity.table(wait_graph, self.table), self.remarks]
        return activity.finding(wait_graph, CODE, "error", paragraphs, self.fix, self.ranks, self.sites)


def find_setup_error(wait_graph: WaitGraph, stuck: Sequence[Stuck]) -> SetupError | None:
    """The `stuck` calls must be those that connect: a rendezvous, a new group, or a group's first call."""
    finders = (_rank_taken_twice, _ports_differ, _joined_again, groups_out_of_step)
    return next(filter(None, (find(wait_graph, stuck) for find in finders)), None) if stuck else None


def _rank_taken_twice(wait_graph: WaitGraph, stuck: Sequence[Stuck]) -> SetupError | None:
    joining = [(p, _claim(wait_graph, p, group)) for p, group, _ in stuck]
    if not (joining := [(p, claim) for p, claim in joining if claim.world in wait_graph.misnumbered]):
        return None
    world = joining[0][1].world
    claims = [(p, p.claims[world]) for p in wait_graph.processes if world in p.claims]
    wrong = [p.rank for p, claim in claims if claim.rank != p.rank]
    missing = [rank for rank in range(claims[0][1].size) if rank not in wait_graph.worlds[world]]
    table = activity.sides(
        (p.rank, p, f"joins as rank {c.rank}", wait_graph.site_of_claim(p, c)) for p, c in claims
    )
    table.sort(key=lambda side: set(side.ranks).isdisjoint(wrong))
    headline = f"several ranks joined the process group under one rank, and none as {name_ranks(missing)}"
    fix = "pass the global RANK to init_process_group, not LOCAL_RANK, or leave the argument out."
    return SetupError(headline, table, [], fix, wrong, _sites(table))


def _ports_differ(wait_graph: WaitGraph, stuck: Sequence[Stuck]) -> SetupError | None:
    claims = {p: _claim(wait_graph, p, group) for p, group, _ in stuck if wait_graph.absence(group, 1).vacant}
    claims = {p: claim for p, claim in claims.items() if wait_graph.is_the_job(claim.world)}
    places = Counter(claim.place for claim in claims.values())
    if len(places) < 2:
        return None
    (usual, most), (_, second) = places.most_common(2)
    wrong = [p.rank for p, claim in claims.items() if claim.place != usual or most == second]
    kind = "port" if usual.isdecimal() else "file"
    table = activity.sides(
        (p.rank, p, f"waits at {kind} {c.place}", wait_graph.site_of_claim(p, c)) for p, c in claims.items()
    )
    table.sort(key=lambda side: set(side.ranks).isdisjoint(wrong))
    excerpts = filter(None, map(wait_graph.excerpts.get, _sites(table)))
    site, _, text = next((each.sets_port for each in excerpts if each.sets_port), "").partition(": ")
    remarks = [f"The script sets the port at {short(site)}  {text}"] if site and kind == "port" else []
    headline = f"the ranks wait for each other at {len(places)} different rendezvous {kind}s"
    fix = f"give every rank the same {kind}. rankrun already sets MASTER_ADDR and MASTER_PORT for them."
    return SetupError(headline, table, remarks, fix, wrong, [site] * len(remarks) + _sites(table))


def _joined_again(wait_graph: WaitGraph, stuck: Sequence[Stuck]) -> SetupError | None:
    """A child that is started by `spawn` imports the script again, and has its parent's rank."""
    children = {}
    for process, group, call in stuck:
        claim = _claim(wait_graph, process, group)
        parents = (p for p in wait_graph.by_rank[process.rank] if p is not process and not p.is_over)
        held = {(c.place, c.rank) for p in parents for c in p.view.claims if c.state == "joined"}
        if claim.state == "joining" and not process.view.is_top and (claim.place, claim.rank) in held:
            children[process] = call
    if not children:
        return None
    table = activity.sides((p.rank, p, "a child, in init_process_group", c.site) for p, c in children.items())
    ranks = sorted({process.rank for process in children})
    parents_of = [p for rank in ranks for p in wait_graph.by_rank[rank] if p.view.is_top]
    table += activity.sides((p.rank, p, "its parent", p.view.site) for p in parents_of)
    headline = (
        f"a child process of {name_ranks(ranks)} joined the process group again, under its parent's rank"
    )
    remark = (
        "A child that is started by spawn, such as a DataLoader's worker, runs the script's top level again."
    )
    fix = 'move init_process_group under `if __name__ == "__main__":`.'
    return SetupError(headline, table, [remark], fix, ranks, _sites(table))


def groups_out_of_step(wait_graph: WaitGraph, stuck: Sequence[Stuck]) -> SetupError | None:
    """torch names a group by counting the calls to `new_group`, so a rank that skips one is out of step."""
    by_name: dict[str, list[str]] = {}
    for key in (key for key in wait_graph.groups if _NEW_GROUP in key):
        by_name.setdefault(key.rpartition("/")[0], []).append(key)
    members = {wait_graph.groups[group].members for _, group, _ in stuck}
    for keys in (keys for keys in by_name.values() if keys[1:]):
        if members.isdisjoint(wait_graph.groups[key].members for key in keys):
            continue
        makers = {key: [p for p in wait_graph.members(key).values() if p and p.count(key)] for key in keys}
        table = activity.sides(
            (p.rank, p, f"new_group of {wait_graph.name_members(key)}", call.site)
            for key, processes in makers.items()
            for p in processes
            if (call := p.call_at(key, 1))
        )
        most = max((len(side.ranks) for side in table), default=0)
        table.sort(key=lambda side: len(side.ranks))
        wrong = [side for side in table if len(side.ranks) < most] or table
        number = keys[0].rpartition("/")[0].rpartition(" ")[2]
        headline = f"the ranks gave different members to their call number {number} of new_group"
        remark = "torch names a process group by counting those calls, so these groups got the same name."
        fix = "call new_group for every group on every rank, in the same order, also on ranks outside it."
        ranks = [rank for side in wrong for rank in side.ranks]
        return SetupError(headline, table, [remark], fix, ranks, _sites(table)) if table else None
    return None


def _claim(wait_graph: WaitGraph, process: Process, group: str) -> Claim:
    return process.claims[wait_graph.groups[group].world]


def _sites(table: Sequence[Side]) -> list[str]:
    return [site for side in table for site in side.site[:3]]
