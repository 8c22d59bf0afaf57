"""A project's Python files, and which of them an import means."""

import ast
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankrun_preflight.script.sources import parse
from rankrun_preflight.userfiles import UnreadableFileError, read_text

MAX_BYTES = 4 << 20
_NAMESPACE_DEPTH, _MAX_PROBED = 2, 32
_TOP_SIGNS = (".git", "pyproject.toml", "setup.py", "setup.cfg")
_NOT_SOURCE = ("__pycache__", "site-packages", "node_modules")
# The table speaks for these, even where a project holds a copy.
_LIBRARIES = ("torch", "jax", "torch_xla", "numpy", "rankrun", *sys.stdlib_module_names)


@dataclass(frozen=True)
class Unreadable:
    line: int
    reason: str


def python_files(path: str) -> Iterator[str]:
    """A file itself, or those in a folder, without hidden folders and virtual environments."""
    if not os.path.isdir(path):
        yield path
    for folder, folders, files in os.walk(path):
        folders[:] = sorted(name for name in folders if _may_hold_source(os.path.join(folder, name)))
        yield from (os.path.join(folder, name) for name in sorted(files) if name.endswith(".py"))


def read(path: str) -> tuple[str, ast.Module] | Unreadable:
    try:
        if not os.path.isfile(path):
            return Unreadable(1, "it is not a regular file")
        if os.path.getsize(path) > MAX_BYTES:
            return Unreadable(1, f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        with open(path, "rb") as file:
            data = file.read()
        tree = parse(data, path)
        return importlib.util.decode_source(data), tree
    except OSError as error:
        return Unreadable(1, str(error.strerror))
    except SyntaxError as error:
        version = "{}.{}".format(*sys.version_info)
        return Unreadable(error.lineno or 1, f"it is not valid Python {version}: {error.msg}")
    except ValueError as error:
        return Unreadable(1, f"it is not Python source: {error}")
    except (RecursionError, MemoryError):
        return Unreadable(1, "it is nested too deeply")


class Project:
    """`more_roots` are searched too, as `PYTHONPATH` is."""

    def __init__(self, more_roots: Sequence[str] = ()) -> None:
        self._more_roots = tuple(more_roots)
        self.find = functools.cache(self._find)
        self.roots = functools.cache(self._roots)
        self._text = functools.lru_cache(maxsize=2 * _MAX_PROBED)(_text_of)
        self._listing = functools.cache(self._list)

    def top_package(self, name: str, importer: str) -> str | None:
        """The file, or else the folder, that `import name` means in the file `importer`."""
        if name in _LIBRARIES:
            return None
        found = (path for root in self.roots(os.path.dirname(importer)) if (path := self.find(root, name)))
        # A folder with no __init__.py comes last, as it does for Python.
        return min(found, key=lambda path: not path.endswith(".py"), default=None)

    def qualified(self, path: str) -> str:
        """A module's dotted name, by the packages around it."""
        folder, name = os.path.split(path.removesuffix(".py").removesuffix("/__init__"))
        while "__init__.py" in self._listing(folder) and folder != os.path.dirname(folder):
            folder, name = os.path.dirname(folder), f"{os.path.basename(folder)}.{name}"
        return name

    def siblings_with(self, path: str, pattern: re.Pattern[str]) -> Iterator[str]:
        folder = os.path.dirname(path)
        for name in sorted(name for name in self._listing(folder) if name.endswith(".py"))[:_MAX_PROBED]:
            if pattern.search(self._text(sibling := os.path.join(folder, name))):
                yield sibling

    def _find(self, folder: str, name: str) -> str | None:
        names, inner = self._listing(folder), os.path.join(folder, name)
        if name in names and "__init__.py" in self._listing(inner):
            return os.path.join(inner, "__init__.py")
        if f"{name}.py" in names:
            return f"{inner}.py"
        # A folder of data or logs often has a library's name, as `wandb` and `datasets` do.
        return inner if name in names and self._holds_code(inner, _NAMESPACE_DEPTH) else None

    def _holds_code(self, folder: str, depth: int) -> bool:
        names = self._listing(folder)
        inner = (os.path.join(folder, name) for name in sorted(names)[:_MAX_PROBED] if name.isidentifier())
        return any(name.endswith(".py") for name in names) or (
            depth > 0 and any(self._holds_code(each, depth - 1) for each in inner)
        )

    def _roots(self, folder: str) -> tuple[str, ...]:
        """From a file's folder up to the project's top. With no sign of one, only out of its packages."""
        chain = [folder]
        while not set(_TOP_SIGNS) & self._listing(chain[-1]) and chain[-1] != os.path.dirname(chain[-1]):
            chain.append(os.path.dirname(chain[-1]))
        if chain[-1] == os.path.dirname(chain[-1]):
            inside = [n for n, each in enumerate(chain) if "__init__.py" in self._listing(each)]
            chain = chain[: max(inside, default=0) + 2]
        outside = [each for each in chain if "__init__.py" not in self._listing(each)]
        sources = [os.path.join(each, "src") for each in outside if "src" in self._listing(each)]
        return tuple(dict.fromkeys([*outside, *sources, *self._more_roots, folder]))

    def _list(self, folder: str) -> frozenset[str]:
        try:
            return frozenset(os.listdir(folder))
        except OSError:
            return frozenset()


def _text_of(path: str) -> str:
    try:
        return read_text(path, MAX_BYTES) if os.path.isfile(path) else ""
    except UnreadableFileError:
        return ""


def _may_hold_source(folder: str) -> bool:
    name = os.path.basename(folder)
    is_environment = any(os.path.exists(os.path.join(folder, sign)) for sign in ("pyvenv.cfg", "conda-meta"))
    return not (name.startswith(".") or name in _NOT_SOURCE or is_environment)
