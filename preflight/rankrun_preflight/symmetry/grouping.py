"""Groups nodes by a value, and shows the odd ones."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

from rankrun_preflight.findings import Finding, Severity
from rankrun_preflight.hosts import Node, finding_on, name_nodes

Value = TypeVar("Value", bound=Hashable)

_MAX_GROUPS_SHOWN = 6
_MAX_VALUE_WIDTH = 160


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
    groups = group_nodes(values)
    if len(groups) < 2:
        return []
    odd = [node for _, nodes in groups[1:] for node in nodes]
    rows = [(name_nodes(nodes), _clip(value)) for value, nodes in groups[:_MAX_GROUPS_SHOWN]]
    width = max(len(who) for who, _ in rows)
    lines = [f"{subject} differs on {name_nodes(odd)}", *(f"{who:{width}}   {value}" for who, value in rows)]
    if len(groups) > len(rows):
        lines.append(f"and {len(groups) - len(rows)} more values")
    return [finding_on(odd, code, severity, "\n".join(lines), fix)]


def _clip(value: str) -> str:
    return value if len(value) <= _MAX_VALUE_WIDTH else f"{value[:_MAX_VALUE_WIDTH]}..."
