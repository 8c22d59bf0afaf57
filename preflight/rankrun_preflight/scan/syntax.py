"""Small questions about syntax trees."""

import ast
from collections.abc import Iterator, Sequence


def last_name(node: ast.AST) -> str:
    """`c` of `a.b.c` and of `a.b.c(...)`."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def place_of(node: ast.AST) -> str:
    """The key among a frame's variables: `x` or `self.x`. Empty for anything else."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return ""


def assigned_in(block: Sequence[ast.AST]) -> Iterator[str]:
    pending = list(block)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.For):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from filter(None, map(place_of, getattr(target, "elts", [target])))
        if hasattr(node, "body") or isinstance(node, ast.Match):
            for name in ("body", "orelse", "handlers", "finalbody", "cases"):
                pending += getattr(node, name, ())
