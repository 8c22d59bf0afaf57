"""Whether a run's launchers still live, seen from their own host or from another."""

import os
import socket
import time
from dataclasses import dataclass
from typing import Literal

from rankrun.runs.layout import LAUNCHER, RunError, read_json, rebuild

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
