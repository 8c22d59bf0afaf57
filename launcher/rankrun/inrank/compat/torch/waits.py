"""Finds the collectives that a torch process waits for outside any Python call: in C++, or on its device.

Without the Flight Recorder, all that is known is which calls were issued. The coordinator can still tell that
one is unfinished if another member has never issued it.
"""

import sys
from typing import Any

from ... import hook, recorder
from ...recorder import Group
from ...stack_sample import MainThread, Wait, called_by
from . import flight_recorder
from . import groups as torch_groups
from .groups import GroupSequence

# The files from which native code waits for gloo: DDP's reducer, futures and functional collectives.
_WAITING_CODE = (
    "/torch/autograd/",
    "/torch/nn/parallel/",
    "/torch/futures/",
    "/torch/_ops.py",
    "/torch/distributed/utils.py",
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/_functional_collectives.py",
    "/torchinductor_",
)
# The files in which the CPU may block on the device, and those among them that wait for other things.
_DEVICE_CODE = ("/torch/", "/torchinductor_", "/triton/")
_HOST_CODE = ("/torch/serialization.py", "/torch/utils/data/", "/torch/_inductor/", "/torch/_dynamo/")
# These functions wait for every CUDA stream, and so also for a collective whose result nobody has used.
_WAITS_FOR_ALL = (
    ("/torch/cuda/__init__.py", "synchronize"),
    ("/distributed_c10d.py", "destroy_process_group"),
)

_last_counters: "dict[bool, dict[str, dict[str, int]]]" = {False: {}, True: {}}
_last_entries: "dict[bool, tuple[object, Any]]" = {}


def find(main: MainThread) -> "list[Wait]":
    sequences = {s for known in list(torch_groups.sequences.values()) for s in list(known.values()) if s}
    on_cpu = [each for each in sequences if not each.on_device]
    on_device = [each for each in sequences if each.on_device and not each.is_destroyed]
    waits = _cpu_waits(on_cpu, main) if on_cpu and not main.step else []
    if on_device and (not main.step or main.step[0].on_device):
        waits += _device_waits(on_device, main)
    return waits


def _cpu_waits(sequences: "list[GroupSequence]", main: MainThread) -> "list[Wait]":
    """The waits for collectives of a CPU backend, such as gloo."""
    in_wait = recorder.current is not None and hook.main_thread in recorder.current.inside
    in_torch = in_wait or main.is_in(*_WAITING_CODE)
    if not (in_torch or "wait" in called_by(main.position)):  # a future's own `wait` has no frame
        return []
    before, counters = _read_counters(on_device=False)
    if counters != before or not main.is_asleep:
        return []
    groups = {each.name: each.group for each in sequences if each.group and each.group.position}
    if not counters:
        return [_wait(group, 0, "likely" if in_torch else "possible") for group in groups.values()]
    if not in_torch:
        hold = "possible"
    elif in_wait or main.all_are_asleep:
        hold = "certain"
    else:
        hold = "likely"
    behind = _cached(False, counters, flight_recorder.calls_behind_on_cpu)
    return [
        Wait(group.number, max(1, group.position - behind[name]), group.position, hold)
        for name, group in groups.items()
        if name in behind
    ]


def _device_waits(sequences: "list[GroupSequence]", main: MainThread) -> "list[Wait]":
    """The waits for collectives on a device.

    The CPU runs ahead, and blocks wherever it next needs a result.
    """
    recorded = [each for each in sequences if each.recorder_id]
    before, counters = _read_counters(on_device=True) if recorded else ({}, {})
    is_blocked = main.is_blocked
    on_the_device = main.is_blocked_in(_DEVICE_CODE, _is_torch_function) and not main.is_in(*_HOST_CODE)
    # A group's counters mix sends and receives with collectives, so they serve only if it has no channel.
    counted = {each for each in recorded if each.recorder_id in counters and not each.channels}
    moving = {each for each in recorded if counters.get(each.recorder_id) != before.get(each.recorder_id)}
    firsts: dict[Group, tuple[int, bool]] = {}
    for sequence in set(sequences) - moving:
        if sequence not in counted:
            firsts.update(dict.fromkeys(sequence.groups if is_blocked else (), (0, False)))
        elif sequence.group and (count := _count_unfinished(counters[sequence.recorder_id])):
            firsts[sequence.group] = (max(1, sequence.group.position - count + 1), False)
    if is_blocked and len(firsts) > 1 and not moving and len(recorded) == len(sequences):
        state = (counters, [group.position for each in sequences for group in each.groups])
        if (unfinished := _cached(True, state, flight_recorder.unfinished_on_device)) is not None:
            firsts = _first_unfinished(sequences, unfinished)
    if not firsts or not (is_blocked or main.has_not_moved):
        return []
    code = main.position.code
    needs_all = any(code.co_filename.endswith(file) and code.co_name == name for file, name in _WAITS_FOR_ALL)
    is_polling = "is_completed" in code.co_names
    return [
        _wait(group, first, "likely" if on_the_device else "possible", needs_all or is_polling, queued)
        for group, (first, queued) in firsts.items()
    ]


def _first_unfinished(
    sequences: "list[GroupSequence]", unfinished: "list[flight_recorder.Unfinished]"
) -> "dict[Group, tuple[int, bool]]":
    """The earliest unfinished position of each group and channel, and whether that call is queued."""
    by_name = {each.name: each for each in sequences}
    firsts: dict[Group, tuple[int, bool]] = {}
    for name, transfer, queued in reversed(unfinished):
        sequence = by_name.get(name)
        if sequence and (group := sequence.channel(*transfer, 0) if transfer else sequence.group):
            later = firsts[group][0] if group in firsts else group.position + 1
            firsts[group] = (max(1, later - 1), queued)
    return {group: first for group, first in firsts.items() if group.position}


def _wait(group: Group, first: int, hold: str, needs_all: bool = False, queued: bool = False) -> Wait:
    """The wait for a group's calls from `first` on, which is 0 if unknown.

    A call whose handle the script has never waited on does not block it, unless the script `needs_all` of
    them.
    """
    unawaited = None if needs_all or not recorder.current else recorder.current.unawaited.get(group)
    if unawaited is None:
        return Wait(group.number, first, group.position, hold, known=first > 0, queued=queued)
    if unawaited > max(1, first):
        return Wait(group.number, first, unawaited - 1, hold, known=first > 0, queued=queued)
    return Wait(group.number, first, group.position, "none", known=first > 0)


def _is_torch_function(name: str) -> bool:
    native = sys.modules["torch"]._C
    return any(name in vars(each) for each in (native.TensorBase, native._VariableFunctionsClass, native._nn))


def _count_unfinished(status: "dict[str, int]") -> int:
    return max(0, int(status["last_enqueued_collective"]) - max(0, int(status["last_completed_collective"])))


def _read_counters(on_device: bool) -> "tuple[dict[str, dict[str, int]], dict[str, dict[str, int]]]":
    """The Flight Recorder's counters at the previous sample, and at this one."""
    before, _last_counters[on_device] = _last_counters[on_device], flight_recorder.counters(on_device)
    return before, _last_counters[on_device]


def _cached(on_device: bool, state: object, read: Any) -> Any:
    """The result of `read`, which is slow, reused for as long as `state` is unchanged."""
    if on_device not in _last_entries or _last_entries[on_device][0] != state:
        _last_entries[on_device] = (state, read())
    return _last_entries[on_device][1]
