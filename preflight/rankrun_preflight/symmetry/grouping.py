"""Groups nodes by a value, and shows the odd ones."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from rankrun_preflight.findings import Finding, Severity
from rankrun_preflight.ranksets import Node, finding_on, host_names, name_nodes

Value = TypeVar("Value", bound=Hashable)
Entries = Mapping[Node, Mapping[str, str]]

_MAX_GROUPS_SHOWN = 6
_MAX_VALUE_WIDTH = 160
_MAX_LINES = 12


def group_nodes(values: Mapping[Node, Value]) -> list[tuple[Value, list[Node]]]:
    """The largest group first; between equals, the one with the lowest node rank."""
    groups: dict[Value, list[Node]] = {}
    for node in sorted(values, key=lambda node: node.node_rank):
        groups.setdefault(values[node], []).append(node)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def disagreement(
    values: Mapping[Node, str], subject: str, code: str, severity: Severity, fix: str
) -> list[Finding]:
    """One finding against all nodes outside the largest group, or none if all agree."""
    odd = [node for _, nodes in group_nodes(values)[1:] for node in nodes]
    return shortfall(values, odd, f"{subject} differs", code, severity, fix)


def shortfall(
    values: Mapping[Node, str], odd: Sequence[Node], headline: str, code: str, severity: Severity, fix: str
) -> list[Finding]:
    """One finding against the nodes that lack what others have, even where they are the majority."""
    if not 0 < len(odd) < len(values):
        return []
    groups = group_nodes(values)
    rows = [(name_nodes(nodes), _clip(value)) for value, nodes in groups[:_MAX_GROUPS_SHOWN]]
    width = max(len(who) for who, _ in rows)
    lines = [f"{headline} on {name_nodes(odd)}", *(f"{who:{width}}   {value}" for who, value in rows)]
    if len(groups) > len(rows):
        lines.append(f"and {len(groups) - len(rows)} more values")
    return [finding_on(odd, code, severity, "\n".join(lines), fix)]


def differences(entries: Entries, absent: str | None = None) -> Iterator[tuple[str, dict[Node, str]]]:
    """Each name on which nodes differ, with their values. Without `absent`, one that lacks it has no say."""
    distinct = distinct_entries(entries)
    for name in sorted({name for of_node in distinct for name in of_node}):
        if len({of_node.get(name, absent) for of_node in distinct} - {None}) > 1:
            values = {node: of_node.get(name, absent) for node, of_node in entries.items()}
            yield name, {node: value for node, value in values.items() if value is not None}


def distinct_entries(entries: Entries) -> Collection[Mapping[str, str]]:
    """The nodes of a group share one mapping, so a large job costs little more than a small one."""
    return {id(of_node): of_node for of_node in entries.values()}.values()


def condense(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each code and severity, which fits a screen and blames all whom its parts blamed."""
    alike: dict[tuple[str, Severity], list[Finding]] = {}
    for finding in dict.fromkeys(findings):
        alike.setdefault((finding.code, finding.severity), []).append(finding)
    return [_joined(parts) for parts in alike.values()]


def advice(remedy: str, code: str) -> str:
    return f"{remedy}. If this is meant, add --skip {code}."


def _joined(parts: Sequence[Finding]) -> Finding:
    message = parts[0].message
    for shown, part in enumerate(parts[1:], 1):
        if message.count("\n") + part.message.count("\n") + 3 > _MAX_LINES:
            message += f"\n\nand {len(parts) - shown} more like these"
            break
        message += f"\n\n{part.message}"
    ranks = tuple(sorted({rank for part in parts for rank in part.ranks}))
    hosts = host_names(host for part in parts for host in part.hosts)
    return replace(parts[0], message=message, ranks=ranks, hosts=hosts)


def _clip(value: str) -> str:
    return value if len(value) <= _MAX_VALUE_WIDTH else f"{value[:_MAX_VALUE_WIDTH]}..."
