"""The coordinator's part in the symmetry check."""

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from rankrun.core.report import JobEnded
from rankrun.protocol import symmetry_messages as m
from rankrun.protocol.messages import Reread, ScriptRead
from rankrun.protocol.pool import AgentPool, Member
from rankrun.runtimes import RUNTIMES
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.guard import Guard
from rankrun_preflight.ranksets import Node, name_nodes
from rankrun_preflight.symmetry import environment, files, machine, modules
from rankrun_preflight.symmetry.compare import HostFacts, check_symmetry
from rankrun_preflight.symmetry.directories import (
    FolderFacts,
    describe_room,
    judge_sharing,
    judge_writing,
    match_folders,
    pair_up,
)
from rankrun_preflight.symmetry.grouping import Entries, condense, disagreement

# The coordinator's part in --shared-dir and --output-dir.

_Given = Mapping[Node, Sequence[FolderFacts]]


async def check_folders(pool: AgentPool) -> CheckResult:
    # Nobody looks before all have written, so no NFS client has cached a marker's absence.
    replies = await pool.ask_all(m.WriteMarkers(os.urandom(8).hex()), m.MarkersWritten)
    shared = {member.node: replies[member].shared for member in pool.members}
    output = {member.node: replies[member].output for member in pool.members}
    if not any(shared.values()) and not any(output.values()):
        return CheckResult("symmetry", "pass")
    many = len(pool.members) > 1
    findings, doubts = await _check_sharing(pool, shared) if many else ([], [])
    await pool.ask_all(m.RemoveMarkers(), m.MarkersRemoved)
    rooms = []
    for option, given in (("--shared-dir", shared), ("--output-dir", output)):
        for positions in match_folders(given):
            folder = {node: given[node][position] for node, position in positions.items()}
            findings += judge_writing(option, folder, many)
            rooms.append(describe_room(folder.values()))
            doubts += [
                f"{option} {facts.path} on {name_nodes([node])}: {facts.reason}"
                for node, facts in folder.items()
                if facts.state == "unknown"
            ]
    if doubts:
        return CheckResult("symmetry", "unchecked", tuple(condense(findings)), doubts[0])
    return CheckResult.of("symmetry", condense(findings), ", ".join(dict.fromkeys(filter(None, rooms))))


async def _check_sharing(pool: AgentPool, shared: _Given) -> tuple[list[Finding], list[str]]:
    """The findings, and the reasons why some of it is unproved."""
    findings, doubts, folders = [], [], []
    peers: dict[Node, list[tuple[int, ...]]] = {node: [()] * len(given) for node, given in shared.items()}
    for positions in match_folders(shared):
        path = next(shared[node][position].path for node, position in positions.items())
        if others := [node for node in shared if node not in positions]:
            doubts.append(f"--shared-dir {path} was not given to {name_nodes(others)}")
        writers = {node: at for node, at in positions.items() if shared[node][at].state == "writable"}
        folders.append((path, writers))
        for node, ranks in pair_up(writers).items():
            peers[node][writers[node]] = ranks
    requests = {
        member: m.SeekMarkers(tuple(peers[member.node])) for member in pool.members if peers[member.node]
    }
    seen = {member.node: reply.peers for member, reply in (await pool.ask(requests, m.MarkersSeen)).items()}
    for path, writers in folders:
        sights = {node: found for node, at in writers.items() if (found := seen[node][at]) is not None}
        if silent := [node for node in writers if node not in sights]:
            doubts.append(f"--shared-dir {path} did not answer on {name_nodes(silent)}")
        else:
            findings += judge_sharing(path, sights)
    return findings, doubts


# Compares the nodes topic by topic: digests from all, and details from one node of each group.

# Nodes of different roles run different programs, but over one network.
_FOR_ALL_ROLES = ("libraries", "variables")


async def check_topics(pool: AgentPool, frameworks: Collection[str]) -> list[CheckResult]:
    arguments = {member.node: member.arrival.arguments for member in pool.members}
    judges: dict[str, Callable[[Entries], list[Finding]]] = {
        "imports": partial(modules.compare_imports, frameworks=frameworks),
        "files": partial(files.compare_files, arguments=arguments),
        "libraries": modules.compare_libraries,
        "packages": modules.compare_bystanders,
        "compiler flags": environment.compare_compiler_flags,
        "variables": environment.compare_variables,
        "hardware": machine.compare_machines,
    }
    replies = await pool.ask_all(m.Describe(), m.Description)
    described = {member: replies[member] for member in pool.members}
    disputes = [(topic, digests) for topic in judges for digests in _disputes(topic, described)]
    details = await _fetch(pool, disputes)

    def judge(topic: str, digests: Mapping[Member, str]) -> CheckResult:
        entries = {member.node: details[topic, digest] for member, digest in digests.items()}
        return CheckResult.of("symmetry", judges[topic](entries))

    results = [CheckResult.attempt("symmetry", partial(judge, *dispute)) for dispute in disputes]
    unread = [
        CheckResult.unchecked("symmetry", f"the {topic} of {name_nodes([member.node])}: {reason}")
        for member, description in described.items()
        for topic, reason in description.unread.items()
    ]
    findings = condense(finding for result in results for finding in result.findings)
    broken = [result for result in results if result.status == "unchecked"]
    return [CheckResult.of("symmetry", findings), *broken, *unread, await _check_clocks(pool)]


def _disputes(topic: str, described: Mapping[Member, m.Description]) -> list[dict[Member, str]]:
    """The digests of each set of nodes that should agree on the topic, and does not."""
    by_role: dict[str, dict[Member, str]] = {}
    for member, description in described.items():
        if topic in description.digests:
            role = "" if topic in _FOR_ALL_ROLES else member.arrival.role
            by_role.setdefault(role, {})[member] = description.digests[topic]
    return [digests for digests in by_role.values() if len(set(digests.values())) > 1]


async def _fetch(
    pool: AgentPool, disputes: Sequence[tuple[str, Mapping[Member, str]]]
) -> dict[tuple[str, str], dict[str, str]]:
    speakers = {(topic, digest): member for topic, digests in disputes for member, digest in digests.items()}
    wanted: dict[Member, list[str]] = {}
    for (topic, _), member in speakers.items():
        wanted.setdefault(member, []).append(topic)
    replies = await pool.ask({member: m.Elaborate(tuple(of)) for member, of in wanted.items()}, m.Elaboration)
    return {(topic, digest): replies[member].entries[topic] for (topic, digest), member in speakers.items()}


async def _check_clocks(pool: AgentPool) -> CheckResult:
    began = time.monotonic()
    replies = await pool.ask_all(m.ReadClock(), m.ClockRead)
    round_trip = time.monotonic() - began
    readings = {member.node: reply.time for member, reply in replies.items()}
    return CheckResult.of("symmetry", machine.compare_clocks(readings, round_trip))


async def reread_scripts(pool: AgentPool) -> None:
    """For launchers that have run for a while. A restart runs the script as it is by then."""
    for member, reply in (await pool.ask_all(Reread(), ScriptRead)).items():
        member.arrival = replace(member.arrival, script=reply.script)


async def compare_hosts(pool: AgentPool) -> CheckResult:
    results = []
    with Guard("the symmetry check", unless=JobEnded) as guard:
        runtimes = [RUNTIMES[m.arrival.runtime] for m in pool.members if m.arrival.runtime in RUNTIMES]
        frameworks = sorted({name for runtime in runtimes for name in runtime.packages})
        results.append(CheckResult.attempt("symmetry", lambda: _compare_arrivals(pool, frameworks)))
        if len(pool.members) > 1:  # a job of one node pays for none of it
            results += [_compare_hash_seeds(pool), *await check_topics(pool, frameworks)]
        results.append(await check_folders(pool))
    if guard.fault:
        results.append(CheckResult.broken("symmetry", guard))
    return CheckResult.attempt("symmetry", lambda: _combine(results))


def _compare_arrivals(pool: AgentPool, frameworks: Collection[str]) -> CheckResult:
    arrivals = {member.node: member.arrival for member in pool.members}
    hosts = [HostFacts(node, a.role, a.target, a.arguments, a.script) for node, a in arrivals.items()]
    return check_symmetry(hosts, frameworks)


def _compare_hash_seeds(pool: AgentPool) -> CheckResult:
    seeds = {member.node: member.arrival.hash_seed for member in pool.members if member.arrival.hash_seed}
    fix = "set one value on every node, or none; sets of strings iterate in an order that depends on it."
    return CheckResult.of(
        "symmetry", disagreement(seeds, "PYTHONHASHSEED", "hash-seed-differs", "warning", fix)
    )


def _combine(results: Sequence[CheckResult]) -> CheckResult:
    """A refusal stands whatever else is unknown, but what was not checked never shows as passed."""
    reasons = [result.note for result in results if result.status == "unchecked"]
    note = next((result.note for result in results if result.note), "")
    whole = CheckResult.of("symmetry", (finding for result in results for finding in result.findings), note)
    if reasons and whole.status != "fail":
        return CheckResult("symmetry", "unchecked", whole.findings, reasons[0])
    return whole
