"""A node's side of the driver's protocol: its connection to the driver, and its search for node 0."""

import contextlib
import os
import queue
import select
import socket
import threading
import time
from collections.abc import Sequence
from typing import TypeVar

from rankrun.core import sockets
from rankrun.core.report import EXIT_HOST_LOST
from rankrun.driver.protocol import HEARTBEAT_SECONDS, Heartbeat, Pause, Signal, StatusRequest
from rankrun.platforms import framing
from rankrun.platforms.framing import Message

_M = TypeVar("_M", bound=Message)

# How long to wait for the rest of a partial line.
_REST_OF_LINE_SECONDS = 0.1
# This is long enough for a connection whose first two packets are lost.
_CONNECT_SECONDS = 4.0
# How long one address of node 0 is tried alone, before the next is tried as well.
_HEAD_START_SECONDS = 0.5


class DriverConnection:
    """A launcher's connection to its driver, through the standard streams, which it takes over.

    Whatever the launcher and its ranks print is sent in frames. If the driver is lost, the launcher exits at
    once: its reaper then kills the ranks, and its peers report a lost host.
    """

    def __init__(self, node: int) -> None:
        self.status_view_wanted = threading.Event()
        self._node = node
        self._input, self._output = os.dup(0), os.dup(1)
        self._writing = threading.Lock()
        self._inbox: queue.Queue[Message | ValueError] = queue.Queue()
        self._is_paused = False
        self._devnull = os.open(os.devnull, os.O_RDWR)
        os.dup2(self._devnull, 0)
        self._pumps = [self._capture(1, framing.STDOUT), self._capture(2, framing.STDERR)]
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: Message) -> None:
        self._write(message.encode(self._node))

    def receive(self, expected: type[_M]) -> _M:
        """Waits for the driver's next step in starting the job. Raises ValueError if it is another."""
        received = self._inbox.get()
        if not isinstance(received, expected):
            detail = received if isinstance(received, ValueError) else f"it sent {type(received).__name__}"
            raise ValueError(
                f"cannot read the driver's {expected.__name__} message ({detail}); "
                "is the same version of rankrun installed on both hosts?"
            )
        return received

    def drain(self) -> None:
        """Stops capturing output, and returns once all that was printed has been sent."""
        for descriptor in (1, 2):
            os.dup2(self._devnull, descriptor)
        for pump in self._pumps:
            pump.join()

    def _capture(self, descriptor: int, stream: str) -> threading.Thread:
        source, sink = os.pipe()
        os.dup2(sink, descriptor)
        os.close(sink)

        def pump() -> None:
            while data := os.read(source, 1 << 16):
                # A line that is longer than the pipe's buffer arrives in parts, in quick succession.
                continues = not data.endswith(b"\n") and _is_readable(source, _REST_OF_LINE_SECONDS)
                self._write(b"".join(framing.output_frames(self._node, stream, data, continues)))

        thread = threading.Thread(target=pump, daemon=True)
        thread.start()
        return thread

    def _write(self, frames: bytes) -> None:
        rest = memoryview(frames)
        with self._writing:
            try:
                while rest:
                    rest = rest[os.write(self._output, rest) :]
            except OSError:
                os._exit(EXIT_HOST_LOST)

    def _listen(self) -> None:
        reader, silent_seconds = framing.Reader(), 0
        # Waits are counted, not timed, so that a suspended job does not mistake its own sleep for silence.
        while self._is_paused or silent_seconds < sockets.host_timeout() + 2 * HEARTBEAT_SECONDS:
            if not _is_readable(self._input, 1):
                silent_seconds += 1
                continue
            if not (data := os.read(self._input, 1 << 16)):
                break
            silent_seconds = 0
            for received in reader.feed(data):
                if received.stream == framing.MESSAGE:
                    self._on_message(received.data)
        os._exit(EXIT_HOST_LOST)

    def _on_message(self, data: bytes) -> None:
        try:
            message = framing.decode_message(data)
        except ValueError as error:
            self._inbox.put(error)
            return
        self._is_paused = isinstance(message, Pause)
        match message:
            case Signal(signum):
                os.kill(os.getpid(), signum)
            case StatusRequest():
                self.status_view_wanted.set()
            case Heartbeat() | Pause() | None:
                pass
            case _:
                self._inbox.put(message)


def _is_readable(descriptor: int, seconds: float) -> bool:
    return bool(select.select([descriptor], [], [], seconds)[0])


# Address discovery. The name by which ssh or SLURM knows node 0 may not resolve on the other nodes.


class DiscoveryServer:
    """Holds node 0's rendezvous port until the job starts, and answers each connection with the job's id."""

    def __init__(self, port: int, job_id: str) -> None:
        self._listener = sockets.listen(port or sockets.spare_port(None))
        self.port: int = self._listener.getsockname()[1]
        self._answering = threading.Thread(target=self._answer, args=(job_id.encode(),), daemon=True)
        self._answering.start()

    def close(self) -> None:
        with contextlib.closing(self._listener):
            self._listener.shutdown(socket.SHUT_RDWR)
            self._answering.join()

    def _answer(self, job_id: bytes) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except ConnectionError:  # the client gave up first
                continue
            except OSError:  # the listener was shut down
                return
            with connection, contextlib.suppress(OSError):  # the client reports a failure
                connection.sendall(job_id)


def own_addresses() -> tuple[str, ...]:
    """The addresses at which other hosts might reach this one, the most likely first."""
    import psutil

    addresses = os.environ.get("SSH_CONNECTION", "").split()[2:3]  # where the driver's ssh reached us
    for interface in psutil.net_if_addrs().values():
        addresses += (entry.address for entry in interface if entry.family == socket.AF_INET)
    routable = (address for address in addresses if not address.startswith(("127.", "169.254.")))
    return (socket.gethostname(), *routable)


def find_node_0(candidates: Sequence[str], port: int, job_id: str) -> tuple[str, str]:
    """Returns the first address at which this job's `DiscoveryServer` answers, and an empty error.

    If there is none, the address is empty, and the error says why the first candidate failed.
    """
    results: queue.Queue[tuple[str, str]] = queue.Queue()

    def attempt(address: str) -> None:
        results.put((address, _connection_error(address, port, job_id)))

    errors = dict.fromkeys(candidates, "no answer")
    deadline, failed = time.monotonic() + _CONNECT_SECONDS, 0
    for tried, candidate in enumerate(errors, 1):
        threading.Thread(target=attempt, args=(candidate,), daemon=True).start()
        until = deadline if tried == len(errors) else time.monotonic() + _HEAD_START_SECONDS
        deadline = max(deadline, until + _HEAD_START_SECONDS)
        with contextlib.suppress(queue.Empty):  # time to try the next candidate as well
            while failed < tried:
                address, error = results.get(timeout=max(0, until - time.monotonic()))
                if not error:
                    return address, ""
                errors[address] = error
                failed += 1
    return "", errors[candidates[0]]


def _connection_error(address: str, port: int, job_id: str) -> str:
    try:
        with socket.create_connection((address, port), _CONNECT_SECONDS) as connection:
            answer = connection.recv(len(job_id), socket.MSG_WAITALL)
    except (OSError, UnicodeError) as error:
        return str(getattr(error, "strerror", None) or error).lower()
    return "" if answer == job_id.encode() else "another program answers on that port"
