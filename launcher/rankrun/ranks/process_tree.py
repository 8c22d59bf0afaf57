"""A set of processes that cannot outlive the launcher, held by a keeper (see keeper.py)."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from rankrun.ranks.forkserver import Forkserver, Stdio

_MARK = "RANKRUN_SCOPE"
# Started by a name without "rankrun" in it, so that it can clean up after `pkill -9 -f rankrun`.
# As a module it runs from cached bytecode: compiling would leave it a sixth larger.
_REAPER = (sys.executable, "-ESs" + "B" * sys.dont_write_bytecode, "-m", "reaper")
_REAPER_FOLDER = os.path.dirname(__file__)


@dataclass(frozen=True)
class Child:
    """The scope takes over the descriptors in `stdio`; None inherits the launcher's.

    It also `inherits` these of the launcher's descriptors, under their own numbers, if it starts cold.
    """

    argv: Sequence[str]
    env: Mapping[str, str]
    stdio: Stdio
    cpus: frozenset[int] = frozenset()
    inherits: tuple[int, ...] = ()


@dataclass(frozen=True)
class Event:
    event: Literal[
        "started", "unstartable", "exited", "suspended", "resumed", "unheard", "swept", "unkillable"
    ]
    index: int = 0
    indexes: list[int] = field(default_factory=list)
    pid: int = 0
    returncode: int = 0
    by_us: bool = False
    signum: int = 0
    text: str = ""


class ProcessTree:
    """`litter` names temporary folders, to be removed if the launcher does not live to do it.

    With a `template` the children are forks of it, if it can make them.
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
        self._mark = os.urandom(8).hex()
        self._unreported = set(range(len(children)))
        folder = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        handed_over = [folder, *{d for child in children for d in child.stdio if d is not None}]
        marked = [(child.argv, {**child.env, _MARK: self._mark}, child.stdio) for child in children]
        try:
            there = (forkserver and self._fork_reaper(forkserver, folder, marked)) or self._start_reaper(
                [*handed_over, *(number for child in children for number in child.inherits)]
            )
        finally:
            for descriptor in handed_over:
                os.close(descriptor)
        specs = [
            {
                "argv": argv,
                "env": env,
                "stdio": [d and there[d] for d in stdio],
                "cpus": sorted(child.cpus),
                "inherits": child.inherits,
            }
            for child, (argv, env, stdio) in zip(children, marked, strict=True)
        ]
        self._ask("start", children=specs, grace=grace, folder=there[folder], temp_dirs=temp_dirs)
        self._following = asyncio.create_task(self._follow())

    def stop(self, signum: int) -> None:
        """Signals each child's process group, and kills what remains after the grace period."""
        self._ask("stop", signum=signum)

    def cut_short(self, indexes: Sequence[int]) -> None:
        """Ends the grace period of some children."""
        self._ask("cut_short", indexes=indexes)

    def forward(self, signum: int) -> None:
        """Passes a signal to those that handle it."""
        self._ask("forward", signum=signum)

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    async def emptied(self) -> None:
        """Returns when the children and all their descendants are gone."""
        await asyncio.shield(self._following)

    def _fork_reaper(
        self,
        forkserver: Forkserver,
        folder: int,
        children: Sequence[tuple[Sequence[str], Mapping[str, str], Stdio]],
    ) -> Mapping[int, int] | None:
        """Returns the keeper's own number for each descriptor."""
        self._channel, theirs = socket.socketpair()
        with theirs:
            forked = forkserver.fork(_REAPER, _REAPER_FOLDER, (theirs.fileno(), folder), children)
        if forked is None:
            self._channel.close()  # a keeper that came too late then ends, with its children
            return None
        self._wait_for_reaper: Callable[[], int] = partial(_exit_status, forked.pid)
        return forked.descriptors

    def _start_reaper(self, descriptors: Sequence[int]) -> Mapping[int, int]:
        self._channel, theirs = socket.socketpair()
        with theirs:
            argv, given = [*_REAPER, str(theirs.fileno())], [theirs.fileno(), *descriptors]
            reaper = subprocess.Popen(argv, cwd=_REAPER_FOLDER, pass_fds=given, start_new_session=True)
        self._wait_for_reaper = reaper.wait
        return {number: number for number in descriptors}

    def _ask(self, request: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):  # the keeper has finished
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
        if await asyncio.to_thread(self._wait_for_reaper) != 0 or sys.platform != "linux":
            await asyncio.to_thread(_kill_marked, self._mark)
        for index in sorted(self._unreported):
            self._deliver(Event("exited", index, returncode=-9))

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
    """The fallback without a keeper: our processes are those that inherited this scope's variable."""
    import psutil

    for _ in range(10):  # they may fork while we look
        marked = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(_MARK) == mark]
        if not marked:
            return
        for process in marked:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(marked, timeout=0.2)
