"""One Python process of a rank, as its agent follows it."""

import asyncio
import contextlib
import ctypes
import json
import os
import platform
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rankrun.inrank.hook import POSE, STACK_SIGNAL, WAITS
from rankrun.watch.reader import CallReader

if TYPE_CHECKING:  # slow to import, and a healthy job seldom needs it
    import psutil


# Gets the stack of a process whose GIL is held, from the `faulthandler` that its hook registered.
#
# The signal goes to the hook's own thread. No thread of the script sees it, so no call is interrupted.

_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_WRITING_SECONDS = 0.05


class Dump:
    """Raises OSError if the process's file for stacks cannot be opened."""

    def __init__(self, pid: int, thread: int, main_thread: int, descriptor: int) -> None:
        self._pid, self._thread, self._main_thread = pid, thread, main_thread
        self._path = f"/proc/{pid}/fd/{descriptor}"
        self._file = open(self._path, "rb", buffering=0)  # noqa: SIM115

    async def take(self) -> list[list[Any]]:
        """The main thread's frames, innermost first, or none."""
        try:
            if not (self._is_safe() and platform.machine() in _TGKILL):
                return []
            self._file.seek(0, os.SEEK_END)
            ctypes.CDLL(None).syscall(_TGKILL[platform.machine()], self._pid, self._thread, STACK_SIGNAL)
            await asyncio.sleep(_WRITING_SECONDS)
            threads = self._file.read().decode(errors="replace").split("\n\n")
        except (OSError, ValueError):
            return []
        main = next((text for text in threads if f"0x{self._main_thread:016x}" in text), "")
        return [[file, int(line), function] for file, line, function in _FRAME.findall(main)]

    def close(self) -> None:
        self._file.close()

    def _is_safe(self) -> bool:
        """The script may have closed the file, or reset the signal, which would then kill it."""
        with open(f"/proc/{self._pid}/status") as status:
            caught = next(int(line.split()[1], 16) for line in status if line.startswith("SigCgt:"))
        is_same_file = os.path.samestat(os.stat(self._path), os.fstat(self._file.fileno()))
        return is_same_file and bool(caught >> (STACK_SIGNAL - 1) & 1)


# Python hands the GIL on every 5 ms, so a process that is quiet for this long is in native code.
_SILENT_SECONDS = 1.0
_RETAKE_SECONDS = 5.0
# Some waits are seen only while all threads sleep, and a heartbeat or a busy host hides one for a moment.
_REMEMBERED_SECONDS = 10.0


class WatchedProcess:
    """`pose` is its latest answer (see inside/evidence/pose.py), and empty while one is overdue."""

    def __init__(self, local_rank: int, pid: int, make_book: Callable[[int], CallReader]) -> None:
        self.local_rank, self.pid = local_rank, pid
        self.book: CallReader | None = None
        self.pose: dict[str, Any] = {}
        self.stack: list[list[Any]] = []
        self.ended = False
        self.answered = asyncio.Event()
        self._make_book = make_book
        self._writer: asyncio.StreamWriter | None = None
        self._dump: Dump | None = None
        self._asked_at: float | None = None
        self._dumped_at = -_RETAKE_SECONDS
        self._held_since: dict[tuple[int, ...], float] = {}
        self._remembered_until: dict[tuple[int, ...], float] = {}

    @property
    def is_silent(self) -> bool:
        return self._asked_at is not None and time.monotonic() - self._asked_at > _SILENT_SECONDS

    @property
    def is_deaf(self) -> bool:
        """It lives on without its hook's thread."""
        return self._writer is None and not self.ended

    def connected(self, writer: asyncio.StreamWriter, thread: int, main_thread: int, stacks: int) -> None:
        self._writer = writer
        if thread and stacks >= 0:
            with contextlib.suppress(OSError):
                self._dump = Dump(self.pid, thread, main_thread, stacks)

    def open_ledger(self, descriptor: int) -> None:
        self.book = self._make_book(os.open(f"/proc/{self.pid}/fd/{descriptor}", os.O_RDONLY))

    async def listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while line := await reader.readline():
                self._take(json.loads(line))
        finally:
            self._writer, self._asked_at, self.pose = None, None, {}
            self.answered.set()
            if self._dump:
                self._dump.close()
                self._dump = None

    def ask(self, close: bool) -> bool:
        """Returns whether an answer is worth waiting for."""
        if self._writer is None or (self.book.exiting if self.book else not close):
            return False
        if self._asked_at is not None:
            self.pose = {}
            return False
        self._asked_at = time.monotonic()
        self.answered.clear()
        self._writer.write(POSE if close else WAITS)
        return True

    async def take_stack_by_force(self) -> None:
        if self._dump and time.monotonic() - self._dumped_at > _RETAKE_SECONDS:
            self._dumped_at = time.monotonic()
            self.stack = await self._dump.take() or self.stack

    def since(self, wait: dict[str, Any]) -> float:
        return self._held_since.get(_step(wait), time.monotonic())

    def end(self) -> None:
        self.ended, self.pose = True, {}
        if self.book:
            self.book.close()

    def _take(self, pose: dict[str, Any]) -> None:
        self._asked_at, self.pose, self._dumped_at = None, pose, -_RETAKE_SECONDS
        self.stack = pose.get("stack", self.stack)
        self._time_the_waits(pose.get("waits", ()))
        self.answered.set()

    def _time_the_waits(self, waits: Sequence[dict[str, Any]]) -> None:
        now = time.monotonic()
        until = {step: end for step, end in self._remembered_until.items() if end > now}
        until |= {_step(w): now + _REMEMBERED_SECONDS * w["known"] for w in waits}
        self._remembered_until = until
        self._held_since = {step: self._held_since.get(step, now) for step in until}


def _step(wait: dict[str, Any]) -> tuple[int, ...]:
    """A device that works through its queue is a new wait at each call."""
    return wait["group"], wait["first"], wait["last"], wait.get("progress", 0)


# Looks for a rank's processes that the watch cannot see into. Any of them might yet join a world.

# As psutil names them.
STOPPED, TRACED, DEAD, ZOMBIE = "stopped", "tracing-stop", "dead", "zombie"
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "time", "timeout", "xargs", "uv")
_BYSTANDERS = ("tee", "cat", "ts", "grep", "sed", "awk")
_PYTHON_HELPERS = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")


def ranks_with_strangers(tops: Mapping[int, int], known: Collection[int]) -> set[int]:
    """`tops` is the process id of each living rank."""
    import psutil

    found, reaper, attributed = set(), None, set()
    for rank, pid in tops.items():
        try:
            top = psutil.Process(pid)
            reaper, family = top.parent(), [top, *top.children(recursive=True)]
        except psutil.Error:
            found.add(rank)
            continue
        attributed |= {process.pid for process in family}
        if any(_is_stranger(process) for process in family if process.pid not in known):
            found.add(rank)
    with contextlib.suppress(psutil.Error):  # the keeper has adopted the orphans, which may be any rank's
        orphans = (p for p in (reaper.children(recursive=True) if reaper else ()) if p.pid not in attributed)
        if any(_is_stranger(orphan) for orphan in orphans if orphan.pid not in known):
            return set(tops)
    return found


def state_of(pid: int) -> str:
    import psutil

    try:
        return str(psutil.Process(pid).status())
    except psutil.Error:
        return DEAD


def _is_stranger(process: "psutil.Process") -> bool:
    import psutil

    try:
        name = process.name()
        only_waits = name in _SHELLS and bool(process.children())
        is_helper = name in _BYSTANDERS or any(
            part in " ".join(process.cmdline()) for part in _PYTHON_HELPERS
        )
        return not (only_waits or is_helper or process.status() == ZOMBIE)
    except psutil.Error:
        return True
