"""Finds and reads a job's Python sources without importing any of them."""

import ast
import importlib.machinery
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PACKAGE_DIRECTORIES = {"site-packages", "dist-packages"}
# Imports are followed only this far, so that a large project does not delay the launch.
_FOLLOWED_BYTES = 1 << 20


@dataclass(frozen=True)
class Source:
    """A parsed file. `package` is the one that its relative imports start from."""

    path: str
    package: str
    text: bytes
    tree: ast.Module


def is_installed(path: Path) -> bool:
    """Whether the file belongs to an installed package, and so is not the user's own."""
    return not PACKAGE_DIRECTORIES.isdisjoint(path.parts)


def is_stdlib_or_rankrun(top_level_name: str) -> bool:
    return top_level_name in sys.stdlib_module_names or top_level_name.startswith("rankrun")


def find_module(name: str, search_path: list[str]) -> importlib.machinery.ModuleSpec | None:
    """Finds a module like `importlib.util.find_spec`, but without importing its parent packages."""
    top, *rest = name.split(".")
    spec = importlib.machinery.PathFinder.find_spec(top, search_path) or _ask_other_finders(top)
    for part in rest:
        if spec is None or spec.submodule_search_locations is None:
            return None
        spec = importlib.machinery.PathFinder.find_spec(part, _directories(spec))
    return spec


def parse(text: str | bytes, filename: str) -> ast.Module:
    """Parses source without printing warnings about it, such as those for invalid escapes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text, filename)


def follow_imports(entry: Source, search_path: list[str]) -> tuple[list[Source], set[str]]:
    """The entry and the job's own modules, nearest first, and all top-level names that they import."""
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
            if budget <= 0 or is_stdlib_or_rankrun(top):
                continue
            if source := _read_own_module(name, search_path, installed_too=top == own_package):
                budget -= len(source.text)
                sources.append(source)
                queue.append(source)
    return sources, {name.partition(".")[0] for name in seen}


def names_in(statement: ast.Import | ast.ImportFrom, package: str) -> Iterator[str]:
    """The names that may be modules, parents first: `from a import b` gives "a" and "a.b"."""
    if isinstance(statement, ast.Import):
        names = [alias.name for alias in statement.names]
    else:
        module = imported_base(statement, package)
        names = [f"{module}.{alias.name}" for alias in statement.names] if module else []
    for name in names:
        yield from with_parents(name)


def imported_base(statement: ast.ImportFrom, package: str) -> str:
    """The absolute name of the module that the statement imports from."""
    parent = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
    return ".".join(filter(None, (parent, statement.module)))


def with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _ask_other_finders(name: str) -> importlib.machinery.ModuleSpec | None:
    """Finds built-in modules and editable installs."""
    for finder in sys.meta_path:
        if finder is not importlib.machinery.PathFinder and (spec := finder.find_spec(name, None)):
            return spec
    return None


def _directories(package: importlib.machinery.ModuleSpec) -> list[str]:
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
    if not installed_too and is_installed(path):
        return None
    try:
        text = path.read_bytes()
        tree = parse(text, spec.origin)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None  # the import may never run
    return Source(spec.origin, name if path.name == "__init__.py" else name.rpartition(".")[0], text, tree)
