"""The symmetry check: whether all nodes have the same code, packages, settings and hardware.

Each agent describes its node topic by topic, and sends only a digest of each. Where the digests differ, the
coordinator fetches the details from one node of each group. The check also tests --shared-dir and
--output-dir, by having each node write a marker file and look for those of others.

A job on one node compares no topics. Their readers and comparers are therefore reached as `symmetry.<name>`,
which imports their modules on first use.
"""

import asyncio
import hashlib
import json
import os
import shutil
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar, get_args

from rankrun.checks.base import AgentContext, Check, CoordinatorContext, NodeResults
from rankrun.checks.node_facts import NodeFacts, reinspect_script
from rankrun.core.codec import decode
from rankrun.core.interpreter import argv_for
from rankrun.core.offload import run_for_json, run_in_thread
from rankrun.core.plan import Plan
from rankrun.core.report import JobEnded
from rankrun.protocol.messages import Done
from rankrun.protocol.pool import Member
from rankrun.runtimes import COMMUNICATION_PACKAGES, RUNTIMES
from rankrun_preflight import symmetry
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.guard import Guard
from rankrun_preflight.hardware import read_limits, text_of
from rankrun_preflight.ranksets import Node, name_nodes
from rankrun_preflight.redaction import Redactor
from rankrun_preflight.script import ScriptFacts
from rankrun_preflight.symmetry import (
    TOKEN,
    DirectoryFacts,
    Entries,
    HostFacts,
    Markers,
    check_shared,
    check_symmetry,
    check_writable,
    choose_peers,
    condense,
    describe_free_space,
    disagreement,
    match_directories,
)
from rankrun_preflight.threads import run_with_deadline

NAME = "symmetry"
_T = TypeVar("_T")
_READ_SECONDS, _MARKER_SEARCH_SECONDS, _MARKER_REMOVAL_SECONDS = 15, 3, 2
_MAX_PEERS = 64
# Nodes with different roles run different programs, but they share one network.
_TOPICS_FOR_ALL_ROLES = ("libraries", "variables")

# The messages. No request names a path, a file or an environment variable.


@dataclass(frozen=True)
class RereadScript:
    """Asks for the script as it is now. The reply is `ScriptRead`."""


@dataclass(frozen=True)
class ScriptRead:
    script: ScriptFacts | str


@dataclass(frozen=True)
class GetDigests:
    """The reply is `Digests`."""


@dataclass(frozen=True)
class Digests:
    """For each topic, either its digest or the reason why it is `unread`."""

    digests: dict[str, str]
    unread: dict[str, str]


@dataclass(frozen=True)
class GetDetails:
    """Asks for the entries behind some digests. The reply is `Details`."""

    topics: tuple[str, ...]


@dataclass(frozen=True)
class Details:
    entries: dict[str, dict[str, str]]


@dataclass(frozen=True)
class ReadClock:
    """The reply is `ClockRead`."""


@dataclass(frozen=True)
class ClockRead:
    time: float


@dataclass(frozen=True)
class WriteMarkers:
    """Asks for a marker in each directory that the agent's own launcher was given."""

    token: str

    def __post_init__(self) -> None:
        if not TOKEN.fullmatch(self.token):
            raise ValueError("malformed marker")


@dataclass(frozen=True)
class MarkersWritten:
    shared: tuple[DirectoryFacts, ...]
    output: tuple[DirectoryFacts, ...]


@dataclass(frozen=True)
class FindMarkers:
    """For each of the agent's shared directories, the node ranks whose markers it should look for."""

    peers: tuple[tuple[int, ...], ...]

    def __post_init__(self) -> None:
        if any(len(ranks) > _MAX_PEERS for ranks in self.peers):
            raise ValueError("too many peers")


@dataclass(frozen=True)
class MarkersFound:
    """The result for each shared directory, or None if it did not respond."""

    peers: tuple[tuple[int, ...] | None, ...]


@dataclass(frozen=True)
class RemoveMarkers:
    """The reply is `Done`."""


_Request = RereadScript | GetDigests | GetDetails | ReadClock | WriteMarkers | FindMarkers | RemoveMarkers


class SymmetryCheck(Check):
    """On an agent, it keeps the topics that it has read and the markers that it has written."""

    requests = get_args(_Request)

    def __init__(self) -> None:
        self._topics: dict[str, dict[str, str]] = {}
        self._markers: Markers | None = None
        self._cleanup: asyncio.Task[None] | None = None

    async def run_on_coordinator(self, job: CoordinatorContext, node_results: NodeResults) -> CheckResult:
        results = []
        has_peers = len(job.members) > 1
        with Guard("the symmetry check", unless=JobEnded) as guard:  # what is found before a fault stands
            if has_peers and job.occasion != "start":  # a restart runs the script as it is by then
                for member, reply in (await job.ask_all(RereadScript(), ScriptRead)).items():
                    member.info = replace(member.info, script=reply.script)
            runtimes = [RUNTIMES[m.info.runtime] for m in job.members if m.info.runtime in RUNTIMES]
            frameworks = sorted({name for runtime in runtimes for name in runtime.packages})
            results.append(CheckResult.attempt(NAME, lambda: _compare_commands(job.members, frameworks)))
            if has_peers:
                results += [_compare_hash_seeds(job.members), *await compare_topics(job, frameworks)]
            results.append(await _check_directories(job))
        if guard.fault:
            results.append(CheckResult.broken(NAME, guard))
        return _combine(results)

    async def answer(self, request: _Request, node: AgentContext) -> object:
        match request:
            case RereadScript():
                with Guard("the second inspection of the script") as guard:
                    return ScriptRead(await reinspect_script(node.plan, node.facts, node.redactor))
                return ScriptRead(guard.note)
            case GetDigests():
                return await self._read_digests(node)
            case GetDetails(topics):
                return Details({name: self._topics[name] for name in topics if name in self._topics})
            case ReadClock():
                return ClockRead(time.time())
            case WriteMarkers(token):
                await self._remove_markers()
                return await self._write_markers(Markers(token, node.position.node.node_rank), node)
            case FindMarkers(peers):
                return await self._find_markers(node.plan.preflight.shared_dirs, peers)
            case RemoveMarkers():
                await self._remove_markers()
                return Done()

    async def _read_digests(self, node: AgentContext) -> Digests:
        topics = await read_topics(node.plan, node.facts, node.redactor)
        self._topics = {name: topic for name, topic in topics.items() if not isinstance(topic, str)}
        return Digests(
            {name: _digest(entries) for name, entries in self._topics.items()},
            {name: node.redactor.scrub(topic) for name, topic in topics.items() if isinstance(topic, str)},
        )

    async def _write_markers(self, markers: Markers, node: AgentContext) -> MarkersWritten:
        scrub = node.redactor.scrub

        async def write(directory: str) -> DirectoryFacts:
            result = await _read_in_thread(partial(markers.write, directory))
            facts = DirectoryFacts(directory, "unknown", result) if isinstance(result, str) else result
            return replace(facts, path=scrub(facts.path), reason=scrub(facts.reason))

        shared, output = node.plan.preflight.shared_dirs, node.plan.preflight.output_dirs
        if shared or output:
            self._markers, self._cleanup = markers, asyncio.create_task(_remove_when_cancelled(markers))
            await asyncio.sleep(0)  # a task that is cancelled before it has started would not clean up
        written = tuple(await asyncio.gather(*map(write, (*shared, *output))))
        return MarkersWritten(written[: len(shared)], written[len(shared) :])

    async def _find_markers(self, directories: Sequence[str], peers: Sequence[Sequence[int]]) -> MarkersFound:
        if (markers := self._markers) is None:
            return MarkersFound(())
        searches = [
            _read_in_thread(partial(markers.seek, directory, node_ranks, _MARKER_SEARCH_SECONDS))
            for directory, node_ranks in zip(directories, peers, strict=False)
        ]
        results = await asyncio.gather(*searches)
        return MarkersFound(tuple(None if isinstance(result, str) else result for result in results))

    async def _remove_markers(self) -> None:
        if cleanup := self._cleanup:
            self._markers = self._cleanup = None
            cleanup.cancel()
            await asyncio.wait([cleanup])


# The coordinator's side.


def _compare_commands(members: Sequence[Member], frameworks: Collection[str]) -> CheckResult:
    hosts = [HostFacts(m.node, m.info.role, m.info.target, m.info.arguments, m.info.script) for m in members]
    return check_symmetry(hosts, frameworks)


def _compare_hash_seeds(members: Sequence[Member]) -> CheckResult:
    seeds = {member.node: member.info.hash_seed for member in members if member.info.hash_seed}
    fix = "set one value on every node, or none; sets of strings iterate in an order that depends on it."
    return CheckResult.of(NAME, disagreement(seeds, "PYTHONHASHSEED", "hash-seed-differs", "warning", fix))


async def compare_topics(job: CoordinatorContext, frameworks: Collection[str]) -> list[CheckResult]:
    arguments = {member.node: member.info.arguments for member in job.members}
    comparers: dict[str, Callable[[Entries], list[Finding]]] = {
        "imports": partial(symmetry.compare_imports, frameworks=frameworks),
        "files": partial(symmetry.compare_files, arguments=arguments),
        "libraries": symmetry.compare_libraries,
        "packages": symmetry.compare_indirect_packages,
        "compiler flags": symmetry.compare_compiler_flags,
        "variables": symmetry.compare_variables,
        "hardware": symmetry.compare_machines,
    }
    replies = await job.ask_all(GetDigests(), Digests)
    in_order = {member: replies[member] for member in job.members}
    mismatches = [(topic, digests) for topic in comparers for digests in _mismatches(topic, in_order)]
    details = await _fetch_details(job, mismatches)

    def compare(topic: str, digests: Mapping[Member, str]) -> CheckResult:
        entries = {member.node: details[topic, digest] for member, digest in digests.items()}
        return CheckResult.of(NAME, comparers[topic](entries))

    results = [CheckResult.attempt(NAME, partial(compare, *mismatch)) for mismatch in mismatches]
    unread = [
        CheckResult.unchecked(NAME, f"the {topic} of {name_nodes([member.node])}: {reason}")
        for member, reply in in_order.items()
        for topic, reason in reply.unread.items()
    ]
    findings = condense(finding for result in results for finding in result.findings)
    broken = [result for result in results if result.status == "unchecked"]
    return [CheckResult.of(NAME, findings), *broken, *unread, await _compare_clocks(job)]


def _mismatches(topic: str, replies: Mapping[Member, Digests]) -> list[dict[Member, str]]:
    """The digests of each set of nodes that should agree on the topic and does not."""
    by_role: dict[str, dict[Member, str]] = {}
    for member, reply in replies.items():
        if topic in reply.digests:
            role = "" if topic in _TOPICS_FOR_ALL_ROLES else member.info.role
            by_role.setdefault(role, {})[member] = reply.digests[topic]
    return [digests for digests in by_role.values() if len(set(digests.values())) > 1]


async def _fetch_details(
    job: CoordinatorContext, mismatches: Sequence[tuple[str, Mapping[Member, str]]]
) -> dict[tuple[str, str], dict[str, str]]:
    """The entries for each topic and digest, from one of the nodes that sent that digest."""
    sources = {(topic, digest): member for topic, digests in mismatches for member, digest in digests.items()}
    wanted: dict[Member, list[str]] = {}
    for (topic, _), member in sources.items():
        wanted.setdefault(member, []).append(topic)
    replies = await job.ask({member: GetDetails(tuple(topics)) for member, topics in wanted.items()}, Details)
    return {(topic, digest): replies[member].entries[topic] for (topic, digest), member in sources.items()}


async def _compare_clocks(job: CoordinatorContext) -> CheckResult:
    began = time.monotonic()
    replies = await job.ask_all(ReadClock(), ClockRead)
    round_trip = time.monotonic() - began
    readings = {member.node: reply.time for member, reply in replies.items()}
    return CheckResult.of(NAME, symmetry.compare_clocks(readings, round_trip))


async def _check_directories(job: CoordinatorContext) -> CheckResult:
    # No node looks before all have written, so that no NFS client caches the absence of a marker.
    replies = await job.ask_all(WriteMarkers(os.urandom(8).hex()), MarkersWritten)
    shared = {member.node: replies[member].shared for member in job.members}
    output = {member.node: replies[member].output for member in job.members}
    if not any(shared.values()) and not any(output.values()):
        return CheckResult(NAME, "pass")
    has_peers = len(job.members) > 1
    findings, unverified = await _check_sharing(job, shared) if has_peers else ([], [])
    await job.ask_all(RemoveMarkers(), Done)
    free_space = []
    for option, given in (("--shared-dir", shared), ("--output-dir", output)):
        for indices in match_directories(given):
            directory = {node: given[node][index] for node, index in indices.items()}
            findings += check_writable(option, directory, has_peers)
            free_space.append(describe_free_space(directory.values()))
            unverified += [
                f"{option} {facts.path} on {name_nodes([node])}: {facts.reason}"
                for node, facts in directory.items()
                if facts.state == "unknown"
            ]
    if unverified:
        return CheckResult(NAME, "unchecked", tuple(condense(findings)), unverified[0])
    return CheckResult.of(NAME, condense(findings), ", ".join(dict.fromkeys(filter(None, free_space))))


async def _check_sharing(
    job: CoordinatorContext, shared: Mapping[Node, Sequence[DirectoryFacts]]
) -> tuple[list[Finding], list[str]]:
    """Returns the findings, and the reasons why some directories could not be verified."""
    findings, unverified, directories = [], [], []
    peers: dict[Node, list[tuple[int, ...]]] = {node: [()] * len(given) for node, given in shared.items()}
    for indices in match_directories(shared):
        path = next(shared[node][index].path for node, index in indices.items())
        if others := [node for node in shared if node not in indices]:
            unverified.append(f"--shared-dir {path} was not given to {name_nodes(others)}")
        writers = {node: index for node, index in indices.items() if shared[node][index].state == "writable"}
        directories.append((path, writers))
        for node, node_ranks in choose_peers(writers).items():
            peers[node][writers[node]] = node_ranks
    requests = {m: FindMarkers(tuple(peers[m.node])) for m in job.members if peers[m.node]}
    replies = {member.node: reply.peers for member, reply in (await job.ask(requests, MarkersFound)).items()}
    for path, writers in directories:
        seen = {node: found for node, index in writers.items() if (found := replies[node][index]) is not None}
        if silent := [node for node in writers if node not in seen]:
            unverified.append(f"--shared-dir {path} did not respond on {name_nodes(silent)}")
        else:
            findings += check_shared(path, seen)
    return findings, unverified


def _combine(results: Sequence[CheckResult]) -> CheckResult:
    """One result from all parts. An error always stands; otherwise, any unchecked part prevents a pass."""
    reasons = [result.note for result in results if result.status == "unchecked"]
    note = next((result.note for result in results if result.note), "")
    combined = CheckResult.of(NAME, (finding for result in results for finding in result.findings), note)
    if reasons and combined.status != "fail":
        return CheckResult(NAME, "unchecked", combined.findings, reasons[0])
    return combined


# The agent's side. Any read may block on a dead mount, so each has a deadline.


async def read_topics(plan: Plan, facts: NodeFacts, redactor: Redactor) -> dict[str, dict[str, str] | str]:
    """For each topic, this node's entries or the reason why they could not be read."""
    script, context = facts.script, facts.context
    libraries = await _read_in_thread(
        lambda: (
            {}
            if context.wants_cpu
            else symmetry.read_libraries(script.packages, context.framework.communication_packages)
        )
    )
    if isinstance(libraries, str):
        return {"settings": libraries}
    compared_elsewhere = {*libraries, *(name.replace("_", "-") for name in script.imports)}
    readers: dict[str, Callable[[], dict[str, str]]] = {
        "files": lambda: symmetry.read_files(redactor.arguments),
        "libraries": lambda: libraries,
        "packages": lambda: symmetry.read_indirect_packages(
            script.packages, compared_elsewhere, COMMUNICATION_PACKAGES
        ),
        "compiler flags": lambda: symmetry.read_compiler_flags(_kept_variables(plan, facts), redactor),
        "variables": lambda: symmetry.read_variables(_kept_variables(plan, facts), redactor),
        "hardware": lambda: _read_hardware(plan, facts),
    }
    reads = [_result_or_reason(_trace_imports(plan, facts)), *map(_read_in_thread, readers.values())]
    return dict(zip(["imports", *readers], await asyncio.gather(*reads), strict=True))


async def _trace_imports(plan: Plan, facts: NodeFacts) -> dict[str, str]:
    command, script = plan.command, facts.script
    if not script.files or not (script.imports or command.kind == "module"):
        return {}
    arguments = (command.kind, command.target or "", script.files[0])
    argv = argv_for(command.python, "rankrun.checks.child_main", "trace-imports", *arguments)
    result = await run_for_json("the import trace", argv, plan.environment, _READ_SECONDS)
    return decode(dict[str, str], result)


def _kept_variables(plan: Plan, facts: NodeFacts) -> dict[str, str]:
    """The ranks' environment variables, without those that the script overwrites when it starts."""
    paths, command = facts.script.files, plan.command
    if command.kind == "program" and facts.script.digest:  # a shell wrapper
        paths = (shutil.which(command.target or "", path=plan.environment.get("PATH")) or "",)
    replaced = symmetry.overwritten(plan.environment, "\n".join(text_of(Path(path)) for path in paths))
    return {name: value for name, value in plan.environment.items() if name not in replaced}


def _read_hardware(plan: Plan, facts: NodeFacts) -> dict[str, str]:
    entries = symmetry.describe_limits(read_limits())
    if not facts.context.wants_cpu:
        entries |= symmetry.read_devices(facts.context.inventory, facts.context.drives_many)
        entries |= symmetry.read_infiniband(plan.environment)
    return entries


async def _read_in_thread(read: Callable[[], _T]) -> _T | str:
    return await _result_or_reason(run_in_thread(read, _READ_SECONDS))


async def _result_or_reason(read: Awaitable[_T]) -> _T | str:
    """The result of a read, or the reason if it breaks or times out."""
    with Guard("the check") as guard:
        try:
            return await read
        except asyncio.TimeoutError:
            return f"timed out after {_READ_SECONDS} s"
    return guard.note


async def _remove_when_cancelled(markers: Markers) -> None:
    """Removes the markers however the job ends, since the event loop cancels every task when it closes."""
    try:
        await asyncio.Event().wait()
    finally:
        with Guard("the removal of the marker files"):
            run_with_deadline(markers.remove, _MARKER_REMOVAL_SECONDS)


def _digest(entries: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()[:16]
