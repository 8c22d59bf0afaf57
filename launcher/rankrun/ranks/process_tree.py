"""A tree of processes that cannot outlive the launcher, because a reaper is their parent (see reaper.py)."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from rankrun.ranks.forkserver import Forkserver, Stdio

_MARK_VARIABLE = "RANKRUN_SCOPE"
# The reaper's command line does not contain "rankrun", so that it can clean up after `pkill -9 -f rankrun`.
# It runs as a module to use cached bytecode: compiling it would leave its memory a sixth larger.
_REAPER = (sys.executable, "-ESsB" if sys.dont_write_bytecode else "-ESs", "-m", "reaper")
_REAPER_DIRECTORY = os.path.dirname(__file__)


@dataclass(frozen=True)
class Child:
    """A process to start. The tree takes ownership of the descriptors in `stdio`; None inherits the
    launcher's.

    If it starts cold, it also `inherits` these descriptors of the launcher, under the same numbers.
    """

    argv: Sequence[str]
    env: Mapping[str, str]
    stdio: Stdio
    cpus: frozenset[int] = frozenset()
    inherits: tuple[int, ...] = ()


@dataclass(frozen=True)
class Event:
    """A report from the reaper. `index` is the child's position in the list that the tree was given."""

    event: Literal[
        "started",
        "unstartable",
        "exited",
        "suspended",
        "resumed",
        "not_forwarded",
        "killed_leftovers",
        "unkillable",
    ]
    index: int = 0
    indexes: list[int] = field(default_factory=list)
    pid: int = 0
    returncode: int = 0
    by_us: bool = False
    signum: int = 0
    text: str = ""


class ProcessTree:
    """Starts the children under a reaper, as forks of the `forkserver` if one is given and can fork.

    The reaper removes `temp_dirs` if the launcher dies before it can do so.
    """

    def __init__(
        self,
        children: Sequence[Child],
        grace: float,
        on_event: Callable[[Event], None] = lambda _: None,
        temp_dirs: Sequence[str] = (),
        forkserver: Forkserver | None = None,
    ) -> None:
        self._on_event = on_event
        self._is_stopping = self._is_released = False
        self._mark = os.urandom(8).hex()
        self._unreported = set(range(len(children)))
        directory = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        handed_over = [directory, *{d for child in children for d in child.stdio if d is not None}]
        marked = [(child.argv, {**child.env, _MARK_VARIABLE: self._mark}, child.stdio) for child in children]
        try:
            in_reaper = self._fork_reaper(forkserver, directory, marked) if forkserver else None
            if not in_reaper:
                inherited = [number for child in children for number in child.inherits]
                in_reaper = self._start_reaper([*handed_over, *inherited])
        finally:
            for descriptor in handed_over:
                os.close(descriptor)
        specs = [
            {
                "argv": argv,
                "env": env,
                "stdio": [d and in_reaper[d] for d in stdio],
                "cpus": sorted(child.cpus),
                "inherits": child.inherits,
            }
            for child, (argv, env, stdio) in zip(children, marked, strict=True)
        ]
        self._ask("start", children=specs, grace=grace, directory=in_reaper[directory], temp_dirs=temp_dirs)
        self._following = asyncio.create_task(self._follow())

    def stop(self, signum: int, extra_grace: float = 0.0) -> None:
        """Signals each child's process group, and kills what remains after the grace period."""
        self._is_stopping = True
        self._ask("stop", signum=signum, extra_grace=extra_grace)

    def kill_now(self, indexes: Sequence[int]) -> None:
        """Kills some children without waiting for the rest of the grace period."""
        self._ask("kill_now", indexes=indexes)

    def forward(self, signum: int) -> None:
        """Sends a signal to the children that have a handler for it."""
        self._ask("forward", signum=signum)

    def kill(self) -> None:
        """Kills everything, by closing our side of the reaper's channel."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def release(self) -> dict[int, str]:
        """Lets the processes live on that the children have left behind, and returns their names by pid."""
        import psutil

        if self._channel.fileno() < 0:  # the reaper has exited, and its pid may be another's
            return {}
        names = {}
        for process in psutil.Process(self._reaper_pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                names[process.pid] = process.name()
        if names:
            self._is_released = True
            os.kill(self._reaper_pid, signal.SIGKILL)  # however else it ends, it takes them along
        return names

    async def wait_until_empty(self) -> None:
        """Returns when the children and all their descendants are gone, or have been released."""
        await asyncio.shield(self._following)

    def _fork_reaper(
        self,
        forkserver: Forkserver,
        directory: int,
        children: Sequence[tuple[Sequence[str], Mapping[str, str], Stdio]],
    ) -> Mapping[int, int] | None:
        """Returns the reaper's own number for each descriptor, or None if the forkserver cannot fork."""
        self._channel, theirs = socket.socketpair()
        with theirs:
            forked = forkserver.fork(_REAPER, _REAPER_DIRECTORY, (theirs.fileno(), directory), children)
        if forked is None:
            self._channel.close()  # a reaper that was forked too late then exits, with its children
            return None
        self._wait_for_reaper: Callable[[], int] = partial(_exit_status, forked.pid)
        self._reaper_pid = forked.pid
        return forked.descriptors

    def _start_reaper(self, descriptors: Sequence[int]) -> Mapping[int, int]:
        self._channel, theirs = socket.socketpair()
        with theirs:
            argv, given = [*_REAPER, str(theirs.fileno())], [theirs.fileno(), *descriptors]
            reaper = subprocess.Popen(argv, cwd=_REAPER_DIRECTORY, pass_fds=given, start_new_session=True)
        self._wait_for_reaper, self._reaper_pid = reaper.wait, reaper.pid
        return {number: number for number in descriptors}

    def _ask(self, request: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):  # the reaper has exited
            self._channel.sendall(json.dumps({"do": request, **fields}).encode() + b"\n")

    async def _follow(self) -> None:
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(self._channel, readable.set)
        unread = b""
        try:
            while await readable.wait():
                readable.clear()
                try:
                    data = self._channel.recv(1 << 16, socket.MSG_DONTWAIT)
                except BlockingIOError:
                    continue
                except ConnectionError:
                    break
                if not data:
                    break
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    self._deliver(Event(**json.loads(line)))
        finally:
            loop.remove_reader(self._channel)
            self._channel.close()
        has_crashed = await asyncio.to_thread(self._wait_for_reaper) != 0
        if (has_crashed or sys.platform != "linux") and not self._is_released:
            await asyncio.to_thread(_kill_marked, self._mark)
        for index in sorted(self._unreported):
            self._deliver(Event("exited", index, returncode=-9, by_us=self._is_stopping and not has_crashed))

    def _deliver(self, event: Event) -> None:
        if event.event in ("exited", "unstartable"):
            self._unreported.discard(event.index)
        self._on_event(event)


def _exit_status(pid: int) -> int:
    try:
        return os.waitpid(pid, 0)[1]
    except ChildProcessError:  # SIGCHLD is ignored
        return 1


def _kill_marked(mark: str) -> None:
    """Kills every process that inherited this tree's mark, for when the reaper could not."""
    import psutil

    for _ in range(10):  # they may fork while we look
        marked = [
            p
            for p in psutil.process_iter(["environ"])
            if (p.info["environ"] or {}).get(_MARK_VARIABLE) == mark
        ]
        if not marked:
            return
        for process in marked:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(marked, timeout=0.2)
