"""The Ray transport's process. It reserves nodes, and relays between the driver and their launchers."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from rankrun.platforms.framing import Gone, Refused
from rankrun.platforms.ray.cluster import Reservation, connect
from rankrun.platforms.ray.placement import Refusal, Request, error_summary
from rankrun_preflight.guard import Guard, quote

_READ_BYTES = 1 << 16
# How long a launcher gets beyond --shutdown-timeout, to kill its ranks and report.
_MARGIN_SECONDS = 15
_ANSWER_SECONDS = 5
_RELEASE_SECONDS = 10


class Output:
    """Standard output or standard error, which the driver reads."""

    def __init__(self, descriptor: int) -> None:
        self._file = os.fdopen(_take_over(descriptor), "wb")
        # One thread writes, so that writes stay whole and a slow reader does not hold up the input.
        self._writer = ThreadPoolExecutor(1)
        self.waiting = 0

    async def write(self, data: bytes) -> None:
        self.waiting += 1
        try:
            await asyncio.wrap_future(self._writer.submit(self._write, data))
        finally:
            self.waiting -= 1

    def say(self, text: str) -> None:
        """Prints a line for the user. Any thread may call it."""
        self._writer.submit(self._write, f"rankrun: {text}\n".encode()).result()

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # the driver is gone, so the input ends as well
            self._file.write(data)
            self._file.flush()


class Input:
    """Standard input, buffered for each launcher so that an unreachable one does not hold up the others."""

    def __init__(self, launchers: int) -> None:
        self.ended = asyncio.Event()
        self._backlogs = {node: bytearray() for node in range(launchers)}
        self._more = asyncio.Event()
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._read, args=(_take_over(0), loop), daemon=True).start()

    async def read(self, node: int) -> bytes:
        """Waits for input that this node has not had yet. The result is empty at end of file."""
        backlog = self._backlogs[node]
        while not backlog and not self.ended.is_set():
            await self._more.wait()
        data = bytes(backlog)
        backlog.clear()
        return data

    def forget(self, node: int) -> None:
        del self._backlogs[node]

    def _read(self, descriptor: int, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(OSError):  # a failed read counts as end of file
            while piece := os.read(descriptor, _READ_BYTES):
                loop.call_soon_threadsafe(self._add, piece)
        loop.call_soon_threadsafe(self._add, b"")

    def _add(self, piece: bytes) -> None:
        for backlog in self._backlogs.values():
            backlog += piece
        self._more.set()
        self._more.clear()
        if not piece:
            self.ended.set()


def _take_over(descriptor: int) -> int:
    """Moves a standard stream to a private descriptor, because Ray prints to them from Python and C++."""
    own = os.dup(descriptor)
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), descriptor)
    return own


async def relay(actors: Sequence[Any], source: Input, out: Output, err: Output, grace: float) -> None:
    """Copies the input to every launcher, and their output back in whole lines.

    It returns when all launchers have exited. Those that outlast the input by more than `grace` are killed.
    """
    feeding = [asyncio.create_task(_feed(actor, node, source)) for node, actor in enumerate(actors)]
    draining = [asyncio.create_task(_drain(actor, node, out, err)) for node, actor in enumerate(actors)]
    drained = asyncio.create_task(asyncio.wait(draining))
    ending = asyncio.create_task(source.ended.wait())
    await asyncio.wait([drained, ending], return_when=asyncio.FIRST_COMPLETED)
    if not drained.done():
        # Ray takes a minute to give up on an unreachable node. The launcher there exits by itself.
        await asyncio.wait(feeding, timeout=_ANSWER_SECONDS)
        for actor, feed, drain in zip(actors, feeding, draining, strict=True):
            if not feed.done():
                actor.kill.remote()
                drain.cancel()
    await asyncio.wait([drained], timeout=grace + _MARGIN_SECONDS)
    while not drained.done() and out.waiting:  # a slow reader is not the launchers' fault
        await asyncio.wait([drained], timeout=_MARGIN_SECONDS)
    if not drained.done():
        for actor in actors:
            actor.kill.remote()
        await asyncio.wait([drained], timeout=_ANSWER_SECONDS)
    for task in (*feeding, ending):
        task.cancel()
    for drain in draining:
        if drain.done() and not drain.cancelled():
            drain.result()


async def _feed(actor: Any, node: int, source: Input) -> None:
    import ray

    numbers = itertools.count()
    with contextlib.suppress(ray.exceptions.RayError):  # `_drain` reports the error
        while data := await source.read(node):
            await actor.write.remote(next(numbers), data)
        await actor.write.remote(next(numbers), b"")
    source.forget(node)


async def _drain(actor: Any, node: int, out: Output, err: Output) -> None:
    """Copies one launcher's output. Each read waits for the last write, so a slow reader slows it down."""
    import ray

    outputs, unfinished = {1: out, 2: err}, {1: b"", 2: b""}
    numbers = itertools.count()
    try:
        while pieces := await actor.read.remote(next(numbers)):
            for stream, data in pieces:
                lines, newline, unfinished[stream] = (unfinished[stream] + data).rpartition(b"\n")
                if newline:
                    await outputs[stream].write(lines + newline)
    except ray.exceptions.RayError as error:
        cause = quote(error_summary(error).splitlines()[-1])
        await err.write(f"rankrun: Ray lost node {node}: {cause}\n".encode())
    for stream, rest in unfinished.items():
        if rest:
            await outputs[stream].write(rest + b"\n")
    await out.write(Gone().encode(node))


def main(spec: str) -> None:
    """The process's entry point. `spec` is a `Request` as JSON."""
    # The driver decides what a signal means. They are blocked, since Ray would replace a handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    asyncio.run(_run(Request(**json.loads(spec))))


async def _run(request: Request) -> NoReturn:
    source, out, err = Input(request.nnodes), Output(1), Output(2)
    reservation = Reservation(request, err.say)
    code = 0
    try:
        starting = asyncio.create_task(_start(reservation))
        ending = asyncio.create_task(source.ended.wait())
        await asyncio.wait([starting, ending], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            await relay(starting.result(), source, out, err, request.shutdown_timeout)
        starting.cancel()
    except Refusal as refusal:
        await out.write(Refused(refusal.finding).encode())
        code = 1
    except Exception:  # noqa: BLE001 (the traceback is shown, and the nodes must still be released)
        err.say(f"the process that starts the job on Ray failed\n{traceback.format_exc().rstrip()}")
        code = 1
    with Guard("the release of the reservation"):  # Ray does the same once this process is gone
        await asyncio.wait_for(asyncio.to_thread(reservation.release), _RELEASE_SECONDS)
    # A thread may be in a call to Ray that cannot be interrupted.
    os._exit(code)


async def _start(reservation: Reservation) -> list[Any]:
    return await reservation.start(await asyncio.to_thread(connect))
