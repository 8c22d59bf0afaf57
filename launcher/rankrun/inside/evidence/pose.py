"""What this process is doing just now, seen from the hook's thread."""

import os
import sys
import time
from _thread import get_ident, get_native_id
from types import FrameType
from typing import Any, Callable, NamedTuple  # noqa: UP035

from .. import hook
from . import origins

_MAX_FRAMES = 200
_GLANCE_SECONDS = 0.03
_IDLE_SHARE = 0.1
_DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd.py", "/pudb/debugger.py", "/code.py")
_HOUSEKEEPERS = frozenset(
    "tqdm rich wandb tensorboard tensorboardX mlflow comet_ml neptune clearml aim sentry_sdk fsspec grpc "
    "huggingface_hub watchdog".split()
)
_AT_A_PROMPT = ("interaction", "do_wait_suspend", "_do_wait_suspend", "interact")


class Wait(NamedTuple):
    """As `diagnose.views.Wait`. `entering` is a call that blocks before the ledger hears of it."""

    group: int
    first: int
    last: int
    hold: str
    known: bool = True
    entering: "dict[str, Any] | None" = None


class MainThread:
    """Looks twice, a moment apart, but only if it is asked something that needs it."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self._instruction = frame.f_lasti
        self._usage: tuple[float, float] | None = None

    def is_in(self, *folders: str) -> bool:
        return any(folder in self.frame.f_code.co_filename for folder in folders)

    @property
    def stands_still(self) -> bool:
        self._watch()
        return origins.main_frame() is self.frame and self.frame.f_lasti == self._instruction

    @property
    def is_asleep(self) -> bool:
        return self._watch()[0] < _IDLE_SHARE and self.stands_still and not _runnable(os.getpid())

    @property
    def all_are_asleep(self) -> bool:
        """On a busy host, a thread that uses no time may just be waiting for its turn."""
        others = set(map(int, os.listdir("/proc/self/task"))) - {get_native_id()}
        return self.is_asleep and self._watch()[1] < _IDLE_SHARE and not any(map(_runnable, others))

    def _watch(self) -> "tuple[float, float]":
        """The shares of a core that the main thread and the whole process used."""
        if self._usage is None:
            clock = time.pthread_getcpuclockid(hook.main_thread)
            main, others = time.clock_gettime(clock), time.process_time() - time.thread_time()
            time.sleep(_GLANCE_SECONDS)
            main, others = time.clock_gettime(clock) - main, time.process_time() - time.thread_time() - others
            self._usage = (main / _GLANCE_SECONDS, others / _GLANCE_SECONDS)
        return self._usage


# Each framework adds a function that finds the waits which the ledger itself does not know of.
finders: "list[Callable[[MainThread], list[Wait]]]" = []


def take(with_stack: bool) -> "dict[str, Any]":
    frames = sys._current_frames()
    frames.pop(get_ident(), None)
    main = frames.pop(hook.main_thread, None)
    if main is None:
        return {}
    stack = _outwards(main)
    waits, helped = _waits(main, stack, frames)
    pose: dict[str, Any] = {"waits": [wait._asdict() for wait in waits]}
    if with_stack:
        others = [frame for thread, frame in frames.items() if thread not in helped]
        pose.update(
            stack=[[f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name] for f in stack[:_MAX_FRAMES]],
            alone=not any(map(_may_act, others)) and not _has_timers(),
            awaits_child=_awaits_child(stack),
            debugging=any(_at_a_prompt(_outwards(frame)) for frame in (main, *frames.values())),
        )
    return pose


def _waits(
    main: FrameType, stack: "list[FrameType]", others: "dict[int, FrameType]"
) -> "tuple[list[Wait], set[int]]":
    """Also returns the threads whose waits count as the main thread's, since it waits for them."""
    ledger = getattr(sys.modules.get(f"{__package__}.ledger"), "current", None)
    if ledger is None:
        return [], set()
    steps = {thread: step for thread, step in dict(ledger.inside).items() if step}
    main_thread = hook.main_thread
    helpers = steps.keys() & others.keys()
    awaited = {thread for thread in helpers if _is_awaited(thread, others[thread], stack)}
    if any(_may_act(others[thread]) for thread in others.keys() - awaited):
        awaited.clear()
    waits = [
        Wait(
            group.number,
            position,
            position,
            "certain" if thread == main_thread or thread in awaited else "none",
        )
        for thread, (group, position) in steps.items()
    ]
    if main_thread not in steps:
        seen = MainThread(main)
        waits += [wait for find in finders for wait in find(seen)]
    return waits, awaited


def _outwards(frame: "FrameType | None") -> "list[FrameType]":
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _may_act(frame: FrameType) -> bool:
    """Whether a thread might yet issue a collective. One that only waits for room in a queue does not."""
    stack = _outwards(frame)
    if _waiting_frame(stack[:2], {("queue.py", "put")}):
        return False
    for file in (each.f_code.co_filename for each in stack):
        kind = origins.kind_of(file)
        if kind == origins.OWN or "/torch/distributed/" in file:
            return True
        if (
            kind == origins.LIBRARY
            and file.rpartition("-packages/")[2].partition("/")[0] not in _HOUSEKEEPERS
        ):
            return True
    return False


def _has_timers() -> bool:
    threading = sys.modules.get("threading")  # whichever thread imports it becomes its main thread
    return bool(threading and any(isinstance(thread, threading.Timer) for thread in threading.enumerate()))


def _at_a_prompt(stack: "list[FrameType]") -> bool:
    return any(f.f_code.co_name in _AT_A_PROMPT and f.f_code.co_filename.endswith(_DEBUGGERS) for f in stack)


def _is_awaited(thread: int, frame: FrameType, main_stack: "list[FrameType]") -> bool:
    if joining := _waiting_frame(main_stack, {("threading.py", "join")}):
        return bool(joining.f_locals["self"].ident == thread)
    if _waiting_frame(main_stack, {("threading.py", "_shutdown")}):
        return any(each.ident == thread and not each.daemon for each in sys.modules["threading"].enumerate())
    if asking := _waiting_frame(main_stack, {("_base.py", "result")}):
        running = (f for f in _outwards(frame) if f.f_code.co_filename.endswith("/futures/thread.py"))
        return any(
            getattr(f.f_locals.get("self"), "future", None) is asking.f_locals["self"] for f in running
        )
    return False


def _awaits_child(stack: "list[FrameType]") -> bool:
    waiting = {("subprocess.py", "wait"), ("subprocess.py", "communicate"), ("process.py", "join")}
    return _waiting_frame(stack, {*waiting, ("spawn.py", "join")}) is not None


def _waiting_frame(stack: "list[FrameType]", functions: "set[tuple[str, str]]") -> "FrameType | None":
    """The call of one of the `functions` that the stack ends in, if that has no timeout."""
    for frame in stack:
        if origins.kind_of(frame.f_code.co_filename) != origins.MACHINERY:
            break
        if (os.path.basename(frame.f_code.co_filename), frame.f_code.co_name) in functions:
            return frame if frame.f_locals.get("timeout") is None else None
    return None


def _runnable(thread: int) -> bool:
    try:
        with open(f"/proc/self/task/{thread}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1] in (b"R", b"D")
    except OSError:
        return False
