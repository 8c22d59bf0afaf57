"""The files of a run folder, and how each is read."""

import json
import os
import re
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from rankrun.core.codec import decode
from rankrun.core.files import state_folder
from rankrun.core.report import SCHEMA
from rankrun_preflight.findings import Finding
from rankrun_preflight.userfiles import UnreadableFileError, read_text

FORMAT = 1
CARD = "run.json"
REPORT = "report.json"
STATUS_VIEW = "scene.json"
REQUEST = "request"
RUN_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{6}")
LAUNCHER = re.compile(r"launcher-[0-9a-f]{8}\.json")
OWN_FILE = re.compile(
    rf"({CARD}|{REPORT}|{STATUS_VIEW}|{REQUEST}|{LAUNCHER.pattern})(\.[0-9a-f]{{16}}\.part)?"
)
MAX_BYTES = 64 << 20

_T = TypeVar("_T")


class RunError(Exception):
    """An unknown run, or a file that cannot be read. The message names it."""


class NewerFormatError(RunError):
    pass


@dataclass(frozen=True)
class RunInfo:
    """What was started, in which working `folder`, and when. The times are Unix times."""

    id: str
    command: str
    folder: str
    started: float
    ended: float | None


@dataclass(frozen=True)
class Job:
    id: str
    world_size: int
    hosts: str
    restarts: int = 0


@dataclass(frozen=True)
class Verdict:
    """The part of a report that is shown. Later releases may have more outcomes, so any is taken."""

    outcome: str
    exit_code: int | None
    findings: tuple[Finding, ...]
    checks: dict[str, str] = field(default_factory=dict)
    check_notes: dict[str, str] = field(default_factory=dict)
    run: Job | None = None


def runs_folder(environ: Mapping[str, str]) -> str:
    return os.path.abspath(os.path.join(state_folder(environ), "runs"))


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


def read_card(folder: str) -> RunInfo:
    path = os.path.join(folder, CARD)
    document = read_json(path)
    _check_version(path, document, "format", FORMAT)
    return rebuild(RunInfo, document, path)


def read_report(path: str) -> tuple[dict[str, Any], Verdict]:
    document = read_json(path)
    _check_version(path, document, "schema", SCHEMA)
    return document, rebuild(Verdict, document, path)


def read_json(path: str) -> dict[str, Any]:
    if os.path.exists(path) and not os.path.isfile(path):  # opening a pipe would wait for ever
        raise RunError(f"{path} is not a file")
    try:
        document = json.loads(read_text(path, MAX_BYTES))
    except UnreadableFileError as error:
        raise RunError(str(error)) from error
    except (ValueError, RecursionError) as error:
        raise RunError(f"{path} is damaged: {error}") from error
    if not isinstance(document, dict):
        raise RunError(f"{path} is damaged: it holds no JSON object")
    return document


def rebuild(kind: type[_T], document: dict[str, Any], path: str) -> _T:
    try:
        return decode(kind, document)
    except ValueError as error:
        raise RunError(f"{path} is damaged: a key is missing or has the wrong type") from error


def _check_version(path: str, document: dict[str, Any], key: str, known: int) -> None:
    version = document.get(key)
    if isinstance(version, int) and version > known:
        raise NewerFormatError(f"{path} has {key} {version}, and this rankrun reads {known}; upgrade rankrun")
    if version != known:
        raise RunError(f'{path} is damaged: it lacks "{key}": {known}')


# Whether a run's launchers still live, seen from their own host or from another.


# Well above the second between signs of life: NFS caches file times for up to a minute.
RECENT_SECONDS = 90

# Of a "silent" run it is known only that it has given no recent sign of life.
Life = Literal["live", "silent", "dead"]


@dataclass(frozen=True)
class Launcher:
    """`pid` means something only within `pid_space`. `birth` tells it from a later process with that pid."""

    host: str
    pid: int
    pid_space: str
    birth: str

    @classmethod
    def this(cls) -> "Launcher":
        return cls(socket.gethostname(), os.getpid(), _pid_space(), _birth(os.getpid()))


def life_of(folder: str) -> tuple[Life, float]:
    """Also the time of the last sign of life, or 0."""
    lives, last_sign = set(), 0.0
    for name in filter(LAUNCHER.fullmatch, os.listdir(folder)):
        path = os.path.join(folder, name)
        try:
            sign = os.path.getmtime(path)
        except FileNotFoundError:  # it has just ended
            continue
        lives.add(_life(path, sign))
        last_sign = max(last_sign, sign)
    return "live" if "live" in lives else "silent" if "silent" in lives else "dead", last_sign


def _life(path: str, sign: float) -> Life:
    try:
        launcher = rebuild(Launcher, read_json(path), path)
    except RunError:
        launcher = None
    if launcher and launcher.birth and launcher.pid_space and launcher.pid_space == _pid_space():
        return "live" if _birth(launcher.pid) == launcher.birth else "dead"
    return "live" if time.time() - sign < RECENT_SECONDS else "silent"


def _pid_space() -> str:
    """A host's name does not do: containers share it, and each has its own pids."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def _birth(pid: int) -> str:
    """In ticks since boot, as psutil's start time moves when the clock is set. Empty once it has exited."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return "" if fields[0] in (b"Z", b"X") else fields[19].decode()
    except (OSError, IndexError):
        return ""
