"""Observes the first batches of each DataLoader, and what the first training steps get from them.

A pass over a loader counts as training once steps have followed its batches: those of an optimizer, or
forward passes that will be differentiated. So evaluation may read what it likes.
"""

import dis
import functools
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ... import call_sites, import_hooks, observations, recorder
from . import dynamo, fingerprints, groups, samplers
from .samplers import attributes

_SYNTHETIC = re.compile(r"synthetic|fake|mock", re.IGNORECASE)
# This many batches are compared between ranks, and all but one of them must differ from each other.
_BATCHES = 4
_STEPS_OF_TRAINING = 2
# Only this many batches of each pass are looked at, which is two rounds of the most workers.
_OBSERVED_BATCHES = 128
_MAX_LOADERS, _MAX_SITES = 32, 256
_LOADERS = {
    "torch.utils.data.dataloader": "DataLoader",
    "torchdata.stateful_dataloader.stateful_dataloader": "StatefulDataLoader",
}
_CODES = ("batches-identical", "batches-repeated")
_detector = observations.Detector("samplers and batches are not compared", *samplers.CODES, *_CODES)


class _Loader:
    """What we know of one DataLoader. It holds none of its parts, whose release may stop worker processes."""

    def __init__(self, loader: Any) -> None:
        dataset = _innermost_dataset(loader)
        sites = {"loader": _sites.get(id(dataset), ""), "dataset": _first_line_of_reading(dataset)}
        self.sharing = samplers.Sharing(loader, sites)
        self.is_stream = loader._dataset_kind == sys.modules["torch.utils.data"]._DatasetKind.Iterable
        self.workers = loader.num_workers
        is_exempt = _SYNTHETIC.search(type(dataset).__name__) or observations.are_skipped(_CODES)
        self.wanted = 0 if is_exempt else max(4 * _BATCHES, 2 * self.workers if self.is_stream else 0)
        self.digests: list[str] = []  # of its first batches, as many as are `wanted`
        self.steps = 0  # in this pass


class _Feed:
    """The way of the latest batch from its loader into training.

    `loader` is set until a step follows the batch, and `digest` until a model gets it.
    """

    loader: "_Loader | None" = None
    digest = ""
    batches_to_observe = 0
    loaders_seen = 0
    has_model_parallelism = False


class _Inputs:
    """The checksums of what one model has got in its first training steps, each with that of the batch."""

    def __init__(self) -> None:
        self.count = 0
        self.digests: list[tuple[str, str]] = []


feed = _Feed()
# The line that made the loader of each dataset. The keys are ids, since these need not be hashable.
_sites: "dict[int, str]" = {}
_loaders: "dict[int, _Loader]" = {}
_by_iterator: "weakref.WeakKeyDictionary[Any, _Loader]" = weakref.WeakKeyDictionary()
_inputs: "weakref.WeakKeyDictionary[Any, _Inputs]" = weakref.WeakKeyDictionary()


# Where a loader is made, which may be before there is a world


def adapt(module: Any) -> None:
    """The constructor sets this property. It is not wrapped itself, since libraries inspect its code."""
    context = module.DataLoader.multiprocessing_context
    setter = samplers.followed_by(_detector, _note_site, context.fset)
    module.DataLoader.multiprocessing_context = context.setter(setter)


def _note_site(loader: Any) -> None:
    key = id(_innermost_dataset(loader))
    # A trainer makes the loader anew, with its own sampler.
    if key not in _sites or call_sites.is_called_by_the_script(sys._getframe()):
        _sites.pop(key, None)
        _sites[key] = observations.caller()
    if len(_sites) > _MAX_SITES:
        del _sites[next(iter(_sites))]


def _innermost_dataset(loader: Any) -> Any:
    dataset = attributes(loader).get("dataset")
    return attributes(dataset)["dataset"] if type(dataset).__name__ in samplers.SPLITTERS else dataset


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
        if (feed.batches_to_observe or self._num_yielded == 1) and recorder.current and _detector.is_on:
            with _detector:
                _on_batch(self, batch)
        return batch

    iterator.__next__ = dynamo.hidden(torch, __next__)
    for module, name in _LOADERS.items():
        import_hooks.adapt_after_import(module, functools.partial(_follow_iterators, torch, name))


def _follow_iterators(torch: Any, name: str, module: Any) -> None:
    """The iterator's constructor is not wrapped, since its warnings name its caller."""
    get_iterator = getattr(module, name)._get_iterator

    @functools.wraps(get_iterator)
    def _get_iterator(self: Any) -> Any:
        iterator = get_iterator(self)
        if recorder.current and _detector.is_on:
            with _detector:
                _on_iterator(iterator, self)
        return iterator

    getattr(module, name)._get_iterator = dynamo.hidden(torch, _get_iterator)


def _on_iterator(iterator: Any, loader: Any) -> None:
    feed.batches_to_observe = _OBSERVED_BATCHES
    if (key := id(loader)) not in _loaders and feed.loaders_seen < _MAX_LOADERS:
        feed.loaders_seen += 1
        _loaders[key] = _Loader(loader)
        weakref.finalize(loader, _loaders.pop, key)
    if key in _loaders:
        _by_iterator[iterator] = _loaders[key]


def _on_batch(iterator: Any, batch: Any) -> None:
    is_first = iterator._num_yielded == 1
    feed.batches_to_observe = (_OBSERVED_BATCHES if is_first else feed.batches_to_observe) - 1
    feed.loader, feed.digest = _by_iterator.get(iterator), ""
    if not ((loader := feed.loader) and (world := groups.current_world())):
        return
    if is_first:
        loader.steps = 0
        loader.sharing.on_pass(world)
    if len(loader.digests) < loader.wanted:
        with fingerprints.unseen():
            tensors = [
                t for t in fingerprints.tensors_within(batch) if t.is_cpu and fingerprints.is_readable(t)
            ]
            feed.digest = fingerprints.digest_now(tensors)
        loader.digests.append(feed.digest)
        is_first_pass = len(loader.digests) == iterator._num_yielded
        if loader.is_stream and is_first_pass and _are_two_repeated_rounds(loader.digests, loader.workers):
            observations.note(
                "workers", world, subject="", value=str(loader.workers), sites=loader.sharing.sites
            )


def _are_two_repeated_rounds(digests: "list[str]", workers: int) -> bool:
    """Workers take turns, so each round is one batch over and over if they all read the whole stream."""
    first, last = digests[0], digests[-1]
    return workers > 1 and first != last and digests == [first] * workers + [last] * workers


def note_step() -> None:
    """Counts a step for the loader that gave the latest batch."""
    loader, feed.loader = feed.loader, None
    if loader and (world := groups.current_world()):
        loader.steps += 1
        if loader.steps == _STEPS_OF_TRAINING:
            loader.sharing.on_training(world)


# What a model gets. Ranks may rightly read the same batch, and then each take a part of it.


def note_model_parallelism(*_: object) -> None:
    """Ranks that exchange activations may share a batch on purpose, and split it inside the model."""
    feed.has_model_parallelism = True


def note_forward(model: Any, given: Any, find_peers: "Callable[[], Sequence[int]]") -> None:
    """Takes a forward pass that will be differentiated, with what the model is `given`."""
    if not (recorder.current and _detector.is_on):
        return
    with _detector:
        fingerprints.finish_those_ready()
        loader, of_batch = feed.loader, feed.digest
        if not (loader and attributes(model).get("training")):
            return
        note_step()
        inputs = _inputs.setdefault(model, _Inputs())
        if not of_batch or inputs.count >= _BATCHES or fingerprints.is_capturing():
            return
        with fingerprints.unseen():
            tensors = fingerprints.tensors_within(given)
            # One that cannot be read, such as a slice, may be the rank's own part.
            if tensors and all(map(fingerprints.is_readable, tensors)) and len(peers := find_peers()) > 1:
                inputs.count += 1
                fingerprints.take(tensors, functools.partial(_on_inputs, inputs, loader, of_batch, peers))


def _on_inputs(inputs: _Inputs, loader: _Loader, of_batch: str, peers: Any, results: Any) -> None:
    inputs.digests.append((of_batch, observations.checksum([digest for digest, _ in results])))
    if len(inputs.digests) < _BATCHES or feed.has_model_parallelism or not (world := groups.current_world()):
        return
    batches, given = {batch for batch, _ in inputs.digests}, {each for _, each in inputs.digests}
    if min(len(batches), len(given)) >= _BATCHES - 1:
        facts = {
            "loader": "stream" if loader.is_stream else "split" if loader.sharing.splits else "whole",
            "share": str(loader.sharing.share),
            "local_rank": import_hooks.AT_START.get("LOCAL_RANK", str(world.rank)),
        }
        fields = {
            "subject": observations.identify("inputs", peers),
            "sites": loader.sharing.sites,
            "facts": facts,
        }
        observations.note("batches", world, peers, value=observations.checksum(inputs.digests), **fields)
