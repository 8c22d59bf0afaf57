"""The driver's end of its carriers: their output goes to the console, and their messages to one queue."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

from rankrun.platforms import framing
from rankrun.platforms.transports import RemoteHosts, Transport
from rankrun.ranks.output.console import Consoles
from rankrun_preflight.guard import debug, quote

Fields = dict[str, Any]

_LAST_LINES = 6
_FAREWELL_SECONDS = 10
# gcloud runs ssh again whenever that fails, up to ten times.
_GCLOUD_RETRIES = "Retrying: SSH command error"


@dataclass(frozen=True)
class News:
    node: int
    kind: str
    fields: Fields


class Downlink:
    """A carrier needs no keeper: when we die its input closes, and it ends with its launchers."""

    def __init__(self, remote_hosts: RemoteHosts, consoles: Consoles) -> None:
        self.news: asyncio.Queue[News] = asyncio.Queue()
        self._remote_hosts, self._consoles, self._loop = remote_hosts, consoles, asyncio.get_running_loop()
        self._processes: list[tuple[Transport, asyncio.subprocess.Process]] = []

    async def start(self) -> None:
        for transport in self._remote_hosts.transports:
            source, sink = os.pipe()
            try:
                process = await asyncio.create_subprocess_exec(
                    *transport.argv,
                    env=transport.environment,
                    stdin=subprocess.PIPE,
                    stdout=sink,
                    stderr=sink,
                    start_new_session=True,  # a Ctrl-C is for the ranks
                )
                self._processes.append((transport, process))
            except OSError as error:
                os.write(sink, f"cannot run {transport.argv[0]}: {error.strerror}\n".encode())
            os.close(sink)
            threading.Thread(target=self._read, args=(transport, source), daemon=True).start()

    def tell_all(self, kind: str, **fields: Any) -> None:
        data = b"".join(framing.message_frames(framing.NOBODY, kind, **fields))
        for _, process in self._processes:
            if process.stdin and not process.stdin.is_closing():
                process.stdin.write(data)

    async def close(self, unheard: set[int]) -> None:
        """A carrier that reaches only `unheard` nodes is not waited for."""
        for transport, process in self._processes:
            if process.stdin:
                process.stdin.close()
            if unheard.issuperset(transport.nodes) and self._remote_hosts.platform != "ray":
                _end(process, signal.SIGTERM)
        exits = [asyncio.create_task(process.wait()) for _, process in self._processes]
        if exits and (await asyncio.wait(exits, timeout=_FAREWELL_SECONDS))[1]:
            for _, process in self._processes:
                _end(process, signal.SIGKILL)
            await asyncio.wait(exits, timeout=_FAREWELL_SECONDS)

    def _read(self, transport: Transport, source: int) -> None:
        reader, output = framing.Reader(), _Lines(self._consoles)
        last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        # Those of ssh are greetings, or come in a verdict.
        shows_own_lines = self._remote_hosts.platform in ("slurm", "ray")
        has_answered = has_retried = False
        with open(source, "rb", buffering=0) as pipe:
            while data := pipe.read(1 << 16):
                for got in reader.feed(data):
                    if got.stream == framing.MESSAGE:
                        output.flush()
                        has_answered = True
                        with contextlib.suppress(ValueError, KeyError):
                            fields = json.loads(got.data)
                            self._post(News(got.node, fields.pop("kind"), fields))
                    elif got.stream:
                        output.add(got)
                    else:
                        line = got.data.decode(errors="replace").strip()
                        debug(f"the carrier to node {transport.nodes[0]}: {line}")
                        if self._remote_hosts.platform == "tpu-pod" and line.startswith(_GCLOUD_RETRIES):
                            if has_answered:  # it would start a second launcher in the middle of the job
                                self._end_transport(transport)
                            elif not has_retried:  # a new key may take that long to arrive
                                said = "".join(list(last_lines)[-1:])
                                self._consoles.say(f"gcloud tries worker {transport.nodes[0]} again: {said}")
                            has_retried = True
                            continue
                        last_lines.append(quote(line))
                        if shows_own_lines:
                            self._consoles.show(last_lines[-1])
                output.flush(whole_lines=True)
        output.flush()
        for node in transport.nodes:
            self._post(News(node, "gone", {"last_words": "\n".join(last_lines)}))

    def _end_transport(self, transport: Transport) -> None:
        for process in (process for each, process in self._processes if each is transport):
            _end(process, signal.SIGTERM)

    def _post(self, news: News) -> None:
        with contextlib.suppress(RuntimeError):  # the driver has finished
            self._loop.call_soon_threadsafe(self.news.put_nowait, news)


class _Lines:
    """Joins frames into lines again. A launcher has already held back what it could."""

    def __init__(self, consoles: Consoles) -> None:
        self._consoles = consoles
        self._held: dict[tuple[int, str], bytearray] = {}
        self._goes_on: dict[tuple[int, str], bool] = {}

    def add(self, got: framing.Received) -> None:
        key = (got.node, got.stream)
        self._held.setdefault(key, bytearray()).extend(got.data)
        self._goes_on[key] = got.goes_on

    def flush(self, whole_lines: bool = False) -> None:
        for key, held in list(self._held.items()):
            end = held.rfind(b"\n") + 1 if whole_lines and self._goes_on[key] else len(held)
            if end:
                console = self._consoles.stdout if key[1] == framing.STDOUT else self._consoles.stderr
                console.write(key, bytes(held[:end]))
                del held[:end]
            if not held:
                del self._held[key]


def _end(process: asyncio.subprocess.Process, signum: int) -> None:
    """With its group, as gcloud leaves the work to an ssh."""
    if process.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signum)
