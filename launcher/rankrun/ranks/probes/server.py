"""The agent's handle on its sidecar (see sidecar_main.py)."""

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
from rankrun.runtimes.environment import script_folder
from rankrun.runtimes.setting import NodeContext
from rankrun_preflight.guard import Guard, debug, quote, sparing_the_job
from rankrun_preflight.reachability.probe import ProbeState

# A child process that serves the launcher until it is closed: the sidecar, or the store.


class Server:
    """It takes over the descriptor `stdin`. `on_death` is told how it ended, unless it was closed."""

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
        self._scope = ProcessTree([child], grace=0, on_event=self._note, forkserver=forkserver)
        self.errors.listen()

    async def close(self) -> None:
        self._is_closed = True
        self._scope.kill()
        await self._scope.emptied()
        self.errors.close()

    def _note(self, event: Event) -> None:
        match event.event:
            case "started":
                debug(f"{self._name} is process {event.pid}")
            case "unstartable" if not self._is_closed:
                self._on_death(f"{self._name} could not be started: {event.text}")
            case "exited" if not self._is_closed:
                self._on_death(self.errors.describe_death(event.returncode))


# A first import from a network file system can take minutes.
_IMPORT_SECONDS = 300
_ANSWER_SECONDS = 60


class ProbeServerError(Exception):
    """The sidecar cannot do what was asked. The job goes on without it."""


class ProbeServer:
    """`on_death` is told when it or its store dies. `death` says how it ended, once it has."""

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
        argv = argv_for(plan.command.python, "rankrun.ranks.probes.server_main", module, script_folder(plan))
        self._server = Server("the sidecar", argv, plan.environment, theirs.detach(), forkserver, self._died)
        self._reading = asyncio.create_task(self._read(ours))

    async def loaded(self) -> None:
        """Call it once, before anything else."""
        await self._answer(_IMPORT_SECONDS)

    async def host_store(self, port: int, is_last: bool) -> int:
        """Replaces any earlier store with an empty one, and returns its port. The last needs no process."""
        self._ask("store", port=port, is_last=is_last)
        return int((await self._answer(_ANSWER_SECONDS))["port"])

    def start_probe(self, ranks: Sequence[Mapping[str, str | None]], setting: NodeContext) -> None:
        """`ranks` has each one's changes to the environment."""
        self._ask("probe", ranks=ranks, traits=setting.traits, wants_accelerator=setting.wants_accelerator)

    async def rest(self, release: bool = False) -> None:
        """Returns when the store and the probe's ranks are gone. With `release`, those end by themselves."""
        self._ask("rest", release=release)
        await self._answer(_ANSWER_SECONDS)

    async def close(self) -> None:
        self._reading.cancel()
        await self._server.close()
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
        with Guard("the channel to the sidecar") as guard:
            reader, self._writer = await asyncio.open_unix_connection(sock=channel)
            with contextlib.suppress(ConnectionError):  # its keeper tells how it ended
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
                death = self._server.errors.describe_death(returncode, "the store")
                if self._is_awaited:
                    self._answers.put_nowait({"error": death})
                self._on_death(death)
            case {"died": {"rank": rank, "returncode": returncode}}:
                death = self._server.errors.describe_death(returncode, f"rank {rank} of the probe")
                self._on_probe(ProbeState(rank, error=death, broken=True))
            case _:
                self._answers.put_nowait(message)

    def _died(self, death: str) -> None:
        self.death = death
        self._answers.put_nowait({"error": death})
        self._on_death(death)


# torch's store for a job that has no sidecar to host it, such as one behind a shell wrapper.
#
# Importing torch takes seconds, so the port is opened at once and torch is started at the first connection.


class StoreOnDemand:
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
        self._server: Server | None = None
        asyncio.get_running_loop().add_reader(listener, self._answer_first_connection)

    def start(self, forkserver: Forkserver | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        listener = self._listener.detach()
        self._server = Server(
            "the store", self._argv, self._environment, listener, forkserver, self._on_death
        )

    async def close(self) -> None:
        if self._server:
            await self._server.close()
        elif self._listener.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()

    def _answer_first_connection(self) -> None:
        with sparing_the_job("the store's start", self._on_death):
            self.start()
