"""`--on-event`: runs the user's shell command with an event on its standard input."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import IO

import psutil

from rankrun.alerts.delivery import POLL_SECONDS, DeliveryError
from rankrun.core.child_output import ErrorPipe
from rankrun_preflight.threads import start_thread

_SHELL = "/bin/sh"
# Kills a process group if its input closes before a line has come, which means that the launcher has died.
_WATCHDOG = 'read line || kill -s KILL -- "-$1"'
_KILL_SECONDS = 0.2


class EventCommand:
    """A command that failed is not run again for the same event, since it may have done part of its work."""

    name, option = "the --on-event command", "--on-event"

    def __init__(self, command: str) -> None:
        self._command = command

    def send(self, body: bytes, is_late: Callable[[], bool]) -> None:
        try:
            with contextlib.closing(ErrorPipe(self.name)) as output:
                process = self._start(output.sink)
                if returncode := _wait(process, body, output, is_late):
                    raise DeliveryError(output.describe_death(returncode, "it"))
        except OSError as error:
            raise DeliveryError(f"it could not be started: {error.strerror}") from error

    def _start(self, sink: int) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(
                [_SHELL, "-c", self._command],
                stdin=subprocess.PIPE,
                stdout=sink,
                stderr=sink,
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        finally:
            os.close(sink)


def _wait(
    process: subprocess.Popen[bytes], body: bytes, output: ErrorPipe, is_late: Callable[[], bool]
) -> int:
    with _not_left_running(process):
        start_thread(lambda: _feed(process.stdin, body))  # the command may never read
        while (returncode := process.poll()) is None:
            if is_late():
                raise DeliveryError("it did not finish in time, and was killed")
            output.read()
            time.sleep(POLL_SECONDS)
    return returncode


def _feed(pipe: IO[bytes] | None, data: bytes) -> None:
    if pipe:
        with contextlib.suppress(BrokenPipeError), pipe:
            pipe.write(data)


@contextlib.contextmanager
def _not_left_running(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Kills a command that outlasts the block or the launcher.

    The ranks' reaper is not used: it needs Python's files, and their storage may be what the event is about.
    """
    watchdog = None
    try:
        watchdog = subprocess.Popen(
            [_SHELL, "-c", _WATCHDOG, "sh", str(process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        yield
    finally:
        if process.poll() is None:
            _kill_with_descendants(process)
        if watchdog:
            watchdog.communicate(b"\n")


def _kill_with_descendants(process: subprocess.Popen[bytes]) -> None:
    descendants = []  # some leave the process group, as `timeout` does
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck on a dead mount
        process.wait(_KILL_SECONDS)
