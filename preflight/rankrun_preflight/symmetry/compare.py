"""The symmetry check: each host can run the script, and all run the same one on the same framework."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rankrun_preflight.findings import CheckResult, Finding, Severity
from rankrun_preflight.ranksets import Node, finding_on, host_names, name_hosts, name_nodes, name_ranks
from rankrun_preflight.script.facts import FRAMEWORKS, ScriptFacts
from rankrun_preflight.symmetry.arguments import compare_arguments
from rankrun_preflight.symmetry.grouping import Entries, advice, differences, disagreement, group_nodes


@dataclass(frozen=True)
class HostFacts:
    """`script` is the reason instead, where the host could not be inspected."""

    node: Node
    role: str
    target: str
    arguments: tuple[str, ...]
    script: ScriptFacts | str


def check_symmetry(hosts: Sequence[HostFacts], frameworks_used: Collection[str]) -> CheckResult:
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
    fix = "put the same code on every host. If this is meant, use --role or --skip script-differs."
    if not all(digests.values()):
        names = {host.node: host.target.rpartition("/")[2] for host in hosts}
        return disagreement(names, "the command", "script-differs", "warning", fix)
    # The same content under another path is the same script.
    targets = {digests[host.node]: host.target for host in reversed(hosts)}
    contents = {node: f"{targets[digest]} (SHA-256 {digest})" for node, digest in digests.items()}
    # A shell wrapper is where settings that rightly differ by host are kept.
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


# Do the launchers that answered make up one job? These faults cannot be skipped.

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
        "expand the node's id inside srun, not before it."
    )
    at_fault = host_names(host for hosts in shared.values() for host in hosts)
    return [Finding("duplicate-node-rank", "error", "\n".join(lines), fix, hosts=at_fault)]


def describe_absent(claims: Sequence[Claim], expected: int, names: Sequence[str] = ()) -> str:
    claimed = {node_rank for _, node_rank in claims}
    if None in claimed:
        return f"{expected - len(claims)} of {expected} nodes"
    hosts = _absent_hosts(claims, names)
    return name_ranks(set(range(expected)) - claimed, "node") + f" ({name_hosts(hosts)})" * bool(hosts)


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
    message = (
        f"{describe_absent(claims, expected, names)} did not join within {waited:.0f} s\n"
        f"{len(claims)} of {expected} came to {endpoint}, from {name_hosts(host for host, _ in claims)}."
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
