"""Simulates the other processes of a JAX job: shared data, `jax.distributed`, multihost_utils and Orbax."""

import base64
import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy

from rankrun.inrank.recorder import Call
from rankrun.rehearsal.worker import recorder
from rankrun.rehearsal.worker.jax.arrays import (
    UNKNOWN,
    Array,
    Contents,
    ShardedAval,
    to_logical,
    to_physical,
    unrecorded_reads,
)
from rankrun.rehearsal.worker.jax.internals import core, distributed, jax
from rankrun.rehearsal.worker_config import RUN_ALL_RANKS_UP_TO

# --- Data for the small programs that all processes run ---


_WORLD_GROUP = "all processes"
_MAX_SHARED_ELEMENTS = 1 << 14
_thread = threading.local()


def exchange_inputs(
    call: Call, inputs: list[Contents], avals: Sequence[ShardedAval], will_run: bool
) -> list[Contents]:
    """Records a program that all processes run, and returns its inputs with their shards joined.

    Every rank uses the data of the same source ranks, so all get the same result. In a large job the sources
    are the first and the last process.
    """
    everyone = range(recorder.config.world_size)
    partial = [index for index, each in enumerate(inputs) if each.is_partial]
    own = [_pack(inputs[index]) for index in partial] if will_run else []
    position = recorder.collective(_WORLD_GROUP, everyone, call, data=own)
    agreed = [UNKNOWN if each.is_partial else each for each in inputs]
    if own:
        sources = everyone if len(everyone) <= RUN_ALL_RANKS_UP_TO else (0, everyone[-1])
        given = {rank: _data_from(rank, position, call, own) for rank in sources}
        if all(len(each) == len(own) for each in given.values()):
            for nth, index in enumerate(partial):
                agreed[index] = _join(avals[index], {rank: each[nth] for rank, each in given.items()})
    return agreed


def _can_share(elements: int) -> bool:
    return elements <= _MAX_SHARED_ELEMENTS


@contextlib.contextmanager
def _broadcasting(from_process_0: bool) -> Iterator[None]:
    """Marks a broadcast, in which all processes but one contribute zeros."""
    _thread.others_give_zeros = from_process_0
    try:
        yield
    finally:
        _thread.others_give_zeros = False


def _pack(contents: Contents) -> Any:
    if contents.value is None or not _can_share(contents.value.size):
        return None
    return base64.b64encode(contents.value.tobytes()).decode(), contents.is_simulated


def _data_from(rank: int, position: int, call: Call, own: list[Any]) -> list[Any]:
    if rank == recorder.config.rank:
        return own
    event = recorder.wait_for_event(rank, f"{_WORLD_GROUP} {position}") or {}
    theirs = event.get("call", {})
    if (theirs.get("form"), theirs.get("terms")) != (call.form, call.terms):
        return own  # the ranks have diverged, which the symmetry check will report
    return list(event.get("data", []))


def _join(sharded_aval: ShardedAval, given: Mapping[int, Any]) -> Contents:
    aval, sharding = sharded_aval
    data = {rank: base64.b64decode(packed[0]) if packed else None for rank, packed in given.items()}
    if any(each is None or len(each) != aval.size * aval.dtype.itemsize for each in data.values()):
        return UNKNOWN
    values = {
        rank: numpy.frombuffer(each or b"", aval.dtype).reshape(aval.shape) for rank, each in data.items()
    }
    # Each source filled the other shards with its own. In a broadcast, the last source's zeros are right.
    is_broadcast = getattr(_thread, "others_give_zeros", False)
    whole = values[max(values) if is_broadcast else 0].copy()
    for device, index in sharding.devices_indices_map(aval.shape).items():
        if device.process_index in values:
            whole[index] = values[device.process_index][index]
    is_complete = is_broadcast or len(values) == recorder.config.world_size
    return Contents(whole, not is_complete or any(is_simulated for _, is_simulated in given.values()))


# --- jax.distributed, with its barriers and key-value store ---


def patch_distributed() -> None:
    distributed.State.initialize, distributed.State.shutdown = _initialize, _shut_down
    distributed.State.initialize_preemption_sync_manager = lambda state: None


def _initialize(state: Any, coordinator_address: str | None = None, *_: Any, **__: Any) -> None:
    if state.client is not None:
        raise RuntimeError("distributed.initialize should only be called once.")
    state.process_id, state.num_processes = recorder.config.rank, recorder.config.world_size
    state.coordinator_address = coordinator_address or "localhost:0"
    state.client, state.preemption_sync_manager = _Client(), _NeverPreempted()


def _shut_down(state: Any) -> None:
    state.client = state.preemption_sync_manager = None


class _NeverPreempted:
    def reached_sync_point(self, step: int) -> bool:
        return False


class _Client:
    """Replaces the coordination service's client. A process sees its own values and those of process 0."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def wait_at_barrier(
        self, barrier_id: str, timeout_in_ms: int = 0, process_ids: Sequence[int] | None = None
    ) -> None:
        members = sorted(process_ids or range(recorder.config.world_size))
        if len(members) > 1:
            call = Call("barrier", "barrier", detail=repr(barrier_id))
            recorder.collective(f"barrier {barrier_id}", members, call)

    def get_live_nodes(self, process_ids: Sequence[int]) -> dict[int, int]:
        return dict.fromkeys(process_ids, 0)

    def key_value_set_bytes(self, key: str, value: bytes, allow_overwrite: bool = False) -> None:
        self._values[key] = value
        recorder.write("value", key=f"value {key}", value=base64.b64encode(value).decode())

    def key_value_set(self, key: str, value: str, allow_overwrite: bool = False) -> None:
        self.key_value_set_bytes(key, value.encode())

    def blocking_key_value_get_bytes(self, key: str, timeout_in_ms: int = 0) -> bytes:
        if key not in self._values:
            event = None if recorder.config.rank == 0 else recorder.wait_for_event(0, f"value {key}")
            if not event:
                raise NotImplementedError(f"{key!r} was set neither by this process nor by process 0")
            self._values[key] = base64.b64decode(event["value"])
        return self._values[key]

    def blocking_key_value_get(self, key: str, timeout_in_ms: int = 0) -> str:
        return self.blocking_key_value_get_bytes(key).decode()

    def key_value_dir_get_bytes(self, key: str) -> list[tuple[str, bytes]]:
        return [(name, value) for name, value in self._values.items() if name.startswith(key)]

    def key_value_dir_get(self, key: str) -> list[tuple[str, str]]:
        return [(name, value.decode()) for name, value in self.key_value_dir_get_bytes(key)]

    def key_value_delete(self, key: str) -> None:
        self._values.pop(key, None)


# --- jax.experimental.multihost_utils ---


def patch_multihost_utils(module: Any) -> None:
    """Keeps multihost_utils from copying or comparing arrays that have no values."""
    broadcast, assert_equal = module.broadcast_one_to_all, module.assert_equal

    @functools.wraps(broadcast)
    def _broadcast(in_tree: Any, is_source: bool | None = None) -> Any:
        with _broadcasting(from_process_0=is_source is None):
            return broadcast(in_tree, is_source)

    @functools.wraps(assert_equal)
    def _assert_equal(in_tree: Any, fail_message: str = "") -> None:
        """device_put calls this too, on whole weights."""
        with unrecorded_reads():
            if all(map(_is_comparable, jax.tree.leaves(in_tree))):
                assert_equal(in_tree, fail_message)
            else:
                module.process_allgather(in_tree, tiled=True)

    module.broadcast_one_to_all, module.assert_equal = _broadcast, _assert_equal


def _is_comparable(leaf: Any) -> bool:
    if isinstance(leaf, Array) and leaf.contents.is_simulated:
        return False
    return _can_share(numpy.size(leaf) * jax.process_count())


# --- Orbax checkpoints ---


_SAVE = Call("a checkpoint's save", "checkpoint", form="save")
_RESTORE = Call("a checkpoint's restore", "checkpoint", form="restore")


def patch_orbax(orbax: Any) -> None:
    """Replaces saving and restoring, which would read or fill whole arrays."""
    for kind in (
        orbax.Checkpointer,
        orbax.AsyncCheckpointer,
        orbax.StandardCheckpointer,
        orbax.PyTreeCheckpointer,
    ):
        kind.save, kind.restore = _save, _restore
    orbax.CheckpointManager.save, orbax.CheckpointManager.restore = _save_step, _restore


def _save(saver: Any, *_: Any, **__: Any) -> None:
    recorder.note("Orbax checkpoints were not written")
    _record_collective(saver, _SAVE)


def _save_step(manager: Any, step: Any, *_: Any, force: bool = False, **__: Any) -> bool:
    if is_due := force or manager.should_save(int(step)):
        _save(manager)
    return bool(is_due)


def _restore(saver: Any, *arguments: Any, **options: Any) -> Any:
    recorder.note("Orbax checkpoints were not read, so their contents are simulated")
    _record_collective(saver, _RESTORE)
    targets = (*arguments[1:2], *map(options.get, ("args", "target", "item", "items")))
    return _simulate_restored(next((target for target in targets if target is not None), None))


def _simulate_restored(target: Any) -> Any:
    if type(target).__module__.startswith("orbax."):
        if hasattr(target, "keys"):
            return type(target)(**{name: _simulate_restored(part) for name, part in target.items()})
        target = getattr(target, "item", None)
    if target is None:
        raise NotImplementedError("a checkpoint can be restored in a rehearsal only into a given target")
    return jax.tree.map(_simulate_leaf, target)


def _simulate_leaf(leaf: Any) -> Any:
    if not isinstance(leaf, jax.ShapeDtypeStruct | jax.Array):
        return leaf
    sharding = leaf.sharding or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    aval = core.update_aval_with_sharding(core.ShapedArray(leaf.shape, leaf.dtype), sharding)
    return to_logical(Array.create(*to_physical(aval, sharding), True, UNKNOWN), aval)


def _record_collective(saver: Any, call: Call) -> None:
    """Orbax waits for all processes, unless it was told which ones take part."""
    options = getattr(saver, "_multiprocessing_options", None)
    active = getattr(options, "active_processes", None) or getattr(saver, "_active_processes", None)
    if jax.process_count() > 1 and not active:
        recorder.collective(_WORLD_GROUP, range(jax.process_count()), call)
