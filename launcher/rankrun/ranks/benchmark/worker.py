"""An agent's handle on one rank of the benchmark (worker_main.py)."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Callable, Mapping
from dataclasses import replace

from rankrun.core.codec import decode, to_json
from rankrun.core.interpreter import argv_for
from rankrun.core.plan import Plan
from rankrun.ranks.benchmark import Outcome, Task
from rankrun.ranks.forkserver import Forkserver
from rankrun.ranks.probes.server import HelperProcess
from rankrun.runtimes.base import NodeContext
from rankrun_preflight.guard import Guard, quote


class Worker:
    """Starts the process. `variables` are the rank's changes to the environment.

    `report` gets an outcome once the framework is imported, after each task, and if the process dies.
    """

    def __init__(
        self,
        rank: int,
        plan: Plan,
        context: NodeContext,
        variables: Mapping[str, str | None],
        forkserver: Forkserver,
        report: Callable[[Outcome], None],
    ) -> None:
        self._rank, self._report = rank, report
        self._outbox: asyncio.Queue[object] = asyncio.Queue()
        self._outbox.put_nowait({"variables": dict(variables), "traits": context.traits})
        ours, theirs = socket.socketpair()
        argv = argv_for(
            plan.command.python, "rankrun.ranks.benchmark.worker_main", context.framework.benchmark
        )
        name = f"rank {rank} of the benchmark"
        self._process = HelperProcess(name, argv, plan.environment, theirs.detach(), forkserver, self._died)
        self._talking = asyncio.create_task(self._talk(ours))

    def run(self, task: Task) -> None:
        self._outbox.put_nowait(task)

    async def close(self) -> None:
        self._talking.cancel()
        await self._process.close()

    async def _talk(self, channel: socket.socket) -> None:
        """Sends each message, and reports the answer to it."""
        with Guard("the channel to the benchmark") as guard:
            reader, writer = await asyncio.open_unix_connection(sock=channel)
            # If the process ends, its reaper reports how.
            with (
                contextlib.closing(writer),
                contextlib.suppress(ConnectionError, asyncio.IncompleteReadError),
            ):
                while True:
                    writer.write(to_json(await self._outbox.get()).encode() + b"\n")
                    outcome = decode(Outcome, json.loads(await reader.readuntil()))
                    self._report(replace(outcome, error=quote(outcome.error)))
        if guard.fault:
            self._report(Outcome(self._rank, error=guard.note, broken=True))

    def _died(self, death: str) -> None:
        self._report(Outcome(self._rank, error=death))
