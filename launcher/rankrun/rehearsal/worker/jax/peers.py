"""Brings the processes' own data together for a small program that all of them execute.

Every rank works from the same givers' data, so that all get the same result. In a large job these are the
first and the last process.
"""

import base64
import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy

from rankrun.inrank.recorder import Call
from rankrun.rehearsal.role import ALL_PLAY_UP_TO
from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.jax.arrays import UNKNOWN, Contents
from rankrun.rehearsal.worker.jax.slots import Slot

GROUP = "all processes"
_MOST_SHARED_ELEMENTS = 1 << 14
_thread = threading.local()


def meet(call: Call, inputs: list[Contents], slots: Sequence[Slot], is_evaluated: bool) -> list[Contents]:
    everyone = range(journal.role.world_size)
    partial = [place for place, each in enumerate(inputs) if each.is_partial]
    own = [_packed(inputs[place]) for place in partial] if is_evaluated else []
    position = journal.collective(GROUP, everyone, call, data=own)
    agreed = [UNKNOWN if each.is_partial else each for each in inputs]
    if own:
        givers = everyone if len(everyone) <= ALL_PLAY_UP_TO else (0, everyone[-1])
        given = {rank: _given_by(rank, position, call, own) for rank in givers}
        if all(len(each) == len(own) for each in given.values()):
            for index, place in enumerate(partial):
                agreed[place] = _joined(slots[place], {rank: each[index] for rank, each in given.items()})
    return agreed


def can_share(elements: int) -> bool:
    return elements <= _MOST_SHARED_ELEMENTS


@contextlib.contextmanager
def broadcasting(from_the_first: bool) -> Iterator[None]:
    """All but one process give zeros."""
    _thread.others_give_zeros = from_the_first
    try:
        yield
    finally:
        _thread.others_give_zeros = False


def _packed(contents: Contents) -> Any:
    if contents.value is None or not can_share(contents.value.size):
        return None
    return base64.b64encode(contents.value.tobytes()).decode(), contents.is_imaginary


def _given_by(rank: int, position: int, call: Call, own: list[Any]) -> list[Any]:
    if rank == journal.role.rank:
        return own
    event = journal.from_peer(rank, f"{GROUP} {position}") or {}
    theirs = event.get("call", {})
    if (theirs.get("form"), theirs.get("terms")) != (call.form, call.terms):
        return own  # the ranks have parted, which the launcher will find
    return list(event.get("data", []))


def _joined(slot: Slot, given: Mapping[int, Any]) -> Contents:
    aval, sharding = slot
    data = {rank: base64.b64decode(packed[0]) if packed else None for rank, packed in given.items()}
    if any(each is None or len(each) != aval.size * aval.dtype.itemsize for each in data.values()):
        return UNKNOWN
    values = {
        rank: numpy.frombuffer(each or b"", aval.dtype).reshape(aval.shape) for rank, each in data.items()
    }
    # Each giver has filled the others' shards with its own. In a broadcast, the last's zeros are right.
    is_broadcast = getattr(_thread, "others_give_zeros", False)
    whole = values[max(values) if is_broadcast else 0].copy()
    for device, place in sharding.devices_indices_map(aval.shape).items():
        if device.process_index in values:
            whole[place] = values[device.process_index][place]
    is_complete = is_broadcast or len(values) == journal.role.world_size
    return Contents(whole, not is_complete or any(is_imaginary for _, is_imaginary in given.values()))
