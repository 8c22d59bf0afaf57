"""Finds signs that a job computes the wrong thing, by comparing what its ranks observe of data and identity.

diagnose/replicas.py does the same for parameters. None of this is proof, so all findings are warnings.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from rankrun.core.observations import Observation, Topic
from rankrun.core.snapshots import parse_members
from rankrun.diagnose.observed import Observed, by_value, ranks_of, rows, warning
from rankrun.diagnose.replicas import ReplicaHistory
from rankrun.inrank.rank_variables import REPLACEMENTS
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_ranks

# Not every peer has something to say, such as a pipeline stage without a loader.
_PATIENCE_SECONDS = {"variable": 1.0}
_USUAL_PATIENCE_SECONDS = 30.0
_MAX_SETS = 6
_FIXES_OF_BATCHES = {
    "whole": "give the loader a DistributedSampler, and call its set_epoch before each epoch.",
    "stream": "make the dataset yield only this rank's share of the samples or of the files.",
    "split": "give the sampler this process's global rank, or its rank in the data-parallel group.",
    "local-rank": "these ranks have the same LOCAL_RANK. Split the data by RANK instead.",
    "random": "the sampler gives them different indices, so the dataset may draw at random. "
    "Use the index in its __getitem__, or seed that generator by rank.",
    "process-local": "give each process its own share of the data, by jax.process_index().",
}


class Results:
    """Gathers the observations that belong together, and judges them once they are complete."""

    def __init__(self) -> None:
        self._waiting: dict[object, tuple[list[Observation], float]] = {}
        self._histories: dict[object, ReplicaHistory] = {}

    def judge(self, new: Iterable[Observation], now: float, is_over: bool) -> Iterator[Finding]:
        for each in new:
            earlier, _ = self._waiting.get(each.key, ([], now))
            earlier.append(each)
            self._waiting[each.key] = earlier, now
        for key, (observed, latest) in sorted(self._waiting.items(), key=lambda item: item[1][0][0].step):
            first = observed[0]
            is_complete = len(ranks_of(observed)) >= len(parse_members(first.peers))
            patience = _PATIENCE_SECONDS.get(first.topic, _USUAL_PATIENCE_SECONDS)
            if is_complete or is_over or now - latest >= patience:
                del self._waiting[key]
                observed.sort(key=lambda each: min(each.ranks))
                if first.topic == "replicas":
                    yield from self._histories.setdefault(first.series, ReplicaHistory()).judge(observed)
                else:
                    yield from _JUDGES[first.topic](observed)


def _identical_batches(observed: Observed) -> Iterator[Finding]:
    alike = [some for some in by_value(observed, lambda each: each.value).values() if _should_differ(some)]
    if not alike:
        return
    headline = f"{name_ranks(ranks_of(alike[0]))} train on identical batches"
    lines = [f"So do {name_ranks(ranks_of(some))}." for some in alike[1:_MAX_SETS]]
    lines.append(
        "They repeat each other's work, so the batch is smaller than it seems, or data is read twice."
    )
    roles = {
        "loader": "The batches come from",
        "sampler": "The sampler is made at",
        "dataset": "The data is read at",
    }
    everyone = [each for some in alike for each in some]
    yield warning(
        "batches-identical", headline, lines, roles, _FIXES_OF_BATCHES[_why_identical(alike)], everyone
    )


def _why_identical(alike: Sequence[Observed]) -> str:
    def count(fact: str, observed: Observed) -> int:
        return len({each.facts.get(fact) for each in observed})

    if count("share", alike[0]) > 1:
        return "random"
    if (
        len(alike) > 1
        and "local_rank" in alike[0][0].facts
        and all(count("local_rank", s) == 1 for s in alike)
    ):
        return "local-rank"
    return alike[0][0].facts["loader"]


def _should_differ(observed: Observed) -> bool:
    """In JAX, processes that hold the same `part` of the batch must give the same data."""
    if "part" in observed[0].facts:
        return len({each.facts["part"] for each in observed}) > 1
    return len(ranks_of(observed)) > 1


def _repeating_workers(observed: Observed) -> Iterator[Finding]:
    workers = observed[0].value
    headline = f"each batch is repeated {workers} times, once by each of the DataLoader's workers"
    lines = ["Every worker has its own copy of an iterable dataset, and this one is not split between them."]
    roles = {"loader": "The loader is made at", "dataset": "The data is read at"}
    fix = "split the data by torch.utils.data.get_worker_info() in the dataset's __iter__."
    yield warning("batches-repeated", headline, lines, roles, fix, observed)


def _differing_samplers(observed: Observed) -> Iterator[Finding]:
    """Separate groups may each have their own seed and data, as long as each group is complete."""
    shares = int(observed[0].facts["num_replicas"])
    variants = by_value(observed, lambda each: (each.facts["seed"], each.facts["length"]))
    if len(variants) < 2 or all(len({e.facts["rank"] for e in some}) == shares for some in variants.values()):
        return
    if len({each.facts["length"] for each in observed}) > 1:
        fact, headline = "length", "the ranks give their DistributedSampler datasets of different lengths"
        effect = (
            "Each takes a share of its own dataset, so samples are lost, and the ranks' epochs may end apart."
        )
        fix = "give every rank the whole dataset, or leave the sampler out if it is already split."
    else:
        fact, headline = "seed", "the ranks give their DistributedSampler different seeds"
        effect = (
            "Each takes a share of another order, so in every epoch some samples repeat and others are lost."
        )
        fix = "give the sampler the same seed on all ranks."
    table = rows(observed, lambda each: f"{fact} {each.facts[fact]}")
    roles = {"sampler": "The sampler is made at", "loader": "The loader is made at"}
    yield warning("samplers-differ", headline, [*table, "", effect], roles, fix, observed)


def _unset_epoch(observed: Observed) -> Iterator[Finding]:
    headline = "a second epoch has the batches of the first in the same order, since set_epoch was not called"
    lines = ["A DistributedSampler shuffles by its seed and its epoch, and each rank keeps the same share."]
    roles = {"sampler": "The sampler is made at", "loader": "The loader is made at"}
    fix = "call sampler.set_epoch(epoch) before each epoch."
    yield warning("sampler-epoch-unset", headline, lines, roles, fix, observed)


def _split_twice(observed: Observed) -> Iterator[Finding]:
    shares, facts = int(observed[0].value), observed[0].facts
    lost = 1 - int(facts["world_size"]) / shares
    headline = f"the data is split by rank twice, so {lost:.0%} of each epoch is never read"
    lines = [f"{facts['splits']} each take a share, which makes {shares} for {facts['world_size']} ranks."]
    roles = {"sampler": "The sampler is made at", "loader": "The loader is made at"}
    fix = "split it once: leave out your own split, or keep the loader away from accelerator.prepare."
    yield warning("data-split-twice", headline, lines, roles, fix, observed)


def _differing_metrics(observed: Observed) -> Iterator[Finding]:
    names = sorted(
        by_value(observed, lambda each: each.value).values(), key=lambda some: -len(ranks_of(some))
    )
    if len(names) < 2:
        return
    usual, odd = names[0][0], names[1][0]
    headline = f"ranks combine the metric {odd.value!r} with the metric {usual.value!r}"
    table = rows(observed, lambda each: repr(each.value))
    lines = [*table, "", "Collectives pair up by their order and not by name, so both results are wrong."]
    fix = "reduce the same metrics in the same order on every rank, also where a rank has no value for one."
    at_fault = [each for some in names[1:] for each in some]
    yield warning("metric-names-differ", headline, lines, {"metric": "It is reported at"}, fix, at_fault)


def _shared_variable(observed: Observed) -> Iterator[Finding]:
    name = observed[0].subject
    headline = f"the script takes its rank from {name}, which is equal in several ranks"
    lines = [
        f"It numbers the scheduler's tasks, and is wrong on {name_ranks(ranks_of(observed))}. "
        "Several ranks may write the same files, use the same device or read the same data."
    ]
    fix = f"read {REPLACEMENTS[name]} first."
    yield warning("rank-variable-shared", headline, lines, {"read": "It is read at"}, fix, observed)


_JUDGES: dict[Topic, Callable[[Observed], Iterator[Finding]]] = {
    "batches": _identical_batches,
    "workers": _repeating_workers,
    "sampler": _differing_samplers,
    "epoch": _unset_epoch,
    "splits": _split_twice,
    "metric": _differing_metrics,
    "variable": _shared_variable,
}
