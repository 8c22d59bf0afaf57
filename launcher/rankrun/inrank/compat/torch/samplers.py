"""Observes how a DataLoader's parts share the data out between ranks, and whether its order ever changes."""

import functools
import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ... import call_sites, observations, recorder

CODES = ("samplers-differ", "sampler-epoch-unset", "data-split-twice")
_MAX_SAMPLERS, _MAX_PARTS = 256, 16
# The classes that give each rank a share of what they wrap, each with its attribute that counts the shares.
SPLITTERS = {
    "DistributedSampler": "num_replicas",
    "BatchSamplerShard": "num_processes",
    "IterableDatasetShard": "num_processes",
    "DistributedConfig": "world_size",  # of `datasets.distributed.split_dataset_by_node`
}
# The attributes through which a loader and its parts wrap each other.
_PARTS = ("batch_sampler", "sampler", "dataset", "_sampler", "_distributed")
_detector = observations.Detector("samplers are not compared", *CODES)


class _Sampler:
    """What we know of one DistributedSampler, which may outlive its loaders.

    `trained_orders` are those in which it has given its data to training, until its epoch is set.
    """

    def __init__(self, sampler: Any) -> None:
        lines = call_sites.call_site(sys._getframe())[0]
        self.site, self.reference = observations.caller(), weakref.ref(sampler)
        self.name = observations.identify([(file.rpartition("/")[2], line) for file, line in lines])
        self.trained_orders: list[object] | None = []
        self.is_noted = False


# The keys are ids, since a sampler need not be hashable.
_samplers: "dict[int, _Sampler]" = {}


def adapt(module: Any) -> None:
    def on_creation(sampler: Any) -> None:
        _samplers.pop(id(sampler), None)
        _samplers[id(sampler)] = _Sampler(sampler)
        if len(_samplers) > _MAX_SAMPLERS:
            del _samplers[next(iter(_samplers))]

    def on_set_epoch(sampler: Any) -> None:
        if known := _samplers.get(id(sampler)):
            known.trained_orders = None

    kind = module.DistributedSampler
    kind.__init__ = followed_by(_detector, on_creation, kind.__init__)
    kind.set_epoch = followed_by(_detector, on_set_epoch, kind.set_epoch)


def followed_by(detector: observations.Detector, note: "Callable[[Any], None]", method: Any) -> Any:
    @functools.wraps(method)
    def noted(self: Any, *arguments: Any, **options: Any) -> None:
        method(self, *arguments, **options)
        if detector.is_on:
            with detector:
                note(self)

    vars(noted)["__signature__"] = inspect.signature(method)  # `getfullargspec` does not follow a wrapper
    return noted


def attributes(value: Any) -> "dict[str, Any]":
    """Reads no property, since that would run the script's code."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


class Sharing:
    """How one loader splits its data by rank. `share` is the rank that its sampler was given."""

    def __init__(self, loader: Any, sites: "dict[str, str]") -> None:
        splitters = [(part, shares) for part in _parts_of(loader) if (shares := _shares_of(part)) > 1]
        self.splits = [(type(part).__name__, shares) for part, shares in reversed(splitters)]
        known = [(part, _samplers.get(id(part))) for part, _ in splitters]
        samplers = [(part, each) for part, each in known if each and each.reference() is part]
        self._sampler = samplers[-1][1] if samplers else None
        self.share = attributes(samplers[-1][0]).get("rank") if samplers else None
        self.sites = {**sites, "sampler": self._sampler.site if self._sampler else ""}
        self._is_noted = False

    def on_pass(self, world: recorder.World) -> None:
        if self._is_noted or not _detector.is_on:
            return
        self._is_noted = True
        with _detector:
            shares = math.prod(count for _, count in self.splits)
            if len(self.splits) > 1 and shares > world.size:
                facts = {
                    "splits": " and ".join(name for name, _ in self.splits),
                    "world_size": str(world.size),
                }
                observations.note(
                    "splits", world, subject="", value=str(shares), sites=self.sites, facts=facts
                )
            elif self._sampler and not self._sampler.is_noted and (state := self._state()):
                self._sampler.is_noted = True
                facts = {name: str(state[name]) for name in ("rank", "num_replicas")}
                facts.update(
                    seed=str(state["seed"]) if state["shuffle"] else "", length=str(len(state["dataset"]))
                )
                if state["num_replicas"] <= world.size:
                    subject = f"{self._sampler.name}/{state['num_replicas']}"
                    observations.note("sampler", world, subject=subject, sites=self.sites, facts=facts)

    def on_training(self, world: recorder.World) -> None:
        """Call it once for each pass that turns out to be one of training."""
        orders = self._sampler.trained_orders if self._sampler else None
        if orders is None or len(orders) > 1 or not _detector.is_on:
            return
        with _detector:
            if (state := self._state()) and state["shuffle"]:
                orders.append((state["seed"], state["epoch"]))
                if orders[1:] == orders[:1]:
                    observations.note("epoch", world, subject="", sites=self.sites)

    def _state(self) -> "dict[str, Any]":
        """The sampler's attributes, unless it is a subclass that may give them another meaning."""
        sampler = self._sampler.reference() if self._sampler else None
        plain = sys.modules["torch.utils.data.distributed"].DistributedSampler.__iter__
        return attributes(sampler) if getattr(type(sampler), "__iter__", None) is plain else {}


def _parts_of(loader: Any) -> "Iterator[Any]":
    """Yields a loader and what it wraps, outermost first."""
    queue, seen = [loader], {id(loader)}
    while queue and len(seen) < _MAX_PARTS:
        yield (part := queue.pop(0))
        for inner in map(attributes(part).get, _PARTS):
            if inner is not None and id(inner) not in seen:
                seen.add(id(inner))
                queue.append(inner)


def _shares_of(part: Any) -> int:
    names = (SPLITTERS[kind.__name__] for kind in type(part).__mro__ if kind.__name__ in SPLITTERS)
    count = attributes(part).get(next(names, ""))
    return count if type(count) is int else 1
