"""Explains why ranks fail to connect: wrong ports, wrong ranks, or calls of new_group that are out of step.

None of these proves a deadlock by itself. Each only explains a wait or a failure that has already been seen.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rankrun.core.snapshots import Call, RankClaim
from rankrun.diagnose import activity
from rankrun.diagnose.activity import RankBucket, short_site
from rankrun.diagnose.wait_graph import Process, WaitGraph
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_ranks

CODE = "rendezvous-mismatch"
_NEW_GROUP = "/new_group "

# A process, with the group and the call that it is stuck in.
StuckCall = tuple[Process, str, Call]


@dataclass(frozen=True)
class SetupError:
    """The parts of a finding. `ranks` are at fault, and `sites` are the lines to look at, likeliest first."""

    headline: str
    table: list[RankBucket]
    remarks: list[str]
    fix: str
    ranks: list[int]
    sites: list[str]

    def finding(self, wait_graph: WaitGraph) -> Finding:
        paragraphs = [[self.headline], activity.format_table(wait_graph, self.table), self.remarks]
        return activity.make_finding(wait_graph, CODE, "error", paragraphs, self.fix, self.ranks, self.sites)


def find_setup_error(wait_graph: WaitGraph, stuck: Sequence[StuckCall]) -> SetupError | None:
    """Explains `stuck` calls that connect ranks: a rendezvous, new_group, or a group's first call."""
    finders = (_rank_taken_twice, _ports_differ, _child_joined_again, groups_out_of_step)
    return next(filter(None, (find(wait_graph, stuck) for find in finders)), None) if stuck else None


def _rank_taken_twice(wait_graph: WaitGraph, stuck: Sequence[StuckCall]) -> SetupError | None:
    joining = [(p, _claim(wait_graph, p, group)) for p, group, _ in stuck]
    if not (joining := [(p, claim) for p, claim in joining if claim.world in wait_graph.misnumbered]):
        return None
    world = joining[0][1].world
    claims = [(p, p.claims[world]) for p in wait_graph.processes if world in p.claims]
    wrong = [p.rank for p, claim in claims if claim.rank != p.rank]
    missing = [rank for rank in range(claims[0][1].size) if rank not in wait_graph.worlds[world]]
    table = activity.bucket_ranks(
        (p.rank, p, f"joins as rank {c.rank}", wait_graph.site_of_claim(p, c)) for p, c in claims
    )
    table.sort(key=lambda bucket: set(bucket.ranks).isdisjoint(wrong))
    headline = f"several processes joined with the same rank, and none joined as {name_ranks(missing)}"
    fix = "pass the global RANK to init_process_group, not LOCAL_RANK, or leave the argument out."
    return SetupError(headline, table, [], fix, wrong, _sites(table))


def _ports_differ(wait_graph: WaitGraph, stuck: Sequence[StuckCall]) -> SetupError | None:
    claims = {
        p: _claim(wait_graph, p, group)
        for p, group, _ in stuck
        if wait_graph.missing_members(group, 1).unclaimed
    }
    claims = {p: claim for p, claim in claims.items() if wait_graph.is_the_job(claim.world)}
    endpoints = Counter(claim.endpoint for claim in claims.values())
    if len(endpoints) < 2:
        return None
    (usual, most), (_, second) = endpoints.most_common(2)
    wrong = [p.rank for p, claim in claims.items() if claim.endpoint != usual or most == second]
    kind = "port" if usual.isdecimal() else "file"
    table = activity.bucket_ranks(
        (p.rank, p, f"waits at {kind} {c.endpoint}", wait_graph.site_of_claim(p, c))
        for p, c in claims.items()
    )
    table.sort(key=lambda bucket: set(bucket.ranks).isdisjoint(wrong))
    excerpts = filter(None, map(wait_graph.excerpts.get, _sites(table)))
    site, _, text = next((each.sets_port for each in excerpts if each.sets_port), "").partition(": ")
    remarks, sites = [], _sites(table)
    if site and kind == "port":
        remarks.append(f"The script sets the port at {short_site(site)}  {text}")
        sites.insert(0, site)
    headline = f"the ranks are waiting for each other at {len(endpoints)} different rendezvous {kind}s"
    fix = f"give every rank the same {kind}. rankrun already sets MASTER_ADDR and MASTER_PORT for them."
    return SetupError(headline, table, remarks, fix, wrong, sites)


def _child_joined_again(wait_graph: WaitGraph, stuck: Sequence[StuckCall]) -> SetupError | None:
    """Finds a child that joined under its parent's rank, as happens when `spawn` imports the script again."""
    children = {}
    for process, group, call in stuck:
        claim = _claim(wait_graph, process, group)
        parents = (p for p in wait_graph.by_rank[process.rank] if p is not process and not p.is_over)
        held = {(c.endpoint, c.rank) for p in parents for c in p.snapshot.claims if c.state == "joined"}
        if claim.state == "joining" and not process.snapshot.is_main and (claim.endpoint, claim.rank) in held:
            children[process] = call
    if not children:
        return None
    table = activity.bucket_ranks(
        (p.rank, p, "child process, in init_process_group", c.site) for p, c in children.items()
    )
    ranks = sorted({process.rank for process in children})
    parents_of = [p for rank in ranks for p in wait_graph.by_rank[rank] if p.snapshot.is_main]
    table += activity.bucket_ranks((p.rank, p, "parent process", p.snapshot.site) for p in parents_of)
    headline = (
        f"a child process of {name_ranks(ranks)} joined the process group again, under its parent's rank"
    )
    remark = (
        "A child started with spawn, such as a DataLoader worker, runs the script's top-level code again."
    )
    fix = 'move init_process_group under `if __name__ == "__main__":`.'
    return SetupError(headline, table, [remark], fix, ranks, _sites(table))


def groups_out_of_step(wait_graph: WaitGraph, stuck: Sequence[StuckCall]) -> SetupError | None:
    """Finds ranks that skipped a call of `new_group`. torch names groups by counting those calls."""
    by_name: dict[str, list[str]] = {}
    for key in (key for key in wait_graph.groups if _NEW_GROUP in key):
        by_name.setdefault(key.rpartition("/")[0], []).append(key)
    members = {wait_graph.groups[group].members for _, group, _ in stuck}
    for keys in (keys for keys in by_name.values() if keys[1:]):
        if members.isdisjoint(wait_graph.groups[key].members for key in keys):
            continue
        creators = {key: [p for p in wait_graph.members(key).values() if p and p.count(key)] for key in keys}
        table = activity.bucket_ranks(
            (p.rank, p, f"new_group of {wait_graph.name_members(key)}", call.site)
            for key, processes in creators.items()
            for p in processes
            if (call := p.call_at(key, 1))
        )
        most = max((len(bucket.ranks) for bucket in table), default=0)
        table.sort(key=lambda bucket: len(bucket.ranks))
        wrong = [bucket for bucket in table if len(bucket.ranks) < most] or table
        number = keys[0].rpartition("/")[0].rpartition(" ")[2]
        headline = f"the ranks passed different members to new_group (call #{number})"
        remark = "torch names a process group by counting those calls, so these groups got the same name."
        fix = "call new_group for every group on every rank, in the same order, even on non-members."
        ranks = [rank for bucket in wrong for rank in bucket.ranks]
        return SetupError(headline, table, [remark], fix, ranks, _sites(table)) if table else None
    return None


def _claim(wait_graph: WaitGraph, process: Process, group: str) -> RankClaim:
    return process.claims[wait_graph.groups[group].world]


def _sites(table: Sequence[RankBucket]) -> list[str]:
    return [site for bucket in table for site in bucket.site[:3]]
