"""The facts about a job that a condition in the catalogue can test."""

import ast
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from rankrun_preflight import compiler_flags
from rankrun_preflight.findings import Location
from rankrun_preflight.redaction import Redactor, SettingKind
from rankrun_preflight.script import group_arguments, normalise_name, parse
from rankrun_preflight.userfiles import UnreadableFileError, read_text

DEVICES = ("cpu", "nvidia", "amd", "tpu", "neuron")


@dataclass(frozen=True)
class Job:
    """What is known about a job on one host before it starts.

    `sources` has the path of the script first, and then those of its own modules.
    """

    packages: Mapping[str, str] = field(default_factory=dict)
    python: str = ""
    environ: Mapping[str, str] = field(default_factory=dict)
    explicit_variables: frozenset[str] = frozenset()  # those given with --env
    arguments: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    runtime: str = "none"
    device: str = "cpu"
    family: str = ""
    nnodes: int = 1
    nproc: int = 1
    tp: int = 1
    parses_xla_flags_as_given: bool = False  # XLA reads XLA_FLAGS, and the framework adds no flag to it


# The script's settings by name, from its arguments and the YAML files that they name.

# This matches only plain values at the top level, which is all that MaxText's settings need.
_YAML_SETTING = re.compile(r"""^([A-Za-z_][\w.-]*):[^\S\n]+(?:"(.*?)"|'(.*?)'|([^\s#]+))""", re.MULTILINE)
_MAX_BASE_CONFIGS = 8


def setting_name(written: str) -> str:
    return written.lstrip("-+").replace("-", "_")


def named_arguments(words: Sequence[str]) -> list[tuple[str, str]]:
    """The script's arguments as names and values. A switch is "true", and a positional has an empty name."""
    return [(name, " ".join(values) if values else "true") for name, values in group_arguments(words)]


def settings(words: Sequence[str]) -> dict[str, str]:
    """The script's settings. As in MaxText, arguments override files, and the last one given wins."""
    pairs = named_arguments(words)
    found: dict[str, str] = {}
    for _, value in pairs:
        if value.lower().endswith((".yml", ".yaml")):
            found |= _read_config(value, _MAX_BASE_CONFIGS)
    return found | {setting_name(name): value for name, value in pairs if name}


def _read_config(path: str, depth: int) -> dict[str, str]:
    # Reading a pipe would take its content from the script.
    if not depth or not os.path.isfile(path):
        return {}
    try:
        text = read_text(path)
    except UnreadableFileError:
        return {}
    own = {setting_name(name): "".join(value) for name, *value in _YAML_SETTING.findall(text)}
    if base := own.get("base_config"):
        return _read_config(os.path.join(os.path.dirname(path), base), depth - 1) | own
    return own


class Sources:
    """Searches the job's own code, which is read only when a condition asks for it."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths

    def find(self, wanted: str) -> Location | None:
        """The first line that holds `wanted` before any comment."""
        for path, text in self.texts.items():
            if wanted in text:
                for number, line in enumerate(text.split("\n"), 1):
                    if wanted in line.partition("#")[0]:
                        return Location(path, number)
        return None

    def opening_import(self, module: str) -> Location | None:
        """Where the script imports the installed `module` before it runs any statement of another kind."""
        own_copy = (f"{os.sep}{module}.py", f"{os.sep}{module}{os.sep}__init__.py")
        if not self._paths or any((os.sep + path).endswith(own_copy) for path in self._paths):
            return None
        script = self._paths[0]
        try:
            statements = parse(self.texts.get(script, ""), script).body
        except (SyntaxError, ValueError, RecursionError):
            return None
        for statement in statements:
            if isinstance(statement, ast.Import):
                names = [alias.name for alias in statement.names]
            elif isinstance(statement, ast.ImportFrom):
                names = [] if statement.level else [statement.module or ""]
            elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
                continue
            else:
                break
            if any(name.partition(".")[0] == module for name in names):
                return Location(script, statement.lineno)
        return None

    @cached_property
    def texts(self) -> dict[str, str]:
        texts = {}
        for path in filter(os.path.isfile, self._paths):
            try:
                texts[path] = read_text(path)
            except UnreadableFileError:
                continue  # no condition can then find anything in it
        return texts


# Each kind of subject, with the words that follow it.
KINDS = {
    **dict.fromkeys(("runtime", "device", "family", "python", "nnodes", "nproc", "tp"), ()),
    **dict.fromkeys(("package", "release", "variable", "argument", "import", "opening-import"), ("NAME",)),
    "flag": ("VARIABLE", "NAME"),
    "source": ("TEXT",),
}
VERSIONED = ("python", "package", "release")
VALUELESS = ("import", "opening-import", "source")


class Subject(NamedTuple):
    """What a clause is about, such as `package torch`."""

    kind: str
    words: tuple[str, ...] = ()


class Fact(NamedTuple):
    """A subject's value. `shown` is how a finding names it, and is empty if it is not worth showing."""

    value: str
    shown: str = ""
    location: Location | None = None


class Facts:
    """Looks up the subjects of conditions for one job."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.redactor = Redactor(job.environ, job.arguments)
        self.sources = Sources(job.sources)
        self.flags = {name: compiler_flags.read_flags(name, job.environ) for name in compiler_flags.VARIABLES}

    def about(self, subject: Subject) -> list[Fact]:
        """The subject's facts: none if it is absent, and possibly several if its name has a wildcard."""
        job, kind = self._job, subject.kind
        name = subject.words[-1] if subject.words else ""
        if kind in ("package", "release"):
            return [
                Fact(_release(version) if kind == "release" else version, f"{package} {version}")
                for package, version in _matching(job.packages, normalise_name(name))
            ]
        if kind == "variable":
            return [
                self._fact("variable", key, value) for key, value in _matching(job.environ, name) if value
            ]
        if kind == "argument":
            given = _matching(self._settings, setting_name(name))
            return [self._fact("argument", key, value) for key, value in given]
        if kind == "flag":
            variable = subject.words[0]
            given = _matching(self.flags[variable].final(), compiler_flags.flag_name(variable, name))
            return [self._fact("compiler flag", key, value, "--") for key, value in given]
        if kind == "import":
            return [Fact(name)] if name in job.imports else []
        if kind in ("source", "opening-import"):
            where = self.sources.find(name) if kind == "source" else self.sources.opening_import(name)
            return [Fact(name, f"{name} at {where}", where)] if where else []
        value = str(getattr(job, kind))
        return [Fact(value, "" if kind in ("runtime", "device") else f"{kind} {value}")] if value else []

    def _fact(self, kind: SettingKind, name: str, value: str, dashes: str = "") -> Fact:
        return Fact(value, f"{dashes}{name}={self.redactor.shown(kind, name, value)}")

    @cached_property
    def _settings(self) -> dict[str, str]:
        return settings(self._job.arguments)


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _matching(values: Mapping[str, str], pattern: str) -> list[tuple[str, str]]:
    if "*" not in pattern:
        return [(pattern, values[pattern])] if pattern in values else []
    return [(name, value) for name, value in values.items() if fnmatchcase(name, pattern)]
