"""Records the JAX computations that exchange data between processes.

A compiled function's later calls bypass Python. They do rebuild their result's tree, so we put a node of
ours at its root, which records the call and is then gone. Local computations are left as they are.
"""

import functools
import re
import sys
import weakref
from collections import deque
from typing import Any

from ... import call_sites, gaps, recorder, stack_sample
from ...recorder import Call, Group
from ...stack_sample import MainThread, Wait, called_by, jitted_names, variable
from . import programs as jax_programs
from . import worlds

_SYNCHRONISING = {"block_until_ready", "item", "tolist", "device_get", "float", "int", "asarray", "array"}
_WAITING_CODE = ("/jax/_src/array.py", "/jax/_src/api.py")


class Program:
    def __init__(self, group: Group, call: Call) -> None:
        self.group, self.call = group, call


class _Witness:
    """The class of our node in a result's tree."""


# By the id of their executable. Every executable passes `load`, which clears what an earlier one left.
_programs: "dict[int, Program]" = {}
_by_name: "dict[str, set[tuple[Group, Call]]]" = {}
_local_names: "set[str]" = set()
_groups: "dict[Any, Group | None]" = {}
_results: "dict[Group, Any]" = {}
# The latest results that are single numbers, such as losses. They show a device working through its queue.
_numbers: "deque[Any]" = deque(maxlen=64)


def adapt(pxla: Any) -> None:
    load, execute = pxla.UnloadedMeshExecutable.load, pxla.ExecuteReplicated.__call__
    fast_path = pxla.MeshExecutableFastpathData
    registry = sys.modules["jax._src.tree_util"].dispatch_registry
    registry.register_node(_Witness, lambda _: ((), None), _witness)
    tree_class = type(registry.flatten(0)[1])
    rooted = (
        getattr(tree_class, "from_node_data_and_children", None)
        or tree_class.make_from_node_data_and_children
    )

    @functools.wraps(load)
    def _load(unloaded: Any) -> Any:
        _programs.pop(id(unloaded.xla_executable), None)
        with recorder.guard:
            if recorder.current and unloaded.backend.platform in worlds.by_platform:
                _study(recorder.current, unloaded)
                if id(unloaded.xla_executable) not in _programs:
                    _local_names.add(_name_of(unloaded))
        return load(unloaded)

    @functools.wraps(execute)
    def _execute(executor: Any, *arguments: Any) -> Any:
        if not ((program := _programs.get(id(executor.xla_executable))) and (book := recorder.current)):
            return execute(executor, *arguments)
        step = None
        with recorder.guard:
            step = book.record(program.group, program, _describe)
        _results.pop(program.group, None)
        try:
            results = book.blocked(step, lambda: execute(executor, *arguments))
        except Exception as error:
            if step and "gloo" not in str(error).lower():  # else it did take part
                book.retract(*step)
            raise
        _keep_in_sight(program, results)
        return results

    def _fast_path(executable: Any, tree: Any, *rest: Any) -> Any:
        if program := _programs.get(id(executable)):
            with recorder.guard:
                tree = rooted(registry, (_Witness, program), [tree])
        return fast_path(executable, tree, *rest)

    pxla.UnloadedMeshExecutable.load, pxla.ExecuteReplicated.__call__ = _load, _execute
    pxla.MeshExecutableFastpathData = _fast_path
    stack_sample.finders.append(_find_waits)
    # JAX shortens a traceback up to the last frame that is not its own.
    sys.modules["jax._src.traceback_util"].register_exclusion(__file__)


def _study(book: recorder.CallRecorder, unloaded: Any) -> None:
    world = worlds.by_platform[unloaded.backend.platform]
    try:
        devices = getattr(unloaded, "device_list", None) or unloaded.device_assignment
        processes = [device.process_index for device in devices]
        if len(set(processes)) < 2 or world.rank not in processes:
            return
        hlo = "\n".join(module.to_string() for module in unloaded.xla_executable.hlo_modules())
        found = jax_programs.exchanges(_name_of(unloaded), hlo, processes, world.rank)
    except Exception as error:
        # A count that leaves one out would be worse than none.
        book.note("abandoned", number=worlds.by_platform.pop(unloaded.backend.platform).number)
        gaps.report(f"JAX's computations are not watched: {error!r}")
        return
    if found:
        members, call = found
        if (key := (world.number, *members)) not in _groups:
            _groups[key] = book.group(world, "", members, "device")
        if group := _groups[key]:
            _programs[id(unloaded.xla_executable)] = Program(group, call)
            _by_name.setdefault(call.form, set()).add((group, call))


def _name_of(unloaded: Any) -> str:
    return re.sub(r"^p?jit[(_]|\)$", "", str(getattr(unloaded, "name", "")))


def _witness(program: Program, children: Any) -> Any:
    (results,) = children
    if book := recorder.current:
        with recorder.guard:
            book.record(program.group, program, _describe)
        _keep_in_sight(program, results)
    return results


def _describe(program: Program) -> Call:
    return program.call


def _keep_in_sight(program: Program, results: Any) -> None:
    """Weakly, so as not to hold device memory. The last result is the least likely to be donated."""
    try:
        if not hasattr(last := _outermost(results, -1), "is_ready"):
            last = sys.modules["jax"].tree_util.tree_leaves(last)[-1]
        _results[program.group] = weakref.ref(last)
        if not last.ndim:
            _numbers.append(last)
        elif getattr(first := _outermost(results, 0), "ndim", None) == 0:
            _numbers.append(first)
    except Exception:
        _results.pop(program.group, None)


def _outermost(results: Any, end: int) -> Any:
    while type(results) in (tuple, list, dict) and results:
        results = [*results.values()][end] if type(results) is dict else results[end]
    return results


def _find_waits(main: MainThread) -> "list[Wait]":
    groups = [group for group in list(_groups.values()) if group and group.position]
    if not groups or main.step or not worlds.by_platform:  # after a shutdown, no result is needed
        return []
    # An accelerator's host also blocks where it dispatches, once enough computations are queued.
    is_dispatching = main.is_blocked_in(("/jax/_src/",), lambda _: bool(main.read(jitted_names)))
    readiness = {group: _is_ready(group) for group in groups}
    if False not in readiness.values() and (entering := _entering(main)):
        return [entering]
    synchronising = main.is_in(*_WAITING_CODE) or not _SYNCHRONISING.isdisjoint(called_by(main.place))
    waits = []
    for group, ready in readiness.items():
        if not ready and main.stands_still:
            certain = synchronising and main.all_are_asleep and ready is False
            likely = synchronising or (is_dispatching and ready is False)
            hold = "certain" if certain else "likely" if likely else "possible"
            waits.append(
                Wait(group.number, 0, group.position, hold, known=ready is False, progress=_count_ready())
            )
    return waits


def _entering(main: MainThread) -> "Wait | None":
    """On the CPU, a small computation runs within its call, and blocks before our node is reached."""
    if not (called_by(main.place) and main.all_are_asleep):
        return None
    names = main.read(jitted_names) or []
    programs = [each for name in names for each in list(_by_name.get(name, ()))]
    if main.is_in("/jax/_src/stages.py"):  # compiled ahead of time
        executable = getattr(main.read(functools.partial(variable, "self")), "_executable", None)
        program = _programs.get(id(getattr(executable, "xla_executable", None)))
        programs = [(program.group, program.call)] if program else []
    if len({group for group, _ in programs}) == 1 and (origin := main.read(call_sites.origin)):
        # Several programs may go by one name. What they do not share is left open, and agrees with anything.
        calls, group = [call for _, call in programs], programs[0][0]
        is_sure = _local_names.isdisjoint(names)
        shared = Call(*(texts[0] if is_sure and len(set(texts)) == 1 else "" for texts in zip(*calls)))  # noqa: B905
        fields = recorder.entry_fields(shared._replace(operation=calls[0].operation), origin)
        position = group.position + 1
        return Wait(group.number, position, position, "certain" if is_sure else "possible", is_sure, fields)
    return None


def _count_ready() -> int:
    return sum(each.is_deleted() or each.is_ready() for each in list(_numbers))


def _is_ready(group: Group) -> "bool | None":
    """None if the result has been dropped or donated."""
    try:
        result = _results[group]()
        return None if result.is_deleted() else bool(result.is_ready())
    except Exception:
        return None
