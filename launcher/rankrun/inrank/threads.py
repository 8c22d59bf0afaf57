"""Tells whether a thread other than the main one might yet issue a collective.

Any thread might, unless it is known not to. A cycle of waits is proof of a deadlock only if none can.
"""

import os
import sys
from _thread import get_native_id
from types import FrameType

from . import call_sites

# Python threads that run this code only keep logs, feed queues or serve a compiler.
_HARMLESS_PACKAGES = frozenset(
    "tqdm rich wandb tensorboard tensorboardX mlflow comet_ml neptune clearml aim sentry_sdk fsspec grpc "
    "huggingface_hub watchdog".split()
)
_HARMLESS_FILES = ("/multiprocessing/queues.py", "/torch/utils/data/_utils/pin_memory.py", "/subproc_pool.py")
# The starts of the names of native threads that belong to a driver or an allocator.
_HARMLESS_NAMES = ("cuda", "NCCL", "pt_nccl", "gloo", "pt_gloo", "pt_tcpstore", "jemalloc")
_FUTEX = {"x86_64": "202", "aarch64": "98", "ppc64le": "221"}

_of_frameworks: "set[str]" = set()
_before_connecting: "list[set[str]]" = []
# Whether the script may have given a collective's future a callback, which runs on a framework's thread.
has_callbacks = False


class Connecting:
    """A `with` block in which a framework connects. The native threads that start in it are its own."""

    def __enter__(self) -> None:
        self._before = _all_threads()
        _before_connecting.append(self._before)

    def __exit__(self, *_: object) -> None:
        _before_connecting.remove(self._before)
        _of_frameworks.update(_all_threads() - self._before)


def python_thread_may_act(frame: FrameType) -> bool:
    stack = call_sites.outwards(frame)
    if call_sites.waiting_frame(stack[:2], {("queue.py", "put")}):  # only the main thread would make room
        return False
    is_known = False
    for file in (each.f_code.co_filename for each in stack):
        if file.endswith(_HARMLESS_FILES) or call_sites.package_of(file) in _HARMLESS_PACKAGES:
            is_known = True
        elif call_sites.kind_of(file) != call_sites.MACHINERY or "/torch/distributed/" in file:
            return True
    return not is_known


def native_ones_may_act() -> bool:
    if has_callbacks:
        return True
    threading = sys.modules.get("threading")  # whichever thread imports it becomes its main thread
    known = [os.getpid(), get_native_id()]
    known += [thread.native_id for thread in threading.enumerate()] if threading else []
    native = _all_threads().intersection(*_before_connecting) - _of_frameworks - set(map(str, known))
    return any(map(_native_thread_may_act, native))


def is_runnable(thread: int) -> bool:
    return _read(thread, "stat").rpartition(") ")[2][:1] in ("R", "D")


def _native_thread_may_act(thread: str) -> bool:
    """An idle worker of a pool waits on a futex with no timeout, so only another thread can wake it."""
    call = _read(thread, "syscall").split()
    is_parked = call[:1] == [_FUTEX.get(os.uname().machine)] and call[4:5] == ["0x0"]
    return not (is_parked or _read(thread, "comm").startswith(_HARMLESS_NAMES))


def _all_threads() -> "set[str]":
    try:
        return set(os.listdir("/proc/self/task"))
    except OSError:
        return set()


def _read(thread: object, name: str) -> str:
    try:
        with open(f"/proc/self/task/{thread}/{name}", errors="replace") as file:
            return file.read()
    except OSError:  # it has ended
        return ""
