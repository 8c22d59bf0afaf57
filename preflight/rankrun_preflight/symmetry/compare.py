"""Compares how the nodes were launched: their scripts, arguments, framework versions and node ranks."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from rankrun_preflight.findings import CheckResult, Finding, Severity, errors_first
from rankrun_preflight.ranksets import (
    RANK_NAME_PREFIXES,
    RANK_NAME_SUFFIXES,
    Node,
    finding_on,
    host_names,
    name_hosts,
    name_nodes,
    name_ranks,
)
from rankrun_preflight.redaction import MASK, MASK_PREFIX, Redactor
from rankrun_preflight.script import FRAMEWORKS, ScriptFacts, group_arguments
from rankrun_preflight.symmetry.grouping import (
    Entries,
    advice,
    differences,
    disagreement,
    follows_the_node,
    group_nodes,
)


@dataclass(frozen=True)
class HostFacts:
    """What one node runs. If its script could not be inspected, `script` is the reason for that."""

    node: Node
    role: str
    target: str
    arguments: tuple[str, ...]
    script: ScriptFacts | str


def check_symmetry(hosts: Sequence[HostFacts], frameworks_used: Collection[str]) -> CheckResult:
    """Checks that each node can run its script, and that all run the same one on the same framework."""
    scripts = {host.node: host.script for host in hosts if isinstance(host.script, ScriptFacts)}
    findings = _script_problems(scripts, name_the_nodes=len(hosts) > 1)
    # Nodes with different roles, such as a trainer and an evaluator, run different programs.
    for role in dict.fromkeys(host.role for host in hosts):
        peers = [host for host in hosts if host.role == role]
        if not any(script.problem for script in scripts.values()):
            findings += _compare_scripts(peers)
        findings += compare_arguments({host.node: host.arguments for host in peers})
    findings += _compare_versions({n: s for n, s in scripts.items() if s.python}, frameworks_used)

    result = CheckResult.of("symmetry", findings)
    reasons = [host.script for host in hosts if isinstance(host.script, str)]
    if reasons and result.status != "fail":
        return CheckResult("symmetry", "unchecked", result.findings, reasons[0])
    return result


def _script_problems(scripts: dict[Node, ScriptFacts], name_the_nodes: bool) -> list[Finding]:
    findings = []
    for problem, nodes in group_nodes({node: s.problem for node, s in scripts.items() if s.problem})[:3]:
        message = f"on {name_nodes(nodes)}: {problem.message}" if name_the_nodes else problem.message
        findings.append(finding_on(nodes, problem.code, "error", message, problem.fix, problem.locations))
    return findings


def _compare_scripts(hosts: Sequence[HostFacts]) -> list[Finding]:
    digests = {host.node: host.script.digest for host in hosts if isinstance(host.script, ScriptFacts)}
    if len(digests) < len(hosts):
        return []
    fix = (
        "put the same code on every host. If the difference is intended, use --role or --skip script-differs."
    )
    if not all(digests.values()):
        names = {host.node: host.target.rpartition("/")[2] for host in hosts}
        return disagreement(names, "the command", "script-differs", "warning", fix)
    # The same content under another path is the same script.
    targets = {digests[host.node]: host.target for host in reversed(hosts)}
    contents = {node: f"{targets[digest]} (SHA-256 {digest})" for node, digest in digests.items()}
    # A shell wrapper often holds the settings that rightly differ by host, so it only gets a warning.
    is_python = any(isinstance(host.script, ScriptFacts) and host.script.python for host in hosts)
    return disagreement(contents, "the script", "script-differs", "error" if is_python else "warning", fix)


def _compare_versions(scripts: dict[Node, ScriptFacts], used: Collection[str]) -> list[Finding]:
    fix = advice("use the same environment on every host", "version-differs")
    findings = []
    # When the framework is unknown, any of them may be the one.
    for name in used or FRAMEWORKS:
        versions = {node: script.versions.get(name, "not installed") for node, script in scripts.items()}
        releases = {version.partition("+")[0] for version in versions.values()} - {"unknown"}
        severity: Severity = "error" if used and len(releases) > 1 else "warning"
        findings += disagreement(versions, f"the version of {name}", "version-differs", severity, fix)
    pythons = {node: script.python.rpartition(".")[0] for node, script in scripts.items()}
    return findings + disagreement(pythons, "the version of Python", "version-differs", "warning", fix)


# The script's arguments, some of which rightly differ by host.

_ABSENT, _SWITCH = "not given", "given"
_MAX_ARGUMENT_FINDINGS = 4
_SAME_ARGUMENTS = advice("start every node with the same arguments", "arguments-differ")
# Options with these names often differ by host on purpose.
_PER_HOST_NAME = re.compile(
    rf"(^|[-_.])(({RANK_NAME_PREFIXES}|group|global)[-_]?({RANK_NAME_SUFFIXES}|idx|name)?|rank"
    r"|addr|address|ip|url|port|gpus?|gpu[-_]ids|devices?|workers|nproc"
    r"|(run|job|exp|experiment)[-_]?(name|id)|dir|folder|logdir|log[-_]?(file|level)|verbose|quiet|progress|pid|save[-_]\w+"
    r"|seed|offset|shard([-_]?(id|index))?|master|main|chief|leader|report[-_]to|wandb|tensorboard"
    r"|role|part|(job|task|node|worker)[-_]?type|task[-_]?(id|index)|server|client|learner|actor)$",
    re.IGNORECASE,
)
_INTERFACE_NAME = re.compile(r"(^|[-_.])(ifname|iface|interface)$", re.IGNORECASE)
# Ranks that disagree on these read different weights or settings, wherever the files are.
_MUST_MATCH_NAME = re.compile(r"^(?!-*save).*(model|config|lora|checkpoint|resume)", re.IGNORECASE)
# Paths and timestamps often differ by host.
_LOCAL_VALUE = re.compile(r"/|([0-9]{2}[-_:T ]?){5}")
_TEMPORARY = re.compile(r"(^|/)tmp[\w.-]{4}")


def compare_arguments(arguments: Mapping[Node, Sequence[str]]) -> list[Finding]:
    named = {node: _by_name(words) for node, words in arguments.items()}
    findings = []
    for name in dict.fromkeys(name for of_node in named.values() for name in of_node):
        values = {node: of_node.get(name, _ABSENT) for node, of_node in named.items()}
        if severity := _severity(name, values):
            forms = {value: _shown(name, value) for value in set(values.values())}
            shown = {node: forms[value] for node, value in values.items()}
            findings += disagreement(
                shown, f"the script's {name}", "arguments-differ", severity, _SAME_ARGUMENTS
            )
    return list(errors_first(findings)[:_MAX_ARGUMENT_FINDINGS])


def _by_name(words: Sequence[str]) -> dict[str, str]:
    """The values by option, so that the order of options and the use of "=" make no difference."""
    values: dict[str, list[str]] = {}
    positions = itertools.count(1)
    for name, given in group_arguments(words):
        values.setdefault(name or f"argument {next(positions)}", []).extend(given)
    return {
        name: " ".join(value.rstrip("/") or value for value in of_name) if of_name else _SWITCH
        for name, of_name in values.items()
    }


def _shown(name: str, value: str) -> str:
    """The value as a finding may show it. Each host has already masked the secrets that it knows of."""
    is_final = value in (_ABSENT, _SWITCH) or re.fullmatch(MASK, value)
    return value if is_final else Redactor({}).shown("argument", name, value)


def _severity(name: str, values: Mapping[Node, str]) -> Severity | None:
    """How serious the differences in this option are, or None if there are none or they are expected."""
    if len(set(values.values())) == 1 or _INTERFACE_NAME.search(name):
        return None
    per_host_name = bool(_PER_HOST_NAME.search(name))
    if follows_the_node(values):
        return None if per_host_name and "rank" in name.lower() and "lora" not in name.lower() else "warning"
    # A secret may rightly differ by host, and a value that is masked on one host only may be the same.
    if any(MASK_PREFIX in value for value in values.values()):
        return "warning"
    files = {value.rpartition("/")[2] for value in values.values() if not _TEMPORARY.search(value)}
    if _MUST_MATCH_NAME.search(name) and len(files) > 1:
        return "error"
    if per_host_name or all(_LOCAL_VALUE.search(value) for value in values.values()):
        return "warning"
    return "error"


# Whether the launchers at the rendezvous make up one job. These findings cannot be skipped.

# A launcher's host and the --node-rank it gave, which is None where the rendezvous assigns it.
Claim = tuple[str, int | None]


def duplicate_node_ranks(claims: Sequence[Claim]) -> list[Finding]:
    hosts_by_rank: dict[int, list[str]] = {}
    for host, node_rank in claims:
        if node_rank is not None:
            hosts_by_rank.setdefault(node_rank, []).append(host)
    shared = {rank: hosts for rank, hosts in sorted(hosts_by_rank.items()) if len(hosts) > 1}
    if not shared:
        return []
    lines = [f"more than one launcher claims {name_ranks(shared, 'node rank')}"]
    for rank, hosts in list(shared.items())[:6]:
        lines.append(f"node rank {rank}   {len(hosts)} launchers, on {name_hosts(hosts)}")
    fix = (
        "give each launcher its own --node-rank; it is 0 when left out. In a batch script, "
        "expand the node's ID inside srun, not before it."
    )
    at_fault = host_names(host for hosts in shared.values() for host in hosts)
    return [Finding("duplicate-node-rank", "error", "\n".join(lines), fix, hosts=at_fault)]


def describe_absent(claims: Sequence[Claim], expected: int, names: Sequence[str] = ()) -> str:
    """Names the nodes that have not joined. `names` are the hosts by node rank, if those are known."""
    claimed = {node_rank for _, node_rank in claims}
    if None in claimed:
        return f"{expected - len(claims)} of {expected} nodes"
    nodes = name_ranks(set(range(expected)) - claimed, "node")
    hosts = _absent_hosts(claims, names)
    return f"{nodes} ({name_hosts(hosts)})" if hosts else nodes


def _absent_hosts(claims: Sequence[Claim], names: Sequence[str]) -> tuple[str, ...]:
    claimed = {node_rank for _, node_rank in claims}
    return host_names(name for node, name in enumerate(names) if node not in claimed and None not in claimed)


def missing_hosts(
    claims: Sequence[Claim],
    expected: int,
    endpoint: str,
    waited: float,
    names: Sequence[str] = (),
    advice: str = "",
) -> Finding:
    present = name_hosts(host for host, _ in claims)
    message = (
        f"{describe_absent(claims, expected, names)} did not join within {waited:.0f} s\n"
        f"{len(claims)} of {expected} reached the rendezvous at {endpoint}, from {present}."
    )
    fix = "start rankrun on every node with the same address, port and --rdzv-id, or raise --join-timeout."
    return Finding("host-missing", "error", message, advice or fix, hosts=_absent_hosts(claims, names))


def surplus_host(host: str, expected: int) -> Finding:
    message = f"the job already has its {expected} nodes"
    return Finding("host-extra", "error", message, "raise --nnodes on every node.", hosts=(host,))


def differing_settings(settings: Entries, code: str, fix: str) -> list[Finding]:
    """One error for each named setting that is not the same on all nodes."""
    findings = []
    for name, values in differences(settings, "not set"):
        findings += disagreement(values, name, code, "error", fix)
    return findings
