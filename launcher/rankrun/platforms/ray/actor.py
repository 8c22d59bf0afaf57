"""The Ray actor that runs one node's launcher as a subprocess.

This module is pickled by value and imports only the standard library at the top, so that the actor can
start on a node that lacks rankrun and report that.
"""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping

# The result of one read: data with its stream, 1 or 2. It is empty once the launcher has exited.
Pieces = list[tuple[int, bytes]]

_READ_BYTES = 1 << 16
_POLL_SECONDS = 0.2
# Ray's changes to these are undone. They would limit a rank to one thread, and select Ray's own debugger.
_RESTORED = ("OMP_NUM_THREADS", "PYTHONBREAKPOINT")
# Ray's device masks are undone if the job has all of a node's devices. On a host with one or two chips,
# Ray's TPU bounds would cut it off from its slice.
_MASKS = {
    "TPU": ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES", "TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS"),
    "neuron_cores": ("NEURON_RT_VISIBLE_CORES",),
}
_WORKER_ONLY = ("RAY_RAYLET_PID", "RAY_JOB_ID", "SPT_NOENV")


def launcher_environment(
    current: Mapping[str, str], at_start: Mapping[str, str], whole: Collection[str]
) -> dict[str, str]:
    """The worker's environment without Ray's changes. `whole` names the resources that the job has all of."""
    restored = {*_RESTORED, *(name for kind in whole for name in _MASKS.get(kind, ()))}
    kept = {name: value for name, value in current.items() if name not in (*restored, *_WORKER_ONLY)}
    return kept | {name: at_start[name] for name in restored if name in at_start}


class LauncherActor:
    """Relays a launcher's standard streams. Calls are numbered, as Ray repeats one whose reply was lost."""

    def __init__(self) -> None:
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._reads = self._writes = -1
        self._last_read: Pieces = []
        self._pipes = selectors.DefaultSelector()
        self._process: subprocess.Popen[bytes] | None = None

    def lacks_rankrun(self) -> str | None:
        """Returns this node's interpreter if it has no rankrun, or one too old to have this module."""
        try:
            from rankrun.platforms import base  # noqa: F401
        except ImportError:
            return sys.executable
        return None

    def start(self, node_rank: int, directory: str, whole: list[str]) -> None:
        import psutil

        from rankrun.platforms.base import launcher_argv

        # A Ray worker blocks SIGINT, and the ranks would inherit that.
        blocked = signal.pthread_sigmask(signal.SIG_SETMASK, ())
        try:
            with self._writing:
                if self._process:
                    return
                self._process = subprocess.Popen(
                    launcher_argv(sys.executable, node_rank),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    cwd=directory,
                    env=launcher_environment(os.environ, psutil.Process().environ(), whole),
                    # Ray kills a dead worker's process group, which would leave no time to stop the ranks.
                    start_new_session=True,
                )
                for stream, pipe in enumerate((self._process.stdout, self._process.stderr), 1):
                    assert pipe
                    self._pipes.register(pipe, selectors.EVENT_READ, stream)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def write(self, number: int, data: bytes) -> None:
        """Writes to the launcher's standard input. Empty data closes it."""
        assert self._process
        assert self._process.stdin
        with self._writing, contextlib.suppress(BrokenPipeError):
            if number <= self._writes:
                return
            self._writes = number
            if data:
                self._process.stdin.write(data)
                self._process.stdin.flush()
            else:
                self._process.stdin.close()

    def read(self, number: int) -> Pieces:
        with self._reading:
            if number > self._reads:
                self._reads, self._last_read = number, self._next_pieces()
            return self._last_read

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def _next_pieces(self) -> Pieces:
        assert self._process
        while True:
            # There may be no end of file, since a child of the launcher may hold its pipes open.
            ended = self._process.poll() is not None
            pieces = []
            for key, _ in self._pipes.select(0 if ended else _POLL_SECONDS):
                if data := os.read(key.fd, _READ_BYTES):
                    pieces.append((key.data, data))
                else:
                    self._pipes.unregister(key.fileobj)
            if pieces or ended:
                return pieces
