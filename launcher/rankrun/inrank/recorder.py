"""Records what this process does in its distributed job: worlds, groups, collectives and caught exceptions.

Each collective is written to a ring buffer before it is issued, and the agent reads it from there. The
adapters in `compat` call this module, so it is imported only once a framework is.
"""

import json
import os
import resource
import sys
import time
import zlib
from _thread import RLock, get_ident
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, Callable, NamedTuple  # noqa: UP035

from . import call_sites, gaps, hook, process_exit, ring_buffer, stack_sample
from .import_hooks import AT_START

# A wait with a timeout shorter than this is a poll, whose failure the script may be ready for.
POLLING_MILLISECONDS = 60_000
# A timeout below NCCL's default was set on purpose, so the script may plan to recover from it.
RECOVERABLE_MILLISECONDS = 600_000
_MAX_CACHED_CALLS = 2048
_MAX_CHANNELS = 4096
_MAX_NAMED_WAITS = 1024
_MAX_TEXT = 300
# This is generous because the agent truncates the message again, after it has redacted secrets.
_MAX_MESSAGE = 2000
_NOT_FAILURES = (ImportError, StopIteration, GeneratorExit, SystemExit, KeyboardInterrupt)


class Call(NamedTuple):
    """One collective call. The agent reads it into `core.snapshots.Call`, which describes the fields.

    Ranks must agree on every field except `operation` and `detail`, which are text for people.
    """

    operation: str
    family: str
    terms: str = ""
    form: str = ""
    detail: str = ""
    reduction: str = ""


class World:
    """The processes that initialized a framework together, and this process's rank among them."""

    def __init__(self, number: int, size: int, rank: int) -> None:
        self.number, self.size, self.rank = number, size, rank


class Group:
    """A sequence of collectives that all its members must issue in order. `position` counts the calls."""

    __slots__ = ("number", "on_device", "position")

    def __init__(self, number: int, on_device: bool) -> None:
        self.number, self.on_device, self.position = number, on_device, 0


class CallRecorder:
    """Writes this process's ring buffers. A step is a group and the position of one call in it."""

    def __init__(self) -> None:
        self.descriptor = hook.anonymous_file(_buffer_size())
        self._events, self._entries = ring_buffer.create(self.descriptor)
        # For each thread, the step that it is blocked in, and the last one that it issued.
        self.inside: dict[int, tuple[Group, int] | None] = {}
        self.latest: dict[int, tuple[Group, int]] = {}
        # For each group, the first position from which the script has not waited for any call.
        self.unawaited: dict[Group, int] = {}
        self._lock = RLock()  # a signal handler may issue a collective
        self._calls: dict[Hashable, bytes] = {}
        self._numbers = 0
        self._channels = 0
        self._named_waits: OrderedDict[Hashable, Group] = OrderedDict()

    def note(self, kind: str, **fields: Any) -> None:
        """Writes one event."""
        with self._lock:
            self._events.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def add_world(self, runtime: str, place: str, size: int, rank: int, **details: object) -> World:
        """Records this process's rank in the world at `place`: a port, a file or a kind of device."""
        world = World(self._next_number(), size, rank)
        self.note("world", number=world.number, runtime=runtime, place=place, size=size, rank=rank, **details)
        return world

    def group(
        self,
        world: World,
        name: str,
        members: "Sequence[int] | None",
        pace: str,
        brief: bool = False,
        on_device: bool = False,
    ) -> "Group | None":
        """Records a new group, or returns None if there are too many send/recv channels.

        `members` is None for the whole world. `core.snapshots.Group` describes the other arguments.
        """
        if pace == "channel":
            if self._channels >= _MAX_CHANNELS:
                return None
            self._channels += 1
        group = Group(self._next_number(), on_device or pace == "device")
        listed = None if members is None or len(members) == world.size else sorted(members)
        self.note(
            "group",
            number=group.number,
            world=world.number,
            name=name,
            members=listed,
            pace=pace,
            brief=brief,
            on_device=group.on_device,
        )
        return group

    def named_wait(
        self, world: World, name: str, members: "Sequence[int] | None" = None, brief: bool = False
    ) -> "Group | None":
        """The group for a wait that ranks match by name, such as a named barrier.

        A script can use any number of names, so the least recently used are forgotten.
        """
        with self._lock:
            key = (world.number, name, members and tuple(members))
            if key not in self._named_waits and (group := self.group(world, name, members, "meeting", brief)):
                self._named_waits[key] = group
                if len(self._named_waits) > _MAX_NAMED_WAITS:
                    self.note("forget", number=self._named_waits.popitem(last=False)[1].number)
            self._named_waits.move_to_end(key)
            return self._named_waits[key]

    def record(self, group: Group, arguments: Any, describe: "Callable[[Any], Call]") -> "tuple[Group, int]":
        """Records one call, and returns its step. This is the hot path.

        `describe(arguments)` is called only for arguments that have not been seen at this call site.
        """
        where = call_sites.call_site(sys._getframe(1))
        thread = get_ident()
        if not where[0] and thread != hook.main_thread:  # autograd's threads have no user frames
            where = call_sites.call_site(hook.main_frame())
        handled = sys.exc_info()[1]
        key = (group.number, arguments, where, None if handled is None else describe_exception(handled))
        if (text := self._calls.get(key)) is None:
            if len(self._calls) >= _MAX_CACHED_CALLS:
                self._calls.clear()
            fields = entry_fields(describe(arguments), where, key[3])
            text = self._calls[key] = b"%d %b" % (group.number, json.dumps(fields).encode())
        with self._lock:
            group.position += 1
            self._entries.write(b"%d %d %b\n" % (group.position, time.monotonic_ns(), text))
            step = self.latest[thread] = (group, group.position)
        return step

    def retract(self, group: Group, position: int) -> None:
        """Takes back a call that the framework rejected, so that it has no position in the sequence."""
        with self._lock:
            if group.position == position:
                group.position -= 1
                self._entries.write(b"%d 0 %d null\n" % (position, group.number))

    def rendezvous(self, world: World, function: str, join: "Callable[[], Any]", brief: bool = False) -> Any:
        """Runs `join`, which initializes the world, and records whether it succeeded."""
        call, outcome = Call(function, "rendezvous", detail=f"world size {world.size}"), "abandoned"
        try:
            result, outcome = self.connect(world, "", None, call, join, brief), "joined"
            return result
        finally:
            with guard:
                self.note(outcome, number=world.number)

    def connect(
        self,
        world: World,
        name: str,
        members: "Sequence[int] | None",
        call: Call,
        wait: "Callable[[], Any]",
        brief: bool = False,
    ) -> Any:
        """Records and runs a call that connects its members, and blocks until they have all arrived."""
        with stack_sample.Connecting():
            return self.blocked(self.arrive(world, name, members, call, brief), wait)

    def arrive(
        self, world: World, name: str, members: "Sequence[int] | None", call: Call, brief: bool = False
    ) -> "tuple[Group, int] | None":
        """Records this process's arrival at a named wait, and returns the step."""
        with guard:
            if group := self.named_wait(world, name, members, brief):
                return self.record(group, call, lambda _: call)
        return None

    def leave(self, world: World) -> None:
        with guard:
            self.note("left", number=world.number, handling=describe_exception(sys.exc_info()[1]))

    def blocked(self, step: "tuple[Group, int] | None", wait: "Callable[[], Any]") -> Any:
        """Runs `wait` with this thread marked as blocked in `step`, or in an unknown one if that is None."""
        thread = get_ident()
        self.inside[thread] = step
        try:
            return wait()
        finally:
            self.inside.pop(thread, None)

    def _next_number(self) -> int:
        with self._lock:
            self._numbers += 1
            return self._numbers


# The recorder. It is None until this process joins a world, and again in a forked child.
current: "CallRecorder | None" = None
_has_given_up = False


def begin() -> "CallRecorder | None":
    """Returns the recorder, and on the first call shares it with the agent. It is None after a fault."""
    global current
    if current is None and not _has_given_up:
        with guard:
            current = CallRecorder()
            hook.share_ring_buffer(current.descriptor)
            record_caught_exceptions()
            process_exit.follow()
    return current


def _give_up() -> None:
    global current, _has_given_up
    current, _has_given_up = None, True


def _after_fork() -> None:
    global current, _has_given_up
    current, _has_given_up = None, False


# A record that misses one call would give false diagnoses, so any fault ends the recording.
guard = gaps.Guard("collectives are not watched", _give_up)
os.register_at_fork(after_in_child=_after_fork)


def is_short_timeout(timeout: Any, milliseconds: int = POLLING_MILLISECONDS) -> bool:
    """Whether a `timedelta` is below `milliseconds`. Zero means no timeout."""
    return hasattr(timeout, "total_seconds") and 0 < timeout.total_seconds() * 1000 < milliseconds


def _buffer_size() -> int:
    """The size of the ring buffers' file. `ulimit -f` also applies to a file in memory."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if 0 <= limit < ring_buffer.SMALLEST:
        raise gaps.UnsupportedError(
            f"the file size limit (ulimit -f) is below {ring_buffer.SMALLEST >> 10} KiB"
        )
    return ring_buffer.SIZE if limit < 0 else min(limit, ring_buffer.SIZE)


def entry_fields(call: Call, where: Any, handling: "tuple[str, str] | None" = None) -> "dict[str, Any]":
    """The JSON fields of an entry, as in `core.snapshots.Call`. `where` is the call site."""
    lines, called, gate = where
    fields = {name: _shortened(text) for name, text in call._asdict().items()}
    site = [f"{file}:{line}" for file, line in lines]
    return {**fields, "site": site, "called": called, "gate": gate, "handling": handling}


def _shortened(text: str) -> str:
    """Truncates a long text, and adds a checksum so that texts that differ stay different."""
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}... ({zlib.crc32(text.encode()):08x})"


def describe_exception(error: "BaseException | None") -> "tuple[str, str] | None":
    """The user's innermost line in an exception's traceback, and its summary."""
    if error is None or not (summary := summarize(error)):
        return None
    site, trace = "", error.__traceback__
    while trace:
        if call_sites.kind_of(file := trace.tb_frame.f_code.co_filename) == call_sites.USER:
            site = f"{file}:{trace.tb_lineno}"
        trace = trace.tb_next
    return site, summary


def summarize(error: BaseException) -> str:
    """An exception in one line, or an empty string for one that is part of ordinary control flow."""
    if isinstance(error, _NOT_FAILURES):
        return ""
    # A `__str__` written in Python, on the exception or an argument, could have side effects.
    texts = [each for each in error.args if type(each) is str]
    is_plain = all(type(each) in (str, bytes, int, float, type(None)) for each in error.args)
    is_native = not hasattr(type(error).__str__, "__code__")
    message = str(error) if is_plain and is_native else "".join(texts[:1])
    message = message.strip().partition("\n")[0][:_MAX_MESSAGE]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


# Caught exceptions: those that pass through the user's code are recorded, since a rank that catches one may
# skip collectives. Before Python 3.12 that would need a trace function, which slows every line, so there only
# the classes that are given to `record_exception_class` are seen.

_MONITORING_TOOL = 4  # one of the two tool ids that `sys.monitoring` does not reserve
_MAX_EXCEPTION_SITES = 64
_EXACT_COUNTS = 16
_caught_counts: "dict[tuple[str, int, type], int]" = {}
_caught_guard = gaps.Guard("caught exceptions are not recorded")


def record_caught_exceptions(wrap: Any = lambda function: function) -> None:
    """Starts recording raised exceptions on Python 3.12 and later.

    `wrap` hides the callback from a compiler such as dynamo. A later call replaces the callback of an earlier
    one.
    """
    if not (monitoring := getattr(sys, "monitoring", None)):
        return
    if monitoring.get_tool(_MONITORING_TOOL) is None:
        monitoring.use_tool_id(_MONITORING_TOOL, "rankrun")
    if monitoring.get_tool(_MONITORING_TOOL) == "rankrun":
        monitoring.register_callback(_MONITORING_TOOL, monitoring.events.RAISE, wrap(_on_raise))
        monitoring.set_events(_MONITORING_TOOL, monitoring.events.RAISE)


def record_exception_class(kind: Any, wrap: Any) -> None:
    """Records each exception of a patchable class when it is created, before Python 3.12."""
    if hasattr(sys, "monitoring"):
        return
    initialize = kind.__init__

    def __init__(error: BaseException, *arguments: Any, **options: Any) -> None:
        initialize(error, *arguments, **options)
        with _caught_guard:
            # This starts from our own frame, because Python may create the exception only after the whole
            # stack has unwound.
            for file, line in call_sites.call_site(sys._getframe())[0][:1]:
                _record_caught(error, file, line)

    kind.__init__ = wrap(__init__)


def _on_raise(code: Any, offset: int, error: BaseException) -> None:
    """The callback for each frame that an exception enters. Only the innermost user frame counts."""
    try:
        if call_sites.kind_of(code.co_filename) == call_sites.USER:
            with _caught_guard:
                _record_if_innermost(code, error)
        elif code is process_exit.bootstrap and current:
            process_exit.report(error)
    except RecursionError:  # the script's own RecursionError must not be replaced by ours
        pass


def _record_if_innermost(code: Any, error: BaseException) -> None:
    trace = error.__traceback__
    inner = trace and trace.tb_next
    while inner:
        if call_sites.kind_of(inner.tb_frame.f_code.co_filename) == call_sites.USER:
            return
        inner = inner.tb_next
    if trace:
        _record_caught(error, code.co_filename, trace.tb_lineno)


def _record_caught(error: BaseException, file: str, line: int) -> None:
    key = (file, line, type(error))
    if current is None or (key not in _caught_counts and len(_caught_counts) >= _MAX_EXCEPTION_SITES):
        return
    count = _caught_counts[key] = _caught_counts.get(key, 0) + 1
    is_power_of_two = count & (count - 1) == 0
    if (count <= _EXACT_COUNTS or is_power_of_two) and (summary := summarize(error)):
        current.note("caught", site=f"{file}:{line}", summary=summary, count=count)


# The size of the world: a script that joins a smaller one than the job's runs, but does not train together.

_JOB_SMALLER = "job-smaller"
_is_size_checked = False


def check_job_size(framework: str, processes: int, devices: "int | None" = None) -> None:
    """Warns if the rank got a smaller world size, or fewer accelerators of its own, than was planned.

    Only the first world is checked, because later ones are phases that the script has chosen.
    """
    global _is_size_checked
    if _is_size_checked or not hook.is_the_rank():
        return
    _is_size_checked = True
    ranks, planned = int(AT_START.get("WORLD_SIZE", 1)), int(AT_START.get("RANKRUN_DEVICE_COUNT", 0))
    if processes < ranks and "mpi4py" not in sys.modules:  # with mpi4py, ranks communicate through MPI
        text = f"{framework} formed a world of {processes}, but the job has {ranks} ranks"
        gaps.report(f"{text}\nRanks outside that world do not train with it.", code=_JOB_SMALLER)
    if devices is not None and devices < planned:
        found = f"{devices} of the {planned} devices" if devices else "only the CPU, and none of the devices"
        gaps.report(f"{framework} uses {found} that were planned for each rank", code=_JOB_SMALLER)


def skip_job_size_check() -> None:
    """Turns that warning off, for a script that has chosen its own world size or devices."""
    global _is_size_checked
    _is_size_checked = True
