"""The driver's end of its transports. The ranks' output goes to the console, and messages to one queue."""

import asyncio
import contextlib
import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable

from rankrun.driver.protocol import Notice
from rankrun.platforms import framing
from rankrun.platforms.base import RemoteHosts, Transport
from rankrun.platforms.framing import Gone, Message
from rankrun.ranks.output.console import Consoles
from rankrun_preflight.guard import debug, guard_and_report, quote

# How many of a transport's own lines are kept to explain its failure.
_KEPT_LINES = 6
_EXIT_SECONDS = 10


class NodeConnections:
    """Runs the transports, and exchanges messages with the nodes behind them.

    A transport needs no reaper: if the driver dies its input closes, and it exits with its launchers.
    """

    def __init__(self, remote_hosts: RemoteHosts, consoles: Consoles) -> None:
        # Each message comes with the node that sent it.
        self.inbox: asyncio.Queue[tuple[int, Message]] = asyncio.Queue()
        self._remote_hosts, self._consoles, self._loop = remote_hosts, consoles, asyncio.get_running_loop()
        self._processes: list[tuple[Transport, asyncio.subprocess.Process]] = []

    async def start(self) -> None:
        for transport in self._remote_hosts.transports:
            source, sink = os.pipe()
            process = None
            try:
                process = await asyncio.create_subprocess_exec(
                    *transport.argv,
                    env=transport.environment,
                    stdin=subprocess.PIPE,
                    stdout=sink,
                    stderr=sink,
                    start_new_session=True,  # Ctrl-C must reach the ranks, not kill the transport
                )
                self._processes.append((transport, process))
            except OSError as error:
                os.write(sink, f"cannot run {transport.argv[0]}: {error.strerror}\n".encode())
            os.close(sink)
            reader = _TransportReader(transport, process, self._consoles, self._post)
            threading.Thread(target=reader.run, args=(source,), daemon=True).start()

    def broadcast(self, message: Message) -> None:
        data = message.encode()
        for _, process in self._processes:
            if process.stdin and not process.stdin.is_closing():
                process.stdin.write(data)

    async def close(self, silent_nodes: set[int]) -> None:
        """Closes the transports and waits for them. One that serves only `silent_nodes` is terminated."""
        for transport, process in self._processes:
            if process.stdin:
                process.stdin.close()
            if silent_nodes.issuperset(transport.nodes) and not self._remote_hosts.queues:
                _signal_group(process, signal.SIGTERM)
        exits = [asyncio.create_task(process.wait()) for _, process in self._processes]
        if not exits:
            return
        _, running = await asyncio.wait(exits, timeout=_EXIT_SECONDS)
        if running:
            for _, process in self._processes:
                _signal_group(process, signal.SIGKILL)
            await asyncio.wait(exits, timeout=_EXIT_SECONDS)

    def _post(self, node: int, message: Message) -> None:
        with contextlib.suppress(RuntimeError):  # the driver has finished
            self._loop.call_soon_threadsafe(self.inbox.put_nowait, (node, message))


class _TransportReader:
    """Reads one transport's output. It runs in a thread, because writing to the console may block."""

    def __init__(
        self,
        transport: Transport,
        process: asyncio.subprocess.Process | None,
        consoles: Consoles,
        post: Callable[[int, Message], None],
    ) -> None:
        self._transport, self._process, self._consoles, self._post = transport, process, consoles, post
        self._output = _OutputBuffer(consoles)
        self._last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._has_answered = self._has_retried = False

    def run(self, source: int) -> None:
        reader = framing.Reader()
        with open(source, "rb", buffering=0) as pipe:
            while data := pipe.read(1 << 16):
                for received in reader.feed(data):
                    if received.stream == framing.MESSAGE:
                        self._on_message(received.node, received.data)
                    elif received.stream:
                        self._output.add(received)
                    else:
                        self._on_own_line(received.data.decode(errors="replace").strip())
                self._output.flush(whole_lines=True)
        self._output.flush()
        for node in self._transport.nodes:
            self._post(node, Gone("\n".join(self._last_lines)))

    def _on_message(self, node: int, data: bytes) -> None:
        self._output.flush()
        self._has_answered = True
        with guard_and_report(
            f"reading a message from node {node}", lambda note: self._post(node, Notice(note))
        ):
            if message := framing.decode_message(data):
                self._post(node, message)

    def _on_own_line(self, line: str) -> None:
        """Handles a line that the transport itself printed, or a login shell."""
        debug(f"the transport to node {self._transport.nodes[0]}: {line}")
        if self._transport.retry_prefix and line.startswith(self._transport.retry_prefix):
            self._on_retry()
            return
        self._last_lines.append(quote(line))
        if self._transport.shows_output:
            self._consoles.show(self._last_lines[-1])

    def _on_retry(self) -> None:
        if self._has_answered:
            if self._process:  # it would start a second launcher in the middle of the job
                _signal_group(self._process, signal.SIGTERM)
        elif not self._has_retried:  # retries are allowed at first, since a new ssh key takes time to arrive
            program, node = self._transport.argv[0], self._transport.nodes[0]
            reason = self._last_lines[-1] if self._last_lines else ""
            self._consoles.say(f"{program} tries worker {node} again: {reason}")
        self._has_retried = True


class _OutputBuffer:
    """Joins output frames into lines again. The launchers have already buffered partial lines."""

    def __init__(self, consoles: Consoles) -> None:
        self._consoles = consoles
        # Both are by node and stream.
        self._pending: dict[tuple[int, str], bytearray] = {}
        self._continues: dict[tuple[int, str], bool] = {}

    def add(self, received: framing.Received) -> None:
        key = (received.node, received.stream)
        self._pending.setdefault(key, bytearray()).extend(received.data)
        self._continues[key] = received.continues

    def flush(self, whole_lines: bool = False) -> None:
        """Writes what is pending. With `whole_lines`, it keeps a partial line whose rest is on its way."""
        for key, pending in list(self._pending.items()):
            end = pending.rfind(b"\n") + 1 if whole_lines and self._continues[key] else len(pending)
            if end:
                console = self._consoles.stdout if key[1] == framing.STDOUT else self._consoles.stderr
                console.write(key, bytes(pending[:end]))
                del pending[:end]
            if not pending:
                del self._pending[key]


def _signal_group(process: asyncio.subprocess.Process, signum: int) -> None:
    """Signals a transport's whole process group, since gcloud runs ssh as a child."""
    if process.returncode is None:
        with contextlib.suppress(OSError):  # it has just exited
            os.killpg(process.pid, signum)
