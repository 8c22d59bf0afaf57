"""The symmetry check: each host can run the script, and all run the same one on the same framework."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rankrun_preflight.findings import CheckResult, Finding, Severity
from rankrun_preflight.hosts import Node, finding_on, name_nodes
from rankrun_preflight.symmetry.arguments import compare_arguments
from rankrun_preflight.symmetry.grouping import advice, disagreement, group_nodes
from rankrun_preflight.symmetry.script import FRAMEWORKS, ScriptFacts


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
