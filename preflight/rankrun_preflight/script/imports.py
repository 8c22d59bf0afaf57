"""What each import of a job leads to on this host. This runs under the ranks' own interpreter."""

import ast
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from rankrun_preflight.script.facts import Kind, text_digest
from rankrun_preflight.script.packages import installed_packages, normalise
from rankrun_preflight.script.sources import PACKAGE_FOLDERS, find_module, names_in, parse, with_parents

OWN = "SHA-256 "
# By how sure it is that the import runs.
_ON_A_CONDITION, _IN_A_FUNCTION, _ALWAYS = range(3)
MISSING = ("missing (imported on a condition)", "missing (imported in a function)", "missing")
# Past this, modules are still compared, but what they import is not.
_PARSED_BYTES = 2 << 20
_EDITS_PATH = (
    rb"(sys\.(meta_)?path|__path__)(\.(insert|append|extend)|(\[.*\])? *\+?=[^=])"
    rb"|addsitedir|sys\.modules\[.*\] *=[^=]"
)


def trace_imports(kind: Kind, target: str, entry: str) -> dict[str, str]:
    """By module name: the digest of the job's own, "NAME VERSION" of a package, or one of `MISSING`."""
    is_module = kind == "module"
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(entry))
    tracer = _Tracer([folder, *sys.path], target.partition(".")[0] if is_module else "")
    package = ""
    if is_module:
        package = target if Path(entry).name == "__main__.py" else target.rpartition(".")[0]
    return tracer.trace(Path(entry).read_bytes(), package)


class _Tracer:
    def __init__(self, search_path: list[str], own_package: str) -> None:
        self._search_path, self._own_package = search_path, own_package
        self._packages = installed_packages()
        self._found: dict[str, str] = {}
        self._missing: set[str] = set()
        self._own_folders: set[str] = set()
        self._imports: dict[str, list[tuple[str, int]]] = {}
        self._budget = _PARSED_BYTES
        self._edits_path = False

    def trace(self, entry: bytes, package: str) -> dict[str, str]:
        queue = deque((name, _ALWAYS) for name in with_parents(package) if name)
        queue += self._imports_of(entry, package)
        sureness: dict[str, int] = {}
        while queue:
            name, sure = queue.popleft()
            if name not in sureness:
                self._resolve(name)
            if sure > sureness.get(name, -1):
                sureness[name] = sure
                queue += ((inner, min(sure, level)) for inner, level in self._imports.get(name, ()))
        # A job that edits its path may find what we cannot.
        most = _ON_A_CONDITION if self._edits_path else _ALWAYS
        return self._found | {name: MISSING[min(most, sureness[name])] for name in self._missing}

    def _resolve(self, name: str) -> None:
        top, parent = name.partition(".")[0], name.rpartition(".")[0]
        if top in sys.stdlib_module_names or top.startswith("rankrun") or name.endswith("*"):
            return
        if parent and parent not in self._own_folders:
            return
        if (spec := find_module(name, self._search_path)) is None:
            self._missing.add(name)
            return
        if not spec.origin:  # a namespace, such as `google` or a folder without __init__.py
            self._own_folders.add(name)
            self._found[name] = ""
            return
        path = Path(spec.origin)
        is_package = spec.submodule_search_locations is not None
        home = path.parents[name.count(".") + is_package] if path.is_absolute() else path
        # An installed package may lie anywhere, as after `pip install --target`.
        owner = _owner(home, path) if top != self._own_package else ""
        if owner or (top != self._own_package and PACKAGE_FOLDERS & set(path.parts)):
            owner = owner or normalise(top)
            self._found[name] = f"{owner} {version}" if (version := self._packages.get(owner)) else ""
        elif path.suffix == ".py" and path.is_file():
            with suppress(OSError):
                text = path.read_bytes()
                self._found[name] = OWN + text_digest(text)
                self._imports[name] = self._imports_of(text, name if is_package else parent)
                if is_package:
                    self._own_folders.add(name)

    def _imports_of(self, text: bytes, package: str) -> list[tuple[str, int]]:
        self._edits_path |= bool(re.search(_EDITS_PATH, text))
        if self._budget <= 0:
            return []
        self._budget -= len(text) - text.count(b"\r\n")
        try:
            return list(_walk(parse(text, "<job>"), package, _ALWAYS))
        except (SyntaxError, ValueError, RecursionError):
            return []


def _walk(parent: ast.AST, package: str, sure: int) -> Iterator[tuple[str, int]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((name, sure) for name in names_in(node, package))
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) or _is_main_block(node):
            yield from _walk(node, package, min(sure, _IN_A_FUNCTION))
        elif not isinstance(node, ast.expr):
            yield from _walk(node, package, _ON_A_CONDITION)


def _is_main_block(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _owner(home: Path, file: Path) -> str:
    """The distribution in `home` that installed `file`."""
    relative = file.relative_to(home).as_posix()
    top, records = re.split(r"[/.]", relative)[0], _records(home)
    # Most are named after their module, which saves reading the lists of all the others.
    likely = [name for name in records if normalise(top) in name]
    for names in (likely, records):
        # OpenCV's builds overwrite each other's files, and nothing tells which came last.
        if owners := [name for name in names if f"\n{relative}," in _text(records[name] / "RECORD")]:
            return "|".join(owners)
    # Conda and Debian often leave the list of files out.
    for name, folder in records.items():
        claims = name == normalise(top) or top in _text(folder / "top_level.txt").split()
        if claims and not _text(folder / "RECORD").strip():
            return name
    return ""


@cache
def _records(home: Path) -> dict[str, Path]:
    # Anywhere else an egg-info folder belongs to a checkout, whose version says nothing of its content.
    folders = [*home.glob("*.dist-info"), *(home.glob("*.egg-info") if home.name in PACKAGE_FOLDERS else ())]
    return {normalise(folder.stem.partition("-")[0]): folder for folder in sorted(folders)}


@cache
def _text(record: Path) -> str:
    try:
        return "\n" + record.read_text(errors="replace")
    except OSError:
        return ""
