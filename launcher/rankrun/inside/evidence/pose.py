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
    joining = _awaits_thread(stack) and not any(_may_act(others[t]) for t in others.keys() - helpers)
    waits = [
        Wait(group.number, position, position, "certain" if thread == main_thread or joining else "none")
        for thread, (group, position) in steps.items()
    ]
    if main_thread not in steps:
        seen = MainThread(main)
        waits += [wait for find in finders for wait in find(seen)]
    return waits, helpers if joining else set()


def _outwards(frame: "FrameType | None") -> "list[FrameType]":
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _may_act(frame: FrameType) -> bool:
    """Whether a thread might yet issue a collective. The libraries' housekeeping threads do not."""
    files = [each.f_code.co_filename for each in _outwards(frame)]
    return any(
        origins.kind_of(file) == origins.OWN or "/torch/distributed/" in file or "/orbax/" in file
        for file in files
    )


def _has_timers() -> bool:
    threading = sys.modules.get("threading")  # whichever thread imports it becomes its main thread
    return bool(threading and any(isinstance(thread, threading.Timer) for thread in threading.enumerate()))


def _at_a_prompt(stack: "list[FrameType]") -> bool:
    return any(f.f_code.co_name in _AT_A_PROMPT and f.f_code.co_filename.endswith(_DEBUGGERS) for f in stack)


def _awaits_thread(stack: "list[FrameType]") -> bool:
    return _waits_without_limit(
        stack, {("threading.py", "join"), ("threading.py", "_shutdown"), ("_base.py", "result")}
    )


def _awaits_child(stack: "list[FrameType]") -> bool:
    waiting = {("subprocess.py", "wait"), ("subprocess.py", "communicate"), ("process.py", "join")}
    return _waits_without_limit(stack, {*waiting, ("spawn.py", "join")})


def _waits_without_limit(stack: "list[FrameType]", functions: "set[tuple[str, str]]") -> bool:
    for frame in stack:
        if origins.kind_of(frame.f_code.co_filename) != origins.MACHINERY:
            break
        if (os.path.basename(frame.f_code.co_filename), frame.f_code.co_name) in functions:
            return frame.f_locals.get("timeout") is None
    return False


def _runnable(thread: int) -> bool:
    try:
        with open(f"/proc/self/task/{thread}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1] in (b"R", b"D")
    except OSError:
        return False
