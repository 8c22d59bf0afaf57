"""Groups nodes by a value, and writes the findings that name the outliers."""

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from rankrun_preflight.findings import Finding, Severity
from rankrun_preflight.ranksets import Node, finding_on, host_names, name_nodes

Value = TypeVar("Value", bound=Hashable)
# Each node's values, by name.
Entries = Mapping[Node, Mapping[str, str]]

_MAX_GROUPS_SHOWN = 6
_MAX_VALUE_WIDTH = 160
_MAX_LINES = 12


def group_nodes(values: Mapping[Node, Value]) -> list[tuple[Value, list[Node]]]:
    """Groups the nodes by value, the largest group first. In a tie, the lowest node rank comes first."""
    groups: dict[Value, list[Node]] = {}
    for node in sorted(values, key=lambda node: node.node_rank):
        groups.setdefault(values[node], []).append(node)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def disagreement(
    values: Mapping[Node, str], subject: str, code: str, severity: Severity, fix: str
) -> list[Finding]:
    """One finding against all nodes outside the largest group, or none if all agree."""
    outliers = [node for _, nodes in group_nodes(values)[1:] for node in nodes]
    return finding_against(values, outliers, f"{subject} differs", code, severity, fix)


def finding_against(
    values: Mapping[Node, str],
    outliers: Sequence[Node],
    headline: str,
    code: str,
    severity: Severity,
    fix: str,
) -> list[Finding]:
    """One finding against the `outliers`, with a table of all values. They may be the majority."""
    if not 0 < len(outliers) < len(values):
        return []
    groups = group_nodes(values)
    rows = [(name_nodes(nodes), _clip(value)) for value, nodes in groups[:_MAX_GROUPS_SHOWN]]
    width = max(len(who) for who, _ in rows)
    lines = [f"{headline} on {name_nodes(outliers)}", *(f"{who:{width}}   {value}" for who, value in rows)]
    if len(groups) > len(rows):
        lines.append(f"and {len(groups) - len(rows)} more values")
    return [finding_on(outliers, code, severity, "\n".join(lines), fix)]


def differences(entries: Entries, absent: str | None = None) -> Iterator[tuple[str, dict[Node, str]]]:
    """Yields each name on which the nodes differ, with their values.

    A node that lacks the name has the value `absent`, or is left out if that is None.
    """
    distinct = distinct_entries(entries)
    for name in sorted({name for of_node in distinct for name in of_node}):
        if len({of_node.get(name, absent) for of_node in distinct} - {None}) > 1:
            values = {node: of_node.get(name, absent) for node, of_node in entries.items()}
            yield name, {node: value for node, value in values.items() if value is not None}


def distinct_entries(entries: Entries) -> Collection[Mapping[str, str]]:
    """The distinct mappings. Nodes with equal values share one object, which keeps a large job cheap."""
    return {id(of_node): of_node for of_node in entries.values()}.values()


def follows_the_node(values: Mapping[Node, str]) -> bool:
    """Whether the values are one pattern, filled in with each node's own rank or host name."""
    first_node, first_value = next(iter(values.items()))
    for identity in (lambda node: str(node.node_rank), lambda node: node.host):
        own = re.escape(identity(first_node))
        for match in re.finditer(rf"(?<![0-9.]){own}(?![0-9]|\.[0-9])", first_value):
            before, after = first_value[: match.start()], first_value[match.end() :]
            if all(value == before + identity(node) + after for node, value in values.items()):
                return True
    return False


def condense(findings: Iterable[Finding]) -> list[Finding]:
    """Merges the findings of each code and severity into one that fits a screen and names all their nodes."""
    alike: dict[tuple[str, Severity], list[Finding]] = {}
    for finding in dict.fromkeys(findings):
        alike.setdefault((finding.code, finding.severity), []).append(finding)
    return [_joined(parts) for parts in alike.values()]


def advice(remedy: str, code: str) -> str:
    return f"{remedy}. If this is intended, add --skip {code}."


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
