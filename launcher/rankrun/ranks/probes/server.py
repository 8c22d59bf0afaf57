"""The agent's handles on its helper processes: the probe server (server_main.py) and the store."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rankrun.core.child_output import ErrorPipe
from rankrun.core.interpreter import argv_for
from rankrun.core.plan import Plan
from rankrun.ranks.forkserver import Forkserver
from rankrun.ranks.process_tree import Child, Event, ProcessTree
from rankrun.runtimes.base import NodeContext
from rankrun.runtimes.environment import script_directory
from rankrun_preflight.guard import Guard, debug, guard_and_report, quote
from rankrun_preflight.reachability import ProbeState

# A first import from a network file system can take minutes.
_IMPORT_SECONDS = 300
_ANSWER_SECONDS = 60


class HelperProcess:
    """A child process that serves the launcher until it is closed.

    It takes ownership of the descriptor `stdin`. If it ends before it is closed, `on_death` is called with a
    description.
    """

    def __init__(
        self,
        name: str,
        argv: Sequence[str],
        environment: Mapping[str, str],
        stdin: int,
        forkserver: Forkserver | None,
        on_death: Callable[[str], None],
    ) -> None:
        self.errors = ErrorPipe(name)
        self._name, self._on_death, self._is_closed = name, on_death, False
        child = Child(argv, environment, (stdin, os.open(os.devnull, os.O_WRONLY), self.errors.sink))
        self._tree = ProcessTree([child], grace=0, on_event=self._on_event, forkserver=forkserver)
        self.errors.listen()

    async def close(self) -> None:
        self._is_closed = True
        self._tree.kill()
        await self._tree.wait_until_empty()
        self.errors.close()

    def _on_event(self, event: Event) -> None:
        match event.event:
            case "started":
                debug(f"{self._name} is process {event.pid}")
            case "unstartable" if not self._is_closed:
                self._on_death(f"{self._name} could not be started: {event.text}")
            case "exited" if not self._is_closed:
                self._on_death(self.errors.describe_death(event.returncode))


class ProbeServerError(Exception):
    """The probe server cannot do what was asked. The job continues without it."""


class ProbeServer:
    """The process that imports the framework, hosts the store and forks the probe's ranks.

    `on_death` is called if it or its store dies. Once it has died, `death` says how.
    """

    def __init__(
        self,
        plan: Plan,
        forkserver: Forkserver,
        module: str,
        on_probe: Callable[[ProbeState], None],
        on_death: Callable[[str], None],
    ) -> None:
        self.death = ""
        self._on_probe, self._on_death = on_probe, on_death
        self._answers: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._writer: asyncio.StreamWriter | None = None
        self._is_awaited = False
        ours, theirs = socket.socketpair()
        argv = argv_for(
            plan.command.python, "rankrun.ranks.probes.server_main", module, script_directory(plan)
        )
        self._helper = HelperProcess(
            "the probe server", argv, plan.environment, theirs.detach(), forkserver, self._died
        )
        self._reading = asyncio.create_task(self._read(ours))

    async def loaded(self) -> None:
        """Waits until the framework is imported. Call it once, before anything else."""
        await self._answer(_IMPORT_SECONDS)

    async def host_store(self, port: int, is_last: bool) -> int:
        """Replaces any earlier store with an empty one, and returns its port.

        If it `is_last`, the server hosts it without forking another process.
        """
        self._ask("store", port=port, is_last=is_last)
        return int((await self._answer(_ANSWER_SECONDS))["port"])

    def start_probe(self, ranks: Sequence[Mapping[str, str | None]], setting: NodeContext) -> None:
        """Forks the probe's ranks. `ranks` has each one's changes to the environment variables."""
        self._ask("probe", ranks=ranks, traits=setting.traits, wants_accelerator=setting.wants_accelerator)

    async def stop_children(self, release: bool = False) -> None:
        """Stops the store and the probe's ranks.

        With `release`, the ranks get to release their devices first.
        """
        self._ask("rest", release=release)
        await self._answer(_ANSWER_SECONDS)

    async def close(self) -> None:
        self._reading.cancel()
        await self._helper.close()
        if self._writer:
            self._writer.close()

    def _ask(self, request: str, **fields: object) -> None:
        if self.death:
            raise ProbeServerError(self.death)
        if self._writer and not self._writer.is_closing():
            self._writer.write(json.dumps({"do": request, **fields}).encode() + b"\n")

    async def _answer(self, timeout: float) -> dict[str, Any]:
        self._is_awaited = True
        try:
            answer = await asyncio.wait_for(self._answers.get(), timeout)
        except asyncio.TimeoutError:
            raise ProbeServerError(f"the framework gave no answer in {timeout:.0f} s") from None
        finally:
            self._is_awaited = False
        if "error" in answer:
            raise ProbeServerError(quote(answer["error"]))
        return answer

    async def _read(self, channel: socket.socket) -> None:
        with Guard("the channel to the probe server") as guard:
            reader, self._writer = await asyncio.open_unix_connection(sock=channel)
            with contextlib.suppress(ConnectionError):  # its reaper reports how it ended
                async for line in reader:
                    self._take(json.loads(line))
        if guard.fault:
            self._died(guard.note)

    def _take(self, message: dict[str, Any]) -> None:
        match message:
            case {"probe": fields}:
                state = ProbeState(**fields)
                self._on_probe(replace(state, error=quote(state.error)))
            case {"died": {"rank": None, "returncode": returncode}}:
                death = self._helper.errors.describe_death(returncode, "the store")
                if self._is_awaited:
                    self._answers.put_nowait({"error": death})
                self._on_death(death)
            case {"died": {"rank": rank, "returncode": returncode}}:
                death = self._helper.errors.describe_death(returncode, f"rank {rank} of the probe")
                self._on_probe(ProbeState(rank, error=death, broken=True))
            case _:
                self._answers.put_nowait(message)

    def _died(self, death: str) -> None:
        self.death = death
        self._answers.put_nowait({"error": death})
        self._on_death(death)


class StoreOnDemand:
    """torch's store for a job that has no probe server to host it, such as one behind a shell wrapper.

    Importing torch takes seconds, so the port is opened at once and the store is started at the first
    connection.
    """

    def __init__(
        self,
        listener: socket.socket,
        python: str,
        environment: Mapping[str, str],
        on_death: Callable[[str], None],
    ) -> None:
        self.port: int = listener.getsockname()[1]
        self._listener, self._environment, self._on_death = listener, environment, on_death
        self._argv = argv_for(python, "rankrun.ranks.probes.store_main", str(self.port))
        self._helper: HelperProcess | None = None
        asyncio.get_running_loop().add_reader(listener, self._answer_first_connection)

    def start(self, forkserver: Forkserver | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        listener = self._listener.detach()
        self._helper = HelperProcess(
            "the store", self._argv, self._environment, listener, forkserver, self._on_death
        )

    async def close(self) -> None:
        if self._helper:
            await self._helper.close()
        elif self._listener.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()

    def _answer_first_connection(self) -> None:
        with guard_and_report("starting the store", self._on_death):
            self.start()
