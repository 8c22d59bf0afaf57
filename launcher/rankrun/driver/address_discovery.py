"""Finds an address at which this node reaches node 0. Its name for ssh or SLURM may mean nothing here."""

import contextlib
import os
import queue
import socket
import threading
import time
from collections.abc import Sequence

from rankrun.core import sockets

# Long enough for a connection whose first two packets are lost.
SECONDS = 4.0
_HEAD_START_SECONDS = 0.5


class Beacon:
    """Holds node 0's port until the job starts, and answers each connection with the job's id."""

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
            except ConnectionError:
                continue
            except OSError:
                return
            with connection, contextlib.suppress(OSError):
                connection.sendall(job_id)


def own_addresses() -> list[str]:
    """The likeliest first."""
    import psutil

    reached_at = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    interfaces = (address for addresses in psutil.net_if_addrs().values() for address in addresses)
    own = [address.address for address in interfaces if address.family == socket.AF_INET]
    return [socket.gethostname(), *(a for a in (*reached_at, *own) if not a.startswith(("127.", "169.254.")))]


def reach(candidates: Sequence[str], port: int, job_id: str) -> tuple[str, str]:
    """The first address that leads to the beacon, or else why the first candidate does not."""
    answers: queue.Queue[tuple[str, str]] = queue.Queue()

    def attempt(address: str) -> None:
        try:
            with socket.create_connection((address, port), SECONDS) as connection:
                is_ours = connection.recv(len(job_id), socket.MSG_WAITALL) == job_id.encode()
            answers.put((address, "" if is_ours else "something else answers there"))
        except (OSError, UnicodeError) as error:
            answers.put((address, str(getattr(error, "strerror", None) or error).lower()))

    obstacles = dict.fromkeys(candidates, "no answer")
    deadline, failed = time.monotonic() + SECONDS, 0
    for tried, candidate in enumerate(obstacles, 1):
        threading.Thread(target=attempt, args=(candidate,), daemon=True).start()
        until = deadline if tried == len(obstacles) else time.monotonic() + _HEAD_START_SECONDS
        deadline = max(deadline, until + _HEAD_START_SECONDS)
        with contextlib.suppress(queue.Empty):
            while failed < tried:
                address, obstacle = answers.get(timeout=max(0, until - time.monotonic()))
                if not obstacle:
                    return address, ""
                obstacles[address], failed = obstacle, failed + 1
    return "", obstacles[candidates[0]]
