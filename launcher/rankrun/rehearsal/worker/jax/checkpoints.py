"""Stands in for Orbax's saving and restoring, which would read or fill whole arrays."""

from typing import Any

from rankrun.inrank.recorder import Call
from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.jax import peers
from rankrun.rehearsal.worker.jax.arrays import UNKNOWN, Array
from rankrun.rehearsal.worker.jax.internals import core, jax
from rankrun.rehearsal.worker.jax.slots import logical, physical

_SAVE = Call("a checkpoint's save", "checkpoint", form="save")
_RESTORE = Call("a checkpoint's restore", "checkpoint", form="restore")


def adapt(orbax: Any) -> None:
    for kind in (
        orbax.Checkpointer,
        orbax.AsyncCheckpointer,
        orbax.StandardCheckpointer,
        orbax.PyTreeCheckpointer,
    ):
        kind.save, kind.restore = _save, _restore
    orbax.CheckpointManager.save, orbax.CheckpointManager.restore = _save_step, _restore


def _save(saver: Any, *_: Any, **__: Any) -> None:
    journal.note("Orbax checkpoints were not written")
    _meet(saver, _SAVE)


def _save_step(manager: Any, step: Any, *_: Any, force: bool = False, **__: Any) -> bool:
    if is_due := force or manager.should_save(int(step)):
        _save(manager)
    return bool(is_due)


def _restore(saver: Any, *arguments: Any, **options: Any) -> Any:
    journal.note("Orbax checkpoints were not read, so what they hold is imaginary")
    _meet(saver, _RESTORE)
    targets = (*arguments[1:2], *map(options.get, ("args", "target", "item", "items")))
    return _like(next((target for target in targets if target is not None), None))


def _like(target: Any) -> Any:
    if type(target).__module__.startswith("orbax."):
        if hasattr(target, "keys"):
            return type(target)(**{name: _like(part) for name, part in target.items()})
        target = getattr(target, "item", None)
    if target is None:
        raise NotImplementedError("a checkpoint can be restored in a rehearsal only into a given target")
    return jax.tree.map(_imagined, target)


def _imagined(leaf: Any) -> Any:
    if not isinstance(leaf, jax.ShapeDtypeStruct | jax.Array):
        return leaf
    sharding = leaf.sharding or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    aval = core.update_aval_with_sharding(core.ShapedArray(leaf.shape, leaf.dtype), sharding)
    return logical(Array.made(*physical(aval, sharding), True, UNKNOWN), aval)


def _meet(saver: Any, call: Call) -> None:
    """Orbax waits for all processes, unless it is told which take part."""
    options = getattr(saver, "_multiprocessing_options", None)
    chosen = getattr(options, "active_processes", None) or getattr(saver, "_active_processes", None)
    if jax.process_count() > 1 and not chosen:
        journal.collective(peers.GROUP, range(jax.process_count()), call)
