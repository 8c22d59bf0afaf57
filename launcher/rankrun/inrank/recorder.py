"""This process's collectives, written down before they are issued. Imported once a framework is."""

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

from . import call_sites, gaps, hook, ring_buffer, threads

# Notes the exceptions that pass through the user's code and are caught.
#
# Before Python 3.12 that would take a tracer, which slows every line. There we see only the classes that
# `follow` is given.

_TOOL = 4  # one of the two ids that Python has not set aside
_MAX_KINDS = 64
_EXACT_COUNTS = 16
_counts: "dict[tuple[str, int, type], int]" = {}
_guard = gaps.Guard("caught exceptions are not recorded")


def listen(wrap: Any = lambda function: function) -> None:
    """`wrap` hides the callback from a compiler. A later call replaces an earlier one's."""
    if not (monitoring := getattr(sys, "monitoring", None)):
        return
    if monitoring.get_tool(_TOOL) is None:
        monitoring.use_tool_id(_TOOL, "rankrun")
    if monitoring.get_tool(_TOOL) == "rankrun":
        monitoring.register_callback(_TOOL, monitoring.events.RAISE, wrap(_on_raise))
        monitoring.set_events(_TOOL, monitoring.events.RAISE)


def follow(kind: Any, wrap: Any) -> None:
    """Notes each exception of a class that can be changed, as it is made."""
    if hasattr(sys, "monitoring"):
        return
    initialise = kind.__init__

    def __init__(error: BaseException, *arguments: Any, **options: Any) -> None:
        initialise(error, *arguments, **options)
        with _guard:
            # Not the caller's frame: Python may make the exception only once the whole stack has unwound.
            for file, line in call_sites.origin(sys._getframe())[0][:1]:
                _count(error, file, line)

    kind.__init__ = wrap(__init__)


def _on_raise(code: Any, offset: int, error: BaseException) -> None:
    """Called in each frame that an exception enters. The first of the user's is the one that counts."""
    try:
        if call_sites.kind_of(code.co_filename) == call_sites.OWN:
            with _guard:
                _count_if_innermost(code, error)
    except RecursionError:  # it must stay the script's own
        pass


def _count_if_innermost(code: Any, error: BaseException) -> None:
    trace = error.__traceback__
    inner = trace and trace.tb_next
    while inner:
        if call_sites.kind_of(inner.tb_frame.f_code.co_filename) == call_sites.OWN:
            return
        inner = inner.tb_next
    if trace:
        _count(error, code.co_filename, trace.tb_lineno)


def _count(error: BaseException, file: str, line: int) -> None:
    key = (file, line, type(error))
    if current is None or (key not in _counts and len(_counts) >= _MAX_KINDS):
        return
    count = _counts[key] = _counts.get(key, 0) + 1
    if (count <= _EXACT_COUNTS or not count & (count - 1)) and (summary := summarise(error)):
        current.note("caught", site=f"{file}:{line}", summary=summary, count=count)


# A wait with less time than this is a question, whose failure the script may be ready for.
PROBING_MILLISECONDS = 60_000
# A group with less time than NCCL's default was given it on purpose, so the script may plan to time out.
RECOVERABLE_MILLISECONDS = 600_000
_MAX_CACHED_CALLS = 2048
_MAX_GROUPS = 4096
_MAX_MEETINGS = 1024
_MAX_TEXT = 300
# The agent cuts an exception's message short, once it has taken the secrets out.
_MAX_MESSAGE = 2000
_NOT_FAILURES = (ImportError, StopIteration, GeneratorExit, SystemExit, KeyboardInterrupt)


class Call(NamedTuple):
    """As `diagnose.views.Call`. Ranks must agree on all but `operation` and `detail`, the text for people."""

    operation: str
    family: str
    terms: str = ""
    form: str = ""
    detail: str = ""
    reduction: str = ""


class World:
    def __init__(self, number: int, size: int, rank: int) -> None:
        self.number, self.size, self.rank = number, size, rank


class Group:
    """A sequence of collectives that its members must all follow."""

    __slots__ = ("number", "on_device", "position")

    def __init__(self, number: int, on_device: bool) -> None:
        self.number, self.on_device, self.position = number, on_device, 0


class CallRecorder:
    def __init__(self) -> None:
        self.descriptor = hook.nameless_file(_room())
        self._facts, self._entries = ring_buffer.create(self.descriptor)
        # By thread: the collective that it is blocked in.
        self.inside: dict[int, tuple[Group, int] | None] = {}
        self.latest: dict[int, tuple[Group, int]] = {}
        # By group: the position from which on nothing has waited for its calls.
        self.unawaited: dict[Group, int] = {}
        self._lock = RLock()  # a signal handler may issue a collective
        self._calls: dict[Hashable, bytes] = {}
        self._numbers = 0
        self._groups = 0
        self._meetings: OrderedDict[Hashable, Group] = OrderedDict()

    def note(self, kind: str, **fields: Any) -> None:
        with self._lock:
            self._facts.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def claim(self, runtime: str, place: str, size: int, rank: int, **circumstances: object) -> World:
        """Takes a rank in the world that meets at a `place`: a port, a file or a kind of device."""
        world = World(self._number(), size, rank)
        self.note(
            "world", number=world.number, runtime=runtime, place=place, size=size, rank=rank, **circumstances
        )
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
        """`members` is None for the whole world. See `diagnose.views.Group`."""
        if pace == "channel" and self._groups >= _MAX_GROUPS:
            return None
        self._groups += pace == "channel"
        group = Group(self._number(), on_device or pace == "device")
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

    def meeting(
        self, world: World, name: str, members: "Sequence[int] | None" = None, brief: bool = False
    ) -> "Group | None":
        """A wait that is found by its name. Names are without number, so the oldest are forgotten."""
        with self._lock:
            key = (world.number, name, members and tuple(members))
            if key not in self._meetings and (group := self.group(world, name, members, "meeting", brief)):
                self._meetings[key] = group
                if len(self._meetings) > _MAX_MEETINGS:
                    self.note("forget", number=self._meetings.popitem(last=False)[1].number)
            self._meetings.move_to_end(key)
            return self._meetings[key]

    def record(self, group: Group, facts: Any, describe: "Callable[[Any], Call]") -> "tuple[Group, int]":
        """Returns the step. `describe` runs only for `facts` that are new."""
        where = call_sites.origin(sys._getframe(1))
        thread = get_ident()
        if not where[0] and thread != hook.main_thread:  # autograd's threads have no frames of the user's
            where = call_sites.origin(call_sites.main_frame())
        handled = sys.exc_info()[1]
        key = (group.number, facts, where, None if handled is None else in_flight(handled))
        if (text := self._calls.get(key)) is None:
            if len(self._calls) >= _MAX_CACHED_CALLS:
                self._calls.clear()
            fields = entry_fields(describe(facts), where, key[3])
            text = self._calls[key] = b"%d %b" % (group.number, json.dumps(fields).encode())
        with self._lock:
            group.position += 1
            self._entries.write(b"%d %d %b\n" % (group.position, time.monotonic_ns(), text))
            step = self.latest[thread] = (group, group.position)
        return step

    def retract(self, group: Group, position: int) -> None:
        """The framework refused the call, so it takes no place in the sequence."""
        with self._lock:
            if group.position == position:
                group.position -= 1
                self._entries.write(b"%d 0 %d null\n" % (position, group.number))

    def rendezvous(self, world: World, function: str, join: "Callable[[], Any]", brief: bool = False) -> Any:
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
        """Records a call that connects its members, and returns only when they have all come."""
        with threads.Connecting():
            return self.blocked(self.arrive(world, name, members, call, brief), wait)

    def arrive(
        self, world: World, name: str, members: "Sequence[int] | None", call: Call, brief: bool = False
    ) -> "tuple[Group, int] | None":
        with guard:
            if meeting := self.meeting(world, name, members, brief):
                return self.record(meeting, call, lambda _: call)
        return None

    def leave(self, world: World) -> None:
        with guard:
            self.note("left", number=world.number, handling=in_flight(sys.exc_info()[1]))

    def blocked(self, step: "tuple[Group, int] | None", wait: "Callable[[], Any]") -> Any:
        """A `step` of None stands for one that is not known."""
        thread = get_ident()
        self.inside[thread] = step
        try:
            return wait()
        finally:
            self.inside.pop(thread, None)

    def _number(self) -> int:
        with self._lock:
            self._numbers += 1
            return self._numbers


def is_brief(timeout: Any, milliseconds: int = PROBING_MILLISECONDS) -> bool:
    """For a `timedelta`. Zero stands for no limit."""
    return hasattr(timeout, "total_seconds") and 0 < timeout.total_seconds() * 1000 < milliseconds


def _room() -> int:
    """A limit on the size of files also holds for one in memory."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if 0 <= limit < ring_buffer.SMALLEST:
        raise OSError(f"the limit on the size of files (ulimit -f) is below {ring_buffer.SMALLEST >> 10} KiB")
    return ring_buffer.SIZE if limit < 0 else min(limit, ring_buffer.SIZE)


def entry_fields(call: Call, where: Any, handling: "tuple[str, str] | None" = None) -> "dict[str, Any]":
    """As in `diagnose.views.Call`."""
    lines, called, gate = where
    fields = {name: _brief(text) for name, text in call._asdict().items()}
    site = [f"{file}:{line}" for file, line in lines]
    return {**fields, "site": site, "called": called, "gate": gate, "handling": handling}


def _brief(text: str) -> str:
    """Long texts that differ stay different."""
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}... ({zlib.crc32(text.encode()):08x})"


def in_flight(error: "BaseException | None") -> "tuple[str, str] | None":
    """Its site and its summary."""
    if error is None or not (summary := summarise(error)):
        return None
    site, trace = "", error.__traceback__
    while trace:
        if call_sites.kind_of(file := trace.tb_frame.f_code.co_filename) == call_sites.OWN:
            site = f"{file}:{trace.tb_lineno}"
        trace = trace.tb_next
    return site, summary


def summarise(error: BaseException) -> str:
    """An exception in one line; nothing for those that are part of ordinary control flow."""
    if isinstance(error, _NOT_FAILURES):
        return ""
    # The script's own `__str__`, or that of an argument, may do anything.
    texts = [each for each in error.args if type(each) is str]
    is_plain = all(type(each) in (str, bytes, int, float, type(None)) for each in error.args)
    is_native = not hasattr(type(error).__str__, "__code__")
    message = str(error) if is_plain and is_native else "".join(texts[:1])
    message = message.strip().partition("\n")[0][:_MAX_MESSAGE]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


# None until this process joins a world, and again in a child that it forks.
current: "CallRecorder | None" = None
_has_given_up = False


def begin() -> "CallRecorder | None":
    """The process's ledger, which the agent gets to read. None if it cannot be kept."""
    global current
    if current is None and not _has_given_up:
        with guard:
            current = CallRecorder()
            hook.share_ledger(current.descriptor)
            listen()
    return current


def _give_up() -> None:
    global current, _has_given_up
    current, _has_given_up = None, True


def _forget() -> None:
    global current, _has_given_up
    current, _has_given_up = None, False


# A ledger that misses one call would give false verdicts, so any fault ends it.
guard = gaps.Guard("collectives are not watched", _give_up)
os.register_at_fork(after_in_child=_forget)
