"""The launcher's handle on its template (see inside/warm/template.py)."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rankrun.core.child_output import ErrorPipe
from rankrun.core.interpreter import argv_for
from rankrun.core.plan import Plan
from rankrun.core.report import new_hash_seed
from rankrun.inrank.forkserver import LONGEST_MESSAGE
from rankrun.ranks import forkserver_eligibility
from rankrun.ranks.forkserver_eligibility import LeadingImports, leading_imports
from rankrun.runtimes.environment import path_with_hook, script_folder
from rankrun_preflight.guard import debug, sparing_the_job
from rankrun_preflight.hardware.limits import raise_soft_limits

# Tells a rank how it was started: "warm", or "cold: " and the reason.
START = "RANKRUN_START"
# A first import from a network file system can take minutes.
_IMPORT_SECONDS = 300
_FORK_SECONDS = 5
_EXIT_SECONDS = 1
_PR_SET_CHILD_SUBREAPER = 36

Stdio = tuple[int | None, int | None, int | None]


@dataclass(frozen=True)
class Forked:
    """A keeper, which is the launcher's child, and its own number for each descriptor that it was given."""

    pid: int
    descriptors: Mapping[int, int]


class Forkserver:
    """`doubt` is why nothing can be forked. Whatever goes wrong here, the job starts cold instead.

    The only node of a job starts its template at once, and the job must then take its `hash_seed`.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._imports = LeadingImports()
        self.doubt = self._fault = ""
        self._environment: dict[str, str] = {}
        self.hash_seed: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._started = asyncio.Event()
        self._loading: asyncio.Task[None] | None = None
        self._seen: dict[str, list[str]] = {}
        self._has_printed = False
        with self._guard():
            self.doubt = forkserver_eligibility.about_the_plan(plan)
            if not self.doubt:
                self._imports = leading_imports(plan.command, script_folder(plan))
                self.doubt = "" if self._imports.statements else "the script does not begin with torch or JAX"
        if self.doubt:
            self._started.set()
        elif plan.rendezvous.nnodes == 1:
            self.start(new_hash_seed())

    def start(self, hash_seed: int | None) -> None:
        """A fork keeps the template's hash seed, so it cannot start before the job has one."""
        chosen = self._plan.environment.get("PYTHONHASHSEED")
        if self.doubt or (self._process and (chosen or hash_seed == self.hash_seed)):
            return
        self._end()
        plan, self.hash_seed = self._plan, hash_seed
        with self._guard():
            environment = {**plan.environment, "PYTHONPATH": path_with_hook(plan)}
            self._environment = forkserver_eligibility.settled_at_import(environment)
            if hash_seed is not None and not chosen:
                self._environment["PYTHONHASHSEED"] = str(hash_seed)
            self._process = self._spawn()
        self._started.set()

    async def started(self) -> None:
        await self._started.wait()

    async def ready(self) -> None:
        """Returns when it can fork, or is in doubt."""
        await self.started()
        while not (self.doubt or self._seen):
            self._loading = self._loading or asyncio.create_task(self._load())
            await asyncio.wait([self._loading])

    def doubt_about(self, environments: Sequence[Mapping[str, str]]) -> str:
        """Why ranks with these variables must start cold, if they must."""
        doubt = ""
        with self._guard():
            doubt = self._doubt_about(environments)
        doubt = doubt or self.doubt
        debug(f"the ranks start cold: {doubt}" if doubt else "the ranks start warm")
        return doubt

    def take_fault(self) -> str:
        """What cost the job its warm start, if that was a fault of ours or the template's death."""
        fault, self._fault = self._fault, ""
        return fault

    def _doubt_about(self, environments: Sequence[Mapping[str, str]]) -> str:
        if self.doubt or not self._seen:
            return self.doubt or "the template is not ready"
        if self._has_printed:  # each rank must print it for itself
            return "the imports print something"
        for environment in environments:
            if doubt := forkserver_eligibility.about_the_variables(
                environment, self._environment, self._seen["variables"]
            ):
                return doubt
            if ("RANKRUN_HOOK" in environment) != self._plan.supervision.watch:
                return "the ranks cannot be watched"
        folder = script_folder(self._plan)
        return forkserver_eligibility.about_the_files(
            self._imports.stamps, folder, self._seen["found"], self._seen["missing"]
        )

    def fork(
        self,
        reaper: Sequence[str],
        folder: str,
        descriptors: Sequence[int],
        children: Sequence[tuple[Sequence[str], Mapping[str, str], Stdio]],
    ) -> Forked | None:
        """A child has either the ranks' command, or one from `argv_for`."""
        if self._seen and not self.doubt:
            with self._guard():
                return self._fork(reaper, folder, descriptors, children)
        return None

    def _fork(
        self,
        reaper: Sequence[str],
        folder: str,
        descriptors: Sequence[int],
        children: Sequence[tuple[Sequence[str], Mapping[str, str], Stdio]],
    ) -> Forked | None:
        requests = [({"argv": reaper, "folder": folder, "children": len(children)}, [*descriptors, 2])]
        for argv, environment, stdio in children:
            own = {name: value for name, value in environment.items() if name not in self._environment}
            distinct = list({number for number in stdio if number is not None})
            request: dict[str, object] = {
                "helper": argv[2:] if argv[1] == "-c" else [],
                "variables": {**own, START: "warm"},
                "streams": [None if number is None else distinct.index(number) for number in stdio],
            }
            requests.append((request, distinct))
        try:
            with _adopting_orphans():
                for request, numbers in requests:
                    socket.send_fds(self._channel, [json.dumps(request).encode()], numbers)
                pid = json.loads(self._channel.recv(LONGEST_MESSAGE))["pid"]
                theirs = json.loads(self._channel.recv(LONGEST_MESSAGE))["descriptors"]
            ours = [number for _, numbers in requests for number in numbers]
            return Forked(pid, dict(zip(ours, theirs, strict=True)))
        except (OSError, ValueError, KeyError) as error:
            self._give_up("the template could not fork", error)
            return None

    def retire_unless_restarts(self) -> None:
        if not self._plan.may_restart:
            self.close()

    def close(self, doubt: str = "the template has ended") -> None:
        self.doubt = self.doubt or doubt
        self._started.set()
        self._end()

    def _guard(self) -> contextlib.AbstractContextManager[None]:
        return sparing_the_job("the warm start", self._break)

    def _break(self, fault: str) -> None:
        self._fault = fault
        self.close(fault)

    def _give_up(self, doubt: str, error: Exception) -> None:
        debug(f"{doubt}: {error!r}")
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._fault = self._output.describe_death(self._process.wait(_EXIT_SECONDS))
        self.close(doubt)

    def _end(self) -> None:
        if self._process:
            self._stop_listening()
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with whatever its imports have started
            with contextlib.suppress(subprocess.TimeoutExpired):  # on a dead mount, say
                self._process.wait(_FORK_SECONDS)
            self._channel.close()
            self._output.close()
        if self._loading:
            self._loading.cancel()
        self._process, self._loading, self._seen = None, None, {}

    def _spawn(self) -> subprocess.Popen[bytes]:
        command = self._plan.command
        raise_soft_limits()  # the launcher may not have come to that yet
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.settimeout(_FORK_SECONDS)
        self._output = ErrorPipe("the template")
        sink = self._output.sink
        watch = "watched" if self._plan.supervision.watch else "unwatched"
        orders = " ".join([watch, *map(",".join, self._imports.statements)])
        words = (str(theirs.fileno()), orders, *command.argv(0))
        try:
            return subprocess.Popen(
                argv_for(command.python, "rankrun.ranks.forkserver_main", *words),
                env=self._environment,
                stdout=sink,
                stderr=sink,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        finally:
            theirs.close()
            os.close(sink)

    async def _load(self) -> None:
        with self._guard():
            await self._await_imports()

    async def _await_imports(self) -> None:
        answered = asyncio.Event()
        asyncio.get_running_loop().add_reader(self._channel.fileno(), answered.set)
        self._output.listen()
        try:
            await asyncio.wait_for(answered.wait(), _IMPORT_SECONDS)
            self._stop_listening()
            self._output.read()
            self._has_printed = not self._output.is_empty
            answer = self._channel.recv(LONGEST_MESSAGE)
            if answer.startswith(b"!"):
                return self.close(answer[1:].decode(errors="replace"))
            self._seen = json.loads(answer)
        except (OSError, ValueError, asyncio.TimeoutError) as error:
            self._give_up("the template did not finish its imports", error)

    def _stop_listening(self) -> None:
        if self._loading:
            self._loading.get_loop().remove_reader(self._channel.fileno())


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0):
        raise OSError("this kernel has no subreapers")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0), 0, 0, 0)
