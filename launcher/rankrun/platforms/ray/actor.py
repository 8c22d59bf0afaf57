"""The actor that holds one node's launcher.

It is sent by value and imports only the standard library, so that it can tell of a node without rankrun.
"""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping

# What one call read: (1, standard output) and (2, standard error). Empty once the launcher has ended.
Pieces = list[tuple[int, bytes]]

_READ_BYTES = 1 << 16
_POLL_SECONDS = 0.2
# Ray's own limit would hold a rank to one thread, and its debugger needs a Ray worker.
_RESTORED = ("OMP_NUM_THREADS", "PYTHONBREAKPOINT")
# For one or two chips, Ray's bounds would cut a host off from its slice.
_MASKS = {
    "TPU": ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES", "TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS"),
    "neuron_cores": ("NEURON_RT_VISIBLE_CORES",),
}
_WORKERS_OWN = ("RAY_RAYLET_PID", "RAY_JOB_ID", "SPT_NOENV")


def launcher_environment(
    now: Mapping[str, str], at_start: Mapping[str, str], whole: Collection[str]
) -> dict[str, str]:
    """`whole` names the resources of which the job has all that the node has."""
    restored = {*_RESTORED, *(name for kind in whole for name in _MASKS.get(kind, ()))}
    kept = {name: value for name, value in now.items() if name not in (*restored, *_WORKERS_OWN)}
    return kept | {name: at_start[name] for name in restored if name in at_start}


class LauncherActor:
    """Calls are numbered, because Ray repeats one whose answer was lost on the network."""

    def __init__(self) -> None:
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._reads = self._writes = -1
        self._last_read: Pieces = []
        self._pipes = selectors.DefaultSelector()
        self._process: subprocess.Popen[bytes] | None = None

    def lacks_rankrun(self) -> str | None:
        """This node's interpreter, if it cannot import rankrun."""
        try:
            from rankrun.platforms import framing  # noqa: F401
        except ImportError:
            return sys.executable
        return None

    def start(self, node_rank: int, subfolder: str, whole: list[str]) -> None:
        import psutil

        from rankrun.platforms import framing

        # A Ray worker blocks SIGINT, and the ranks would inherit that.
        blocked = signal.pthread_sigmask(signal.SIG_SETMASK, ())
        try:
            with self._writing:
                if self._process:
                    return
                self._process = subprocess.Popen(
                    framing.launcher_argv(sys.executable, node_rank),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    cwd=subfolder,
                    env=launcher_environment(os.environ, psutil.Process().environ(), whole),
                    start_new_session=True,  # Ray kills a dead worker's group, with no time to stop the ranks
                )
                for stream, pipe in enumerate((self._process.stdout, self._process.stderr), 1):
                    assert pipe
                    self._pipes.register(pipe, selectors.EVENT_READ, stream)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def write(self, number: int, data: bytes) -> None:
        """No data closes the launcher's input."""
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
            # Something that the launcher left behind may hold its pipes open.
            ended = self._process.poll() is not None
            pieces = []
            for key, _ in self._pipes.select(0 if ended else _POLL_SECONDS):
                if data := os.read(key.fd, _READ_BYTES):
                    pieces.append((key.data, data))
                else:
                    self._pipes.unregister(key.fileobj)
            if pieces or ended:
                return pieces
