"""Observes how a DataLoader shares the data out between ranks, and what the first training steps get from it.

A loader counts as one for training once steps have followed its batches: those of an optimizer, or forward
passes that will be differentiated. So evaluation may read what it likes.
"""

import dis
import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ... import call_sites, import_hooks, observations, recorder
from . import dynamo, fingerprints, groups

_SHARES_BATCHES = re.compile(r"(^|_)(cp|sp|tp|context|seq\w*|tensor|ring|ulysses)($|_)")
_SYNTHETIC = re.compile(r"synthetic|fake|mock", re.IGNORECASE)
# This many batches are compared between ranks, and all but one of them must differ from each other.
_BATCHES = 4
_STEPS_OF_TRAINING = 2
_MAX_WORKERS, _MAX_LOADERS, _MAX_SITES, _MAX_LAYERS = 64, 32, 256, 16
# The classes that give each rank a share of what they wrap, each with its attribute that counts the shares.
_SPLITTERS = {
    "DistributedSampler": "num_replicas",
    "BatchSamplerShard": "num_processes",
    "IterableDatasetShard": "num_processes",
    "DistributedConfig": "world_size",  # of `datasets.distributed.split_dataset_by_node`
}
_LOADERS = {
    "torch.utils.data.dataloader": "DataLoader",
    "torchdata.stateful_dataloader.stateful_dataloader": "StatefulDataLoader",
}
# The attributes through which a loader and its parts wrap each other.
_PARTS = ("batch_sampler", "sampler", "dataset", "_sampler", "_distributed")
_SAMPLER_CODES = ("samplers-differ", "sampler-epoch-unset", "data-split-twice")
_BATCH_CODES = ("batches-identical", "batches-repeated")
_detector = observations.Detector("samplers and batches are not compared", *_SAMPLER_CODES, *_BATCH_CODES)


class _Loader:
    """What we know of one DataLoader. It holds none of its parts, whose release may stop worker processes."""

    def __init__(self, loader: Any) -> None:
        dataset = _innermost_dataset(loader)
        self.sites = {"loader": _sites.get(id(dataset), ""), "dataset": _first_line_of_reading(dataset)}
        self.is_synthetic = bool(_SYNTHETIC.search(type(dataset).__name__))
        self.is_stream = loader._dataset_kind == sys.modules["torch.utils.data"]._DatasetKind.Iterable
        self.workers = loader.num_workers
        splitters = list(_splitters(loader))
        self.splits = [(type(each).__name__, shares) for each, shares in splitters]
        samplers = [
            each for each, _ in splitters if hasattr(each, "set_epoch") and hasattr(each, "num_replicas")
        ]
        self.sampler = weakref.ref(samplers[-1]) if samplers else lambda: None
        self.sites["sampler"] = _sites.get(id(samplers[-1]), "") if samplers else ""
        self.digests: list[str] = []  # of its first batches
        self.steps = 0  # in this pass
        self.order: object = None
        self.is_noted = False


class _Inputs:
    """The checksums of what one model has got in its first training steps, each with that of the batch."""

    def __init__(self) -> None:
        self.count = 0
        self.digests: list[tuple[str, str]] = []


# The lines that made each sampler, and the first loader of each dataset. Neither need be hashable.
_sites: "dict[int, str]" = {}
# For each sampler whose epoch has never been set, the orders in which it has given its data to training.
_trained_orders: "dict[int, list[object]]" = {}
_loaders: "dict[int, _Loader]" = {}
_by_iterator: "weakref.WeakKeyDictionary[Any, _Loader]" = weakref.WeakKeyDictionary()
_inputs: "weakref.WeakKeyDictionary[Any, _Inputs]" = weakref.WeakKeyDictionary()
_loaders_seen = 0
_batches_to_observe = 0  # only the first of each pass tell anything
_has_model_parallelism = False
# The loader of the latest batch, until a step follows it; and that batch's checksum, until a model gets it.
unstepped: "_Loader | None" = None
_unfed: "tuple[_Loader, str] | None" = None


# Where loaders and samplers are made, which may be before there is a world


def adapt_loader(module: Any) -> None:
    """The constructor sets this property. It is not wrapped itself, since libraries inspect its code."""

    def note_site(loader: Any) -> None:
        key = id(_innermost_dataset(loader))
        # A trainer makes the loader anew, with its own sampler.
        if key not in _sites or call_sites.is_called_by_the_script(sys._getframe()):
            _remember(key)

    context = module.DataLoader.multiprocessing_context
    module.DataLoader.multiprocessing_context = context.setter(_followed_by(note_site, context.fset))


def adapt_sampler(module: Any) -> None:
    def note_site(sampler: Any) -> None:
        _trained_orders[id(sampler)] = []
        _remember(id(sampler))

    kind = module.DistributedSampler
    kind.__init__ = _followed_by(note_site, kind.__init__)
    kind.set_epoch = _followed_by(lambda sampler: _trained_orders.pop(id(sampler), None), kind.set_epoch)


def _followed_by(note: "Callable[[Any], object]", method: Any) -> Any:
    @functools.wraps(method)
    def noted(self: Any, *arguments: Any, **options: Any) -> None:
        method(self, *arguments, **options)
        if _detector.is_on:
            with _detector:
                note(self)

    vars(noted)["__signature__"] = inspect.signature(method)  # `getfullargspec` does not follow a wrapper
    return noted


def _remember(key: int) -> None:
    _sites.pop(key, None)
    _sites[key] = observations.caller()
    if len(_sites) > _MAX_SITES:
        _trained_orders.pop(oldest := next(iter(_sites)), None)
        del _sites[oldest]


def _attributes(value: Any) -> "dict[str, Any]":
    """Reads no property, since that would run the script's code."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _innermost_dataset(loader: Any) -> Any:
    dataset = _attributes(loader).get("dataset")
    return _attributes(dataset)["dataset"] if type(dataset).__name__ in _SPLITTERS else dataset


def _splitters(loader: Any) -> "Iterator[tuple[Any, int]]":
    """Yields the parts of a loader that split the data by rank, with their shares, outermost first."""
    parts = [loader]
    for part in parts:
        attributes = _attributes(part)
        counts = (attributes.get(_SPLITTERS.get(kind.__name__, "")) for kind in type(part).__mro__)
        if shares := next((count for count in counts if type(count) is int and count > 1), 0):
            yield part, shares
        inner = (attributes[name] for name in _PARTS if attributes.get(name) is not None)
        parts += [each for each in inner if not any(each is p for p in parts)][: _MAX_LAYERS - len(parts)]


def _first_line_of_reading(dataset: Any) -> str:
    method = getattr(type(dataset), "__iter__", None) or getattr(type(dataset), "__getitem__", None)
    code = getattr(method, "__code__", None)
    if not (code and call_sites.is_user_file(code.co_filename)):
        return ""
    lines = (line for _, line in dis.findlinestarts(code) if line and line > code.co_firstlineno)
    return f"{code.co_filename}:{min(lines, default=code.co_firstlineno)}"


# Batches


def install(torch: Any) -> None:
    if not _detector.is_on:
        return
    iterator = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
    next_batch = iterator.__next__

    @functools.wraps(next_batch)
    def __next__(self: Any) -> Any:
        batch = next_batch(self)
        if (_batches_to_observe or self._num_yielded == 1) and recorder.current and _detector.is_on:
            with _detector:
                _on_batch(self, batch)
        return batch

    iterator.__next__ = dynamo.hidden(torch, __next__)
    for module, name in _LOADERS.items():
        import_hooks.adapt_after_import(module, functools.partial(_follow_iterators, torch, name))
    for module, entry in _FORWARD_PASSES.items():
        import_hooks.adapt_after_import(module, functools.partial(_follow_forward_passes, torch, entry))


def _follow_iterators(torch: Any, name: str, module: Any) -> None:
    """The iterator's constructor is not wrapped, since its warnings name its caller."""
    get_iterator = getattr(module, name)._get_iterator

    @functools.wraps(get_iterator)
    def _get_iterator(self: Any) -> Any:
        _on_iterator(iterator := get_iterator(self), self)
        return iterator

    getattr(module, name)._get_iterator = dynamo.hidden(torch, _get_iterator)


def _on_iterator(iterator: Any, loader: Any) -> None:
    global _loaders_seen, _batches_to_observe
    _batches_to_observe = 2 * _MAX_WORKERS
    if not (recorder.current and _detector.is_on):
        return
    with _detector:
        if (key := id(loader)) not in _loaders and _loaders_seen < _MAX_LOADERS:
            _loaders[key], _loaders_seen = _Loader(loader), _loaders_seen + 1
            weakref.finalize(loader, _loaders.pop, key)
        if key in _loaders:
            _by_iterator[iterator] = _loaders[key]


def _on_batch(iterator: Any, batch: Any) -> None:
    global unstepped, _unfed, _batches_to_observe
    _batches_to_observe = (2 * _MAX_WORKERS if iterator._num_yielded == 1 else _batches_to_observe) - 1
    unstepped = loader = _by_iterator.get(iterator)
    _unfed = None
    if not (loader and (world := groups.current_world())):
        return
    if iterator._num_yielded == 1:
        loader.steps = 0
        _on_pass(world, loader)
    wanted = max(4 * _BATCHES, 2 * min(loader.workers, _MAX_WORKERS) if loader.is_stream else 0)
    if len(loader.digests) < wanted and not (loader.is_synthetic or observations.are_skipped(_BATCH_CODES)):
        with fingerprints.unseen():
            tensors = [each for each in fingerprints.tensors_within(batch) if each.is_cpu]
            loader.digests.append(fingerprints.digest_now(tensors))
        _unfed = loader, loader.digests[-1]
        if loader.is_stream and loader.workers > 1 and len(loader.digests) == iterator._num_yielded:
            _note_if_workers_repeat(world, loader)


def _note_if_workers_repeat(world: recorder.World, loader: _Loader) -> None:
    """Workers take turns, so each round is one batch over and over if they all read the whole stream."""
    count, digests = loader.workers, loader.digests
    if digests == digests[:1] * count + digests[-1:] * count and digests[0] != digests[-1]:
        observations.note("workers", world, subject="", value=str(count), sites=loader.sites)


def _on_pass(world: recorder.World, loader: _Loader) -> None:
    sampler = _attributes(loader.sampler())
    plain = sys.modules["torch.utils.data.distributed"].DistributedSampler.__iter__
    is_plain = getattr(type(loader.sampler()), "__iter__", None) is plain
    loader.order = (sampler["seed"], sampler["epoch"]) if is_plain and sampler["shuffle"] else None
    if loader.is_noted:
        return
    loader.is_noted = True
    shares = functools.reduce(int.__mul__, (count for _, count in loader.splits), 1)
    if len(loader.splits) > 1 and shares > world.size:
        facts = {
            "splits": " and ".join(name for name, _ in loader.splits[::-1]),
            "world_size": str(world.size),
        }
        observations.note("splits", world, subject="", value=str(shares), sites=loader.sites, facts=facts)
    elif is_plain and sampler["num_replicas"] <= world.size:
        facts = {name: str(sampler[name]) for name in ("rank", "num_replicas")}
        facts.update(
            seed=str(sampler["seed"]) if sampler["shuffle"] else "", length=str(len(sampler["dataset"]))
        )
        subject = observations.identify(loader.sites["sampler"].rpartition("/")[2], facts["num_replicas"])
        observations.note("sampler", world, subject=subject, sites=loader.sites, facts=facts)


def note_training() -> None:
    """Counts a step for the loader that gave the latest batch."""
    global unstepped
    loader, unstepped = unstepped, None
    if not loader:
        return
    loader.steps += 1
    if loader.steps == _STEPS_OF_TRAINING and loader.order:
        with _detector:
            orders = _trained_orders.get(id(loader.sampler()))
            if orders is not None and len(orders) < 2:
                orders.append(loader.order)
                if orders == [loader.order] * 2 and (world := groups.current_world()):
                    observations.note("epoch", world, subject="", sites=loader.sites)


# What a model gets. Ranks may rightly read the same batch, and then each take a part of it.


def note_model_parallelism(*_: object) -> None:
    """Ranks that exchange activations may share a batch on purpose, and split it inside the model."""
    global _has_model_parallelism
    _has_model_parallelism = True


def _follow_forward_passes(torch: Any, entry: "_ForwardPass", module: Any) -> None:
    def on_forward(arguments: Any, options: Any) -> None:
        if (unstepped or _unfed or fingerprints.unfinished) and torch.is_grad_enabled():
            _on_forward(arguments[0], entry.peers, (arguments[entry.first_argument :], options))

    owner = getattr(module, entry.owner) if entry.owner else module
    if function := getattr(owner, entry.function, None):
        setattr(owner, entry.function, dynamo.preceded_by(torch, on_forward, function))


def _on_forward(model: Any, peers_of: "Callable[[Any], Any]", given: Any) -> None:
    global _unfed
    if not (recorder.current and _detector.is_on):
        return
    with _detector:
        fingerprints.finish_those_ready()
        if not _attributes(model).get("training", True):
            _unfed = None
            return
        note_training()
        inputs = _inputs.setdefault(model, _Inputs())
        if not _unfed or inputs.count >= _BATCHES or fingerprints.is_capturing():
            return
        (loader, of_batch), _unfed = _unfed, None
        with fingerprints.unseen():
            tensors, peers = fingerprints.tensors_within(given), peers_of(model)
            if tensors and len(peers) > 1:
                inputs.count += 1
                fingerprints.take(tensors, functools.partial(_on_inputs, inputs, loader, of_batch, peers))


def _on_inputs(inputs: _Inputs, loader: _Loader, of_batch: str, peers: Any, results: Any) -> None:
    inputs.digests.append((of_batch, observations.checksum([digest for digest, _ in results])))
    vary = all(len(set(each)) >= _BATCHES - 1 for each in zip(*inputs.digests))  # noqa: B905
    if (
        len(inputs.digests) == _BATCHES
        and vary
        and not _has_model_parallelism
        and (world := groups.current_world())
    ):
        facts = {"loader": "stream" if loader.is_stream else "split" if loader.splits else "whole"}
        facts["share"] = str(_attributes(loader.sampler()).get("rank"))
        facts["local_rank"] = import_hooks.AT_START.get("LOCAL_RANK", str(world.rank))
        fields = {"subject": observations.identify("inputs", peers), "sites": loader.sites, "facts": facts}
        observations.note("batches", world, peers, value=observations.checksum(inputs.digests), **fields)


def _ranks_of(group: Any) -> "list[int]":
    distributed = sys.modules["torch.distributed"]
    return list(distributed.get_process_group_ranks(group)) if groups.is_of_the_job(group) else []


def _wrapper_peers(wrapper: Any) -> "list[int]":
    return _ranks_of(wrapper.process_group)


def _fsdp2_peers(root: Any) -> "list[int]":
    for state in map(vars, (root, *root._state_ctx.all_states)):
        for group in filter(None, state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]):
            mesh = group.mesh_info.mesh
            is_shared = any(map(_SHARES_BATCHES.search, mesh.mesh_dim_names or ()))
            return [] if is_shared else list(mesh.mesh.flatten().tolist())
    return []


class _ForwardPass(NamedTuple):
    """The function that begins a forward pass. `peers` finds the data-parallel ranks from its `self`."""

    owner: str
    function: str
    first_argument: int  # where the model's own arguments begin
    peers: "Callable[[Any], Any]"


_FSDP2 = _ForwardPass("FSDPState", "_root_pre_forward", 2, _fsdp2_peers)
_FORWARD_PASSES = {
    "torch.nn.parallel.distributed": _ForwardPass(
        "DistributedDataParallel", "_pre_forward", 1, _wrapper_peers
    ),
    "torch.distributed.fsdp.fully_sharded_data_parallel": _ForwardPass(
        "", "_root_pre_forward", 2, _wrapper_peers
    ),
    "torch.distributed.fsdp._fully_shard._fsdp_state": _FSDP2,
    "torch.distributed._composable.fsdp._fsdp_state": _FSDP2,
    "deepspeed.runtime.engine": _ForwardPass(
        "DeepSpeedEngine", "_forward_prologue", 1, lambda engine: _ranks_of(engine.data_parallel_group)
    ),
}
