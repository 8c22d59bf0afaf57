"""What this process is doing just now, seen from the hook's thread.

A frame that we hold keeps its variables alive after its function has returned, tensors and open files too.
So no frame is held while we sleep, read a file or otherwise let go of the GIL.
"""

import ast
import functools
import inspect
import itertools
import linecache
import opcode
import os
import sys
import time
from _thread import get_ident, get_native_id
from collections.abc import Collection
from types import CodeType, FrameType, MethodType
from typing import Any, Callable, NamedTuple  # noqa: UP035

from . import call_sites, gaps, hook, threads
from .call_sites import outwards, waiting_frame

# Finds the native function that a frame is calling, which has no frame of its own. It runs no user code.


class Place(NamedTuple):
    """Where a frame is, without a reference to it."""

    frame_id: int
    code: CodeType
    instruction: int
    line: int

    @classmethod
    def of(cls, frame: FrameType) -> "Place":
        return cls(id(frame), frame.f_code, frame.f_lasti, frame.f_lineno)


def called_by(place: Place) -> "list[str]":
    """The name of what it calls. Before Python 3.11, those of all that its line calls."""
    return [_name(function) for function in _called_at(place.code, place.instruction, place.line)]


def jitted_names(frame: FrameType) -> "list[str]":
    """Of those, the ones that JAX has compiled, by the names that it knows them by.

    Ask `called_by` first, so that the source is not read while the frame is held.
    """
    names = []
    for function in _called_at(frame.f_code, frame.f_lasti, frame.f_lineno):
        if isinstance(function, ast.Call) and _name(function.func) in ("jit", "pjit") and function.args:
            names.append(_name(function.args[0]))
            continue
        callee = _look_up(function, frame)
        while (kind := type(callee)) in (functools.partial, MethodType):
            callee = callee.__func__ if kind is MethodType else callee.func
        if kind.__name__ == "PjitFunction":
            names.append(getattr(callee, "__name__", ""))
    return names


@functools.lru_cache(maxsize=256)
def _called_at(code: CodeType, instruction: int, line: int) -> "list[ast.expr]":
    if not hasattr(code, "co_positions"):
        source = linecache.getline(code.co_filename, line).strip()
        return [node.func for node in _parsed(source) if isinstance(node, ast.Call)]
    first, last, start, end = next(itertools.islice(code.co_positions(), instruction // 2, None))
    lines = [linecache.getline(code.co_filename, n).encode() for n in range(first or 0, (last or 0) + 1)]
    lines[-1] = lines[-1][:end]
    lines[0] = lines[0][start:]
    nodes = _parsed(f"({b''.join(lines).decode(errors='replace')})")
    return [node.func for node in nodes[2:3] if isinstance(node, ast.Call)]


def _parsed(source: str) -> "list[ast.AST]":
    """The module, its statement, and then the nodes in it, outermost first."""
    try:
        return list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return []


def _name(node: ast.expr) -> str:
    if isinstance(node, ast.Lambda):
        return "<lambda>"
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _look_up(node: ast.expr, frame: FrameType) -> Any:
    if isinstance(node, ast.Name):
        return variable(node.id, frame)
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_look_up(node.value, frame), node.attr, None)
    if isinstance(node, ast.Subscript):
        table = _look_up(node.value, frame)
        key = node.slice.value if isinstance(node.slice, ast.Constant) else _look_up(node.slice, frame)
        if type(table) is dict and type(key) in (str, int):
            return table.get(key)
    return None


def variable(name: str, frame: FrameType) -> Any:
    code = frame.f_code
    if name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        return frame.f_globals.get(name)
    if frame.f_trace:  # a debugger writes the copy of the variables back
        return None
    variables = frame.f_locals
    value = variables.get(name)
    # Before Python 3.13 the frame keeps that copy, which would keep its arrays in device memory.
    if type(variables) is dict and sys.getrefcount(variables) <= 3:
        variables.clear()
    return value


_MAX_FRAMES = 200
_GLANCE_SECONDS = 0.03
_BLOCKED_SECONDS = 0.3
_IDLE_SHARE = 0.1
# Instructions that may block on something other than an array. Any other that blocks is an operator.
_NO_OPERATORS = ("CALL", "PRECALL", "CACHE", "FOR_ITER", "SEND", "BEFORE_", "SETUP_", "IMPORT_", "WITH_")
_DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd.py", "/pudb/debugger.py", "/code.py")
_AT_A_PROMPT = ("interaction", "do_wait_suspend", "_do_wait_suspend", "interact")


class Wait(NamedTuple):
    """As `diagnose.views.Wait`. `entering` is a call that blocks before the ledger hears of it.

    `progress` changes whenever the device finishes earlier work.
    """

    group: int
    first: int
    last: int
    hold: str
    known: bool = True
    entering: "dict[str, Any] | None" = None
    queued: bool = False
    progress: int = 0


class _Tripwire:
    """Times how long the main thread has run no Python at all, however alike two looks at a loop may be.

    The interpreter is asked to empty a set, which it does before the main thread's next instruction.
    """

    def __init__(self) -> None:
        self._armed: set[None] = set()
        self._since = 0.0

    def seconds(self) -> float:
        if not self._armed:
            import ctypes

            self._armed.add(None)
            self._since = time.monotonic()
            if ctypes.pythonapi.Py_AddPendingCall(
                ctypes.pythonapi.PySet_Clear, ctypes.py_object(self._armed)
            ):
                self._armed.clear()  # its queue is full
        return time.monotonic() - self._since


_tripwire = _Tripwire()


class MainThread:
    """Looks twice, a moment apart, but only if it is asked something that needs it.

    `step` is the collective that the ledger knows it to be in.
    """

    def __init__(self, place: Place, step: Any) -> None:
        self.place, self.step = place, step
        self._usage: tuple[float, float] | None = None

    def read(self, reader: "Callable[[FrameType], Any]") -> Any:
        """What `reader` finds in its frame, or None if it has moved on."""
        frame = call_sites.main_frame()
        return reader(frame) if frame and Place.of(frame) == self.place else None

    def is_in(self, *folders: str) -> bool:
        return any(folder in self.place.code.co_filename for folder in folders)

    @property
    def is_blocked(self) -> bool:
        """Whether it has been in one native call since an earlier look."""
        return _tripwire.seconds() >= _BLOCKED_SECONDS

    def is_blocked_in(self, folders: "tuple[str, ...]", is_its_function: "Callable[[str], bool]") -> bool:
        """Whether that call is a framework's, given its folders and a test of its functions' names."""
        if not self.is_blocked:
            return False
        code = self.place.code
        if self.step or self.is_in(*folders):
            return True
        if call_sites.kind_of(code.co_filename) == call_sites.MACHINERY:
            return False
        is_operator = not opcode.opname[code.co_code[self.place.instruction]].startswith(_NO_OPERATORS)
        return is_operator or any(map(is_its_function, called_by(self.place)))

    @property
    def stands_still(self) -> bool:
        self._watch()
        return bool(self.read(bool))

    @property
    def is_asleep(self) -> bool:
        return self._watch()[0] < _IDLE_SHARE and self.stands_still and not threads.is_runnable(os.getpid())

    @property
    def all_are_asleep(self) -> bool:
        """On a busy host, a thread that uses no time may just be waiting for its turn."""
        others = set(map(int, os.listdir("/proc/self/task"))) - {get_native_id()}
        return self.is_asleep and self._watch()[1] < _IDLE_SHARE and not any(map(threads.is_runnable, others))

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
    ledger = getattr(sys.modules.get(f"{__package__}.recorder"), "current", None)
    steps = {thread: step for thread, step in dict(ledger.inside).items() if step} if ledger else {}
    if (seen := _read_frames(steps.keys(), with_stack)) is None:
        return {}
    place, held, pose = seen
    waits = [
        Wait(group.number, position, position, "certain" if thread in held else "none")
        for thread, (group, position) in steps.items()
    ]
    main = MainThread(place, steps.get(hook.main_thread))
    for find in finders if ledger else ():
        with gaps.Guard("waits in native code and on the device are not seen"):
            waits += find(main)
    if pose.get("alone"):
        pose["alone"] = not threads.native_ones_may_act()
    return {**pose, "waits": [wait._asdict() for wait in waits]}


def _read_frames(
    in_collectives: "Collection[int]", with_stack: bool
) -> "tuple[Place, set[int], dict[str, Any]] | None":
    """The main thread's place, the threads whose waits hold it up, and what the stacks say."""
    others = sys._current_frames()
    others.pop(get_ident(), None)
    if (main := others.pop(hook.main_thread, None)) is None:
        return None
    stack = outwards(main)
    awaited = {t for t in in_collectives if t in others and _is_awaited(t, others[t], stack)}
    is_alone = (with_stack or awaited) and not any(
        threads.python_thread_may_act(others[thread]) for thread in others.keys() - awaited
    )
    awaited = awaited if is_alone else set()
    pose: dict[str, Any] = {}
    if with_stack:
        pose.update(
            stack=_lines(stack),
            awaited_stack=[line for thread in awaited for line in _lines(outwards(others[thread]))],
            alone=is_alone,
            awaits_child=_awaits_child(stack),
            debugging=any(_at_a_prompt(outwards(frame)) for frame in (main, *others.values())),
        )
    return Place.of(main), {hook.main_thread, *awaited}, pose


def _lines(stack: "list[FrameType]") -> "list[list[Any]]":
    return [[f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name] for f in stack[:_MAX_FRAMES]]


def _at_a_prompt(stack: "list[FrameType]") -> bool:
    return any(f.f_code.co_name in _AT_A_PROMPT and f.f_code.co_filename.endswith(_DEBUGGERS) for f in stack)


def _is_awaited(thread: int, frame: FrameType, main_stack: "list[FrameType]") -> bool:
    if joining := waiting_frame(main_stack, {("threading.py", "join")}):
        return bool(joining.f_locals["self"].ident == thread)
    if waiting_frame(main_stack, {("threading.py", "_shutdown")}):
        return any(each.ident == thread and not each.daemon for each in sys.modules["threading"].enumerate())
    if asking := waiting_frame(main_stack, {("_base.py", "result")}):
        running = (f for f in outwards(frame) if f.f_code.co_filename.endswith("/futures/thread.py"))
        return any(
            getattr(f.f_locals.get("self"), "future", None) is asking.f_locals["self"] for f in running
        )
    return False


def _awaits_child(stack: "list[FrameType]") -> bool:
    waiting = {("subprocess.py", "wait"), ("subprocess.py", "communicate"), ("process.py", "join")}
    return waiting_frame(stack, {*waiting, ("spawn.py", "join")}) is not None
