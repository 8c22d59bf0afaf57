"""Asks torch's Flight Recorder which collectives are unfinished, where no Python call waits for them.

Its counters are cheap to read. Its entries take 30 ms with the GIL held, so they are read only when needed.
"""

import pickle
import sys
from typing import Any

from .. import hook
from . import ledger, torch_groups
from .pose import MainThread, Wait

# Where native code waits for collectives: DDP's reducer, futures and functional collectives.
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
_device_group_names: "dict[str, str]" = {}
_last_counters: "dict[str, Any]" = {}
_on_the_host: "tuple[Any, dict[str, int]]" = (None, {})


def find(main: MainThread) -> "list[Wait]":
    c10d = sys.modules["torch"]._C._distributed_c10d
    sequences = {s for known in list(torch_groups.sequences.values()) for s in list(known.values()) if s}
    waits = []
    if hasattr(c10d, "_dump_fr_trace"):
        waits += _host_waits(c10d._dump_fr_trace, [s for s in sequences if not s.on_device], main)
    if hasattr(c10d, "_dump_nccl_trace"):
        waits += _device_waits(c10d._dump_nccl_trace, [s for s in sequences if s.on_device], main)
    return waits


def _host_waits(dump: Any, sequences: "list[torch_groups.GroupSequence]", main: MainThread) -> "list[Wait]":
    global _on_the_host
    in_wait = ledger.current is not None and hook.main_thread in ledger.current.inside
    if not sequences or not (in_wait or main.is_in(*_WAITING_CODE)) or not _is_unchanged("host", dump):
        return []
    if not main.is_asleep:
        return []
    if _on_the_host[0] != _last_counters["host"]:
        # gloo's threads finish in any order, so its counters do not tell what is unfinished.
        newest: dict[str, int] = {}
        behind = {}
        for entry in reversed(pickle.loads(dump(True, False, False))["entries"]):
            name = entry["process_group"][0]
            newest.setdefault(name, entry["collective_seq_id"])
            if not entry["retired"]:
                behind[name] = newest[name] - entry["collective_seq_id"]
        _on_the_host = (_last_counters["host"], behind)
    hold = "certain" if in_wait or main.all_are_asleep else "likely"
    return [_wait(s.group, _on_the_host[1][s.name], hold) for s in sequences if s.name in _on_the_host[1]]


def _device_waits(dump: Any, sequences: "list[torch_groups.GroupSequence]", main: MainThread) -> "list[Wait]":
    """The host runs ahead of its device, and blocks wherever it next needs a result."""
    if not sequences:
        return []
    before = _last_counters.get("device", {})
    _is_unchanged("device", dump)
    stuck = {
        number: int(status["last_enqueued_collective"]) - max(0, int(status["last_completed_collective"]))
        for number, status in _last_counters["device"].items()
        if status == before.get(number)
    }
    stuck = {number: count for number, count in stuck.items() if count > 0}
    if stuck.keys() - _device_group_names.keys():
        _device_group_names.update(dict.fromkeys(stuck, ""))
        for entry in pickle.loads(dump(True, False, False))["entries"]:
            _device_group_names[str(entry["pg_id"])] = entry["process_group"][0]
    counts = {_device_group_names[number]: count for number, count in stuck.items()}
    hold = "likely" if counts and main.stands_still else "none"
    waits = []
    for sequence in (sequence for sequence in sequences if sequence.name in counts):
        if sequence.channels:  # the counters then mix transfers with collectives
            groups = [sequence.group, *sequence.channels.values()]
            guess = "none" if hold == "none" else "possible"
            waits += [_wait(group, 0, guess)._replace(known=False) for group in groups]
        else:
            waits.append(_wait(sequence.group, counts[sequence.name] - 1, hold))
    return [wait for wait in waits if wait.last]


def _is_unchanged(recorder: str, dump: Any) -> bool:
    before, _last_counters[recorder] = (
        _last_counters.get(recorder),
        pickle.loads(dump(False, False, True)).get("pg_status", {}),
    )
    return bool(before == _last_counters[recorder])


def _wait(group: Any, behind: int, hold: str) -> Wait:
    return Wait(group.number, max(1, group.position - behind), group.position, hold)
