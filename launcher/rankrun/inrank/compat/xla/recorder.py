"""Records torch-xla's collectives, which neuronx-distributed and torch's xla backend both call.

Calling one only traces it. It runs at the next `sync`, or when a value is fetched.
"""

import functools
import inspect
import os
import sys
import threading
from typing import Any

from ... import gaps, recorder, stack_sample
from ...recorder import Call, Group, World
from ...stack_sample import MainThread, Wait, called_by

# Maps each function to the argument that holds its tensors. `collective_permute` is left out, because send
# and recv call it on only two ranks.
_TRACED = {
    "all_reduce": "inputs",
    "all_gather": "value",
    "all_to_all": "value",
    "reduce_scatter": "input",
    "collective_broadcast": "tensors",
    "xla_rendezvous": "",
}
_SYNCHRONIZING = {"_xla_step_marker", "_xla_wait_device_ops", "_xla_sync_multi", "cpu", "item", "tolist"}
_groups: "dict[tuple[int, ...] | None, Group | None]" = {}
_nesting = threading.local()


def adapt(xla_model: Any) -> None:
    for name, data in _TRACED.items():
        if hasattr(xla_model, name):
            setattr(xla_model, name, _recording(getattr(xla_model, name), name, data))
    stack_sample.wait_finders.append(_find_waits)


def _recording(function: Any, name: str, data: str) -> Any:
    parameters = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def _collective(*arguments: Any, **options: Any) -> Any:
        if sys.modules["torch"].compiler.is_compiling() or getattr(_nesting, "within", False):
            return function(*arguments, **options)
        given = dict(zip(parameters, arguments), **options)  # noqa: B905
        try:
            step = _record(name, given.get(data), given.get("groups") or given.get("ordinals"))
        except Exception:  # noqa: BLE001  (torch-xla rejects such arguments too, with its own message)
            step = None
        _nesting.within = True
        try:
            if step and not data and recorder.current:
                return recorder.current.blocked(step, lambda: function(*arguments, **options))
            return function(*arguments, **options)
        finally:
            _nesting.within = False

    return _collective


def adapt_runtime(pjrt: Any) -> None:
    """Checks the job's size after each function that starts the runtime.

    SPMD scripts call only `global_runtime_device_count`.
    """
    runtime = pjrt.runtime

    def checking_job_size(function: Any) -> Any:
        @functools.wraps(function)
        def start(*arguments: Any, **options: Any) -> Any:
            result = function(*arguments, **options)
            with gaps.Guard("the world size is not compared with the job's"):
                found = 0 if runtime.device_type() == "CPU" else runtime.addressable_runtime_device_count()
                recorder.check_job_size("torch-xla", runtime.process_count(), found)
            return result

        return start

    @functools.wraps(run_alone := pjrt._run_singleprocess)
    def run_alone_as_asked(*arguments: Any, **options: Any) -> Any:
        recorder.skip_job_size_check()
        return run_alone(*arguments, **options)

    pjrt._run_singleprocess = run_alone_as_asked
    pjrt.initialize_multiprocess = checking_job_size(pjrt.initialize_multiprocess)
    pjrt.initialize_singleprocess = checking_job_size(pjrt.initialize_singleprocess)
    runtime.global_runtime_device_count = checking_job_size(runtime.global_runtime_device_count)


def _record(name: str, data: Any, groups: Any) -> "tuple[Group, int] | None":
    if (world := _world(os.getpid())) is None or (records := recorder.current) is None:
        return None
    if groups and isinstance(groups[0], int):
        groups = [groups]
    members = tuple(sorted(next(group for group in groups if world.rank in group))) if groups else None
    if members and len(members) == world.size:
        members = None
    if members not in _groups:
        is_alone = members is not None and len(members) == 1
        _groups[members] = None if is_alone else records.group(world, "", members, "device")
    if (group := _groups[members]) is None:
        return None
    if data is None:
        data = []
    tensors = data if isinstance(data, (list, tuple)) else [data]
    return records.record(group, (name, *((tensor.dtype, tensor.shape) for tensor in tensors)), _describe)


@functools.cache
def _world(pid: int) -> "World | None":
    """This process's world. The argument `pid` keeps a forked child from using the cached one.

    It is None if the process drives several devices, because its threads, or one SPMD program, are then the
    ranks.
    """
    runtime = sys.modules["torch_xla.runtime"]
    if runtime.is_spmd() or runtime.world_size() < 2 or runtime.addressable_device_count() > 1:
        return None
    if (records := recorder.begin()) is None:
        return None
    world = records.add_world("xla", "replicas", runtime.world_size(), runtime.global_ordinal())
    records.note("joined", number=world.number)
    return world


def _describe(facts: Any) -> Call:
    """The call, with no `terms` to compare.

    A traced call may never run, so a mismatch counts only once the ranks are stuck.
    """
    name, *tensors = facts
    types = ", ".join(f"{str(dtype).rpartition('.')[2]}{list(shape)}" for dtype, shape in tensors)
    return Call(f"xm.{name.removeprefix('xla_')}", f"{name} {types}", detail=types)


def _find_waits(main: MainThread) -> "list[Wait]":
    groups = [group for group in list(_groups.values()) if group and group.position]
    if main.step or not groups:
        return []
    if _SYNCHRONIZING.isdisjoint(called_by(main.position)) or not main.has_not_moved:
        return []
    # The same calls also compile, which takes minutes, and Neuron's compiler runs as a child process.
    with open(f"/proc/self/task/{os.getpid()}/children") as children:
        hold = "likely" if main.all_are_asleep and not children.read() else "possible"
    return [Wait(group.number, 0, group.position, hold, known=False) for group in groups]
