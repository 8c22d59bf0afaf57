"""What would read or write whole models, start workers, or compile for a device."""

import functools
import os
import zipfile
from concurrent.futures import Future
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from rankrun.rehearsal.worker import journal, loops
from rankrun.rehearsal.worker.imports import after_import
from rankrun.rehearsal.worker.torch import huggingface
from rankrun.rehearsal.worker.torch.storages import facts_within

_LARGE_FILE_BYTES = 16 << 20


def adapt() -> None:
    torch.compile = _not_compiling
    torch.nn.Module.compile = lambda module, *args, **kwargs: _not_compiling(module) and None
    torch.save, torch.load = _saving_no_data(torch.save), _loading_lazily(torch.load)
    loader = torch.utils.data.DataLoader
    loader.__iter__ = _in_this_process(loader.__iter__)
    torch.multiprocessing.spawn = torch.multiprocessing.start_processes = _refusing_to_spawn
    after_import("torch.distributed.checkpoint", _skip_sharded_checkpoints)
    after_import("torch.distributed.tensor", _without_shared_seeds)
    after_import("safetensors.torch", _skip_safetensors)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.loops.training_epoch_loop", _validate_after_a_cut)
    huggingface.adapt()


def _not_compiling(model: Any = None, **options: Any) -> Any:
    if not options.get("disable"):
        journal.lighter("torch.compile is left out, and it usually saves memory")
    return model if model is not None else _not_compiling


def _saving_no_data(save: Any) -> Any:
    @functools.wraps(save)
    def saved(value: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(facts.hollow for facts in _all_facts(value)):
            return save(value, *args, **kwargs)
        with torch.serialization.skip_data():  # the file has holes in their place
            return save(value, *args, **kwargs)

    return saved


def _all_facts(value: Any) -> list[Any]:
    leaves = value.parameters() if isinstance(value, torch.nn.Module) else tree_leaves(value)
    return [facts_within(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _loading_lazily(load: Any) -> Any:
    @functools.wraps(load)
    def loaded(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_large = isinstance(file, str | os.PathLike) and os.path.getsize(file) > _LARGE_FILE_BYTES
        if is_large and zipfile.is_zipfile(file):
            kwargs["mmap"] = True
        return load(file, "meta" if str(map_location) == "meta" else "cpu", *args, **kwargs)

    return loaded


def _in_this_process(iterate: Any) -> Any:
    def iterated(loader: Any) -> Any:
        kept = {name: vars(loader).get(name) for name in ("num_workers", "pin_memory", "timeout")}
        vars(loader).update(num_workers=0, pin_memory=False, timeout=0)
        try:
            return iterate(loader)
        finally:
            vars(loader).update(kept)

    return iterated


def _refusing_to_spawn(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError("a script that starts its own ranks cannot be rehearsed")


def _without_shared_seeds(dtensor: Any) -> None:
    """DTensor would move the GPU's generator on for each shard."""
    for module in (dtensor._random, dtensor._dispatch):
        module.is_rng_supported_mesh = lambda mesh: False


def _skip_sharded_checkpoints(checkpoint: Any) -> None:
    def skipped(*args: Any, process_group: Any = None, no_dist: bool = False, **kwargs: Any) -> None:
        journal.note("sharded checkpoints are neither read nor written")
        if torch.distributed.is_initialized() and not no_dist:
            torch.distributed.barrier(process_group)  # all ranks have to come
        if place := kwargs.get("checkpoint_id"):
            os.makedirs(place, exist_ok=True)

    def skipped_later(*args: Any, **kwargs: Any) -> Future[None]:
        skipped(*args, **kwargs)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    for module in (checkpoint, checkpoint.state_dict_saver, checkpoint.state_dict_loader):
        for name in ("save", "save_state_dict", "load", "load_state_dict", "async_save"):
            if hasattr(module, name):
                setattr(module, name, skipped_later if name == "async_save" else skipped)


def _skip_safetensors(safetensors: Any) -> None:
    save = safetensors.save_file

    @functools.wraps(save)
    def saved(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if any(facts.hollow for facts in _all_facts(tensors)):
            journal.note("safetensors files of large tensors are written empty")
            tensors = {}
        return save(tensors, *args, **kwargs)

    safetensors.save_file = saved


def _validate_after_a_cut(lightning: Any) -> None:
    """Its callbacks count on the validation in an epoch's last batch, which a cut never reaches."""
    is_due = lightning._TrainingEpochLoop._should_check_val_fx

    def is_due_or_cut(loop: Any, *args: Any) -> Any:
        is_cut = any(site.startswith(lightning.__file__) for site in loops.ending)
        return loop._should_check_val_epoch() if is_cut else is_due(loop, *args)

    lightning._TrainingEpochLoop._should_check_val_fx = is_due_or_cut
