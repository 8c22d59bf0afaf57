"""Inspects the script on one host: whether it exists and compiles, its hash, its imports and its traits.

For a Python script or module, this runs under the ranks' own interpreter.
"""

import codecs
import hashlib
import os
import pkgutil
import re
import shutil
import sys
import traceback
import warnings
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Literal

from rankrun_preflight.findings import Finding, Location
from rankrun_preflight.guard import Guard
from rankrun_preflight.script.sources import Source, find_module, follow_imports, parse
from rankrun_preflight.script.traits import find_certain_traits, find_traits
from rankrun_preflight.spelling import nearest

TargetKind = Literal["script", "module", "program"]

FRAMEWORKS = ("torch", "torch-xla", "jax", "jaxlib")
_MAX_SCRIPT_BYTES = 16 << 20
_COMMANDS = "run check scan memory rehearse runs status explain doctor completion".split()


@dataclass(frozen=True)
class ScriptFacts:
    """What one host found out about the script.

    `digest` is empty if the script cannot be compared, like a pipe or a compiled program. `versions` are
    those of the `FRAMEWORKS`, and `files` are the script and its own modules.
    See traits.py for the `traits`.
    """

    python: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    digest: str = ""
    problem: Finding | None = None
    imports: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    packages: dict[str, str] = field(default_factory=dict)


def inspect_python(kind: TargetKind, target: str | None) -> ScriptFacts:
    if target is None:
        facts = ScriptFacts()
    elif kind == "module":
        facts = _inspect_module(target)
    else:
        facts = _inspect_script(target)
    return replace(facts, python=".".join(map(str, sys.version_info[:3])), versions=_framework_versions())


def inspect_program(name: str, search_path: str | None) -> ScriptFacts:
    """Inspects the command of a --no-python job."""
    path = shutil.which(name, path=search_path)
    if path is None:
        if not os.path.isfile(name):
            return _missing(f"cannot find the program {name}")
        fix = f"write it as ./{name}" if os.access(name, os.X_OK) else f"chmod +x {name}"
        return _missing(
            f"{name} is a file in the working directory, but it cannot be run under that name", fix
        )
    try:
        with open(path, "rb") as file:
            if file.read(2) != b"#!":
                return ScriptFacts()
            text = file.read(_MAX_SCRIPT_BYTES)
    except OSError:
        return ScriptFacts()
    interpreter = os.fsdecode(re.split(rb"[ \t\n]", text.lstrip(b" \t"), maxsplit=1)[0])
    if not os.path.exists(interpreter):
        fix = "save it with Unix line endings." if interpreter.endswith("\r") else ""
        return _missing(f"{name} asks for the interpreter {interpreter!r}, which does not exist", fix)
    return ScriptFacts(digest=text_digest(text))


def _inspect_script(target: str) -> ScriptFacts:
    path = Path(target)
    if target.startswith("-"):  # an option of Python itself, such as `-c`
        return ScriptFacts()
    if not path.exists():
        return _missing(f"cannot find the script {target}", _suggest_script(path))
    if path.is_dir() and not PathFinder.find_spec("__main__", [target]):
        return _missing(f"{target} is a directory without a __main__.py", _suggest_script(path))
    search_path = [str(path.resolve() if path.is_dir() else path.resolve().parent), *sys.path]
    return _inspect_source(str(path / "__main__.py") if path.is_dir() else target, "", search_path)


def _inspect_module(name: str) -> ScriptFacts:
    search_path = [os.getcwd(), *sys.path]
    spec = find_module(name, search_path)
    if spec is not None and spec.submodule_search_locations is not None:
        name += ".__main__"
        spec = find_module(name, search_path)
    package = name.rpartition(".")[0]
    if spec is not None:
        return _inspect_source(spec.origin or "", package, search_path)
    if _may_create_modules(package, search_path):
        return ScriptFacts()
    return _missing(f"cannot find the module {name}", _suggest_module(name, search_path))


def _inspect_source(path: str, package: str, search_path: list[str]) -> ScriptFacts:
    # Reading a pipe would leave nothing for the ranks.
    if not os.path.isfile(path) or os.path.getsize(path) > _MAX_SCRIPT_BYTES:
        return ScriptFacts()
    try:
        text = Path(path).read_bytes()
    except OSError as error:
        return _missing(f"cannot read {path}: {error.strerror}")
    if b"\0" in text:  # bytecode or a zip archive, which Python also runs
        return ScriptFacts(digest=text_digest(text))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(text, path, "exec", dont_inherit=True)  # parsing alone misses a stray `return`
    except SyntaxError as error:
        return ScriptFacts(digest=text_digest(text), problem=_syntax_finding(path, error))
    sources, imports = follow_imports(Source(path, package, text, parse(text, path)), search_path)
    traits = find_traits([source.text for source in sources])
    with Guard("following the script's calls"):
        traits += find_certain_traits(sources)
    files = tuple(source.path for source in sources)
    imports -= sys.stdlib_module_names
    return ScriptFacts(digest=text_digest(text), imports=tuple(sorted(imports)), traits=traits, files=files)


def _may_create_modules(package: str, search_path: list[str]) -> bool:
    """Whether a parent package could create, on import, a module that is not on disk."""
    while package:
        spec = find_module(package, search_path)
        if spec is not None and spec.origin:
            if not spec.origin.endswith(".py") or not os.path.isfile(spec.origin):
                return True
            if re.search(rb"__path__|sys\.modules|meta_path", Path(spec.origin).read_bytes()):
                return True
        package = package.rpartition(".")[0]
    return False


def _syntax_finding(path: str, error: SyntaxError) -> Finding:
    location = Location(path, error.lineno or 1)
    excerpt = "".join(
        line for line in traceback.format_exception_only(error) if not line.startswith("  File")
    )
    message = f"{location} is not valid Python {sys.version_info.major}.{sys.version_info.minor}\n{excerpt}"
    return Finding("syntax-error", "error", message.rstrip(), "correct that line.", locations=(location,))


def _missing(message: str, fix: str = "") -> ScriptFacts:
    return ScriptFacts(
        problem=Finding("script-missing", "error", message, fix or "check the name and the directory.")
    )


def _suggest_script(path: Path) -> str:
    if str(path) in _COMMANDS:
        return f"put {path} first, before the options."
    if match := nearest(path.name, [p.name for p in path.parent.glob("*.py")], cutoff=0.75):
        return f"did you mean {path.with_name(match)}?"
    if path.suffix != ".py" and shutil.which(path.name):
        return f"to run the program {path}, add --no-python."
    if str(path) == "help":
        return "did you mean --help?"
    if not path.suffix and (match := nearest(str(path), _COMMANDS, cutoff=0.75)):
        return f"did you mean rankrun {match}?"
    return f"check the path; the working directory is {os.getcwd()}."


def _suggest_module(name: str, search_path: list[str]) -> str:
    if name.endswith(".py"):
        return "drop -m to run a file, or drop .py to name a module."
    package, dot, last = name.rpartition(".")
    parent = find_module(package, search_path) if package else None
    directories = list(parent.submodule_search_locations or []) if parent else search_path[:1]
    match = nearest(last, [module.name for module in pkgutil.iter_modules(directories)], cutoff=0.75)
    return f"did you mean {package}{dot}{match}?" if match else ""


def text_digest(text: bytes) -> str:
    """A short hash that ignores Windows line endings and a byte-order mark."""
    return hashlib.sha256(text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")).hexdigest()[:12]


def _framework_versions() -> dict[str, str]:
    from importlib import metadata  # slow to import, and only this child needs it

    versions = {}
    for name in FRAMEWORKS:
        try:
            versions[name] = metadata.version(name) or "unknown"
        except metadata.PackageNotFoundError:
            if find_module(name.replace("-", "_"), sys.path):
                versions[name] = "unknown"
    return versions
