"""Finds and reads a job's Python sources without importing any of them."""

import ast
import importlib.machinery
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
# Following imports only informs guesses, so it stops before it can delay a launch.
_FOLLOWED_BYTES = 1 << 20


@dataclass(frozen=True)
class Source:
    path: str
    package: str
    text: bytes
    tree: ast.Module


def find_module(name: str, search_path: list[str]) -> importlib.machinery.ModuleSpec | None:
    """Like `importlib.util.find_spec`, which would import the parent packages."""
    top, *rest = name.split(".")
    spec = importlib.machinery.PathFinder.find_spec(top, search_path) or _ask_other_finders(top)
    for part in rest:
        if spec is None or spec.submodule_search_locations is None:
            return None
        spec = importlib.machinery.PathFinder.find_spec(part, _folders(spec))
    return spec


def parse(text: bytes, filename: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text, filename)


def follow_imports(entry: Source, search_path: list[str]) -> tuple[list[Source], set[str]]:
    """The entry with the job's own modules, nearest first, and every top-level name that they import."""
    own_package = entry.package.partition(".")[0]
    sources, queue = [entry], deque([entry])
    seen: set[str] = set()
    budget = _FOLLOWED_BYTES
    while queue:
        for name in _imported_names(queue.popleft()):
            if name in seen:
                continue
            seen.add(name)
            top = name.partition(".")[0]
            if budget <= 0 or top in sys.stdlib_module_names or top.startswith("rankrun"):
                continue
            if source := _read_own_module(name, search_path, installed_too=top == own_package):
                budget -= len(source.text)
                sources.append(source)
                queue.append(source)
    return sources, {name.partition(".")[0] for name in seen}


def names_in(statement: ast.Import | ast.ImportFrom, package: str) -> Iterator[str]:
    """All that may be a module, parents first: `from a import b` gives "a" and "a.b"."""
    if isinstance(statement, ast.Import):
        names = [alias.name for alias in statement.names]
    else:
        module = imported_base(statement, package)
        names = [f"{module}.{alias.name}" for alias in statement.names] if module else []
    for name in names:
        yield from with_parents(name)


def imported_base(statement: ast.ImportFrom, package: str) -> str:
    """The full name of the module that it imports from."""
    parent = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
    return ".".join(filter(None, (parent, statement.module)))


def with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _ask_other_finders(name: str) -> importlib.machinery.ModuleSpec | None:
    """Built-in modules and editable installs."""
    for finder in sys.meta_path:
        if finder is not importlib.machinery.PathFinder and (spec := finder.find_spec(name, None)):
            return spec
    return None


def _folders(package: importlib.machinery.ModuleSpec) -> list[str]:
    locations = package.submodule_search_locations or []
    # A namespace package's path would recompute itself from `sys.path`.
    return list(getattr(locations, "_path", locations))


def _imported_names(source: Source) -> Iterator[str]:
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from names_in(node, source.package)


def _read_own_module(name: str, search_path: list[str], installed_too: bool) -> Source | None:
    spec = find_module(name, search_path)
    if spec is None or not spec.origin or not spec.origin.endswith(".py"):
        return None
    path = Path(spec.origin)
    if not installed_too and PACKAGE_FOLDERS & set(path.parts):
        return None
    try:
        text = path.read_bytes()
        tree = parse(text, spec.origin)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None  # the import may never run
    return Source(spec.origin, name if path.name == "__init__.py" else name.rpartition(".")[0], text, tree)
