"""pytest's handle on the launcher of its session.

The launcher is a new process and no fork, so it does not matter what pytest's process has initialised.
"""

import contextlib
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rankrun._spawn.options import environment
from rankrun.core.interpreter import argv_for

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 15


class Launcher:
    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            words = (str(os.getpid()), str(theirs.fileno()))
            argv = argv_for(sys.executable, "rankrun.pytest_plugin.launcher_main", *words)
            # In a session of its own, it learns of Ctrl-C only from us.
            self._process = subprocess.Popen(
                argv, env=environment(), pass_fds=[theirs.fileno()], start_new_session=True
            )

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def run(self, directory: Path, must_stop: Callable[[], bool]) -> None:
        """Runs the job that is described in the directory. It returns also if the launcher dies."""
        try:
            self._channel.sendall(os.fsencode(directory) + b"\0")
            self._wait(must_stop)
        except ConnectionError:
            self.close()
        except BaseException:
            try:
                deadline = time.monotonic() + _EXIT_SECONDS
                while time.monotonic() < deadline and not self._has_answered():
                    self._process.terminate()
            finally:
                self._process.kill()  # after a second Ctrl-C, this makes its reapers kill the ranks
                self.close()
            raise

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)  # a fork of pytest's process may hold the socket too
        self._channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()

    def _wait(self, must_stop: Callable[[], bool]) -> None:
        while not self._has_answered():
            if must_stop():
                self._process.terminate()  # it is repeated, since a launcher ignores it between two jobs
        if not self._channel.recv(1):
            raise ConnectionResetError

    def _has_answered(self) -> bool:
        waiting = select.poll()
        waiting.register(self._channel, select.POLLIN)
        return bool(waiting.poll(_POLL_SECONDS * 1000))
