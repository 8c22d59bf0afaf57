"""What to change. Every suggestion is estimated again before it is made."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any, NamedTuple

from rankrun_preflight.memory.estimates.holding import at_rest, fullest_stages, gradient_bytes
from rankrun_preflight.memory.fit import Fit
from rankrun_preflight.memory.layout import LayoutError, validate_layout

# The single changes that could help a job, each with what it costs the user.

MAX_STAGES = 32
# The settings that decide where state lies and how large it is.
LAYOUT = ("tp", "pp", "cp", "ep", "zero", "shard_size", "precision", "quantization", "offload", "optimizer")


class Move(NamedTuple):
    """`disruption` ranks it: 1 costs next to nothing, 4 takes work, 6 changes the results."""

    disruption: float
    field: str
    value: Any


def moves_for(fit: Fit) -> Iterator[Move]:
    setup, shape = fit.job.usual, fit.job.model.shape
    now, compiler = setup.settings, setup.framework.compiler
    assert shape is not None
    if now.micro_batch > 1:
        yield Move(1, "micro_batch", 1)
    if now.attention == "eager":
        yield Move(1, "attention", "flash")
    if now.loading != "sharded":
        yield Move(1, "loading", "sharded")
    # TP beyond one host is too slow to recommend.
    widest = min(fit.job.device.cores_per_host or 8, shape.attention.heads)
    for steps, tp in enumerate(tp for tp in _doublings(now.tp, widest) if shape.attention.heads % tp == 0):
        yield Move(3.5 + steps / 2, "tp", tp)
    if compiler != "xla":
        for steps, pp in enumerate(_doublings(now.pp, min(shape.layers, MAX_STAGES))):
            yield Move(4 + steps / 2, "pp", pp)
    for steps, ep in enumerate(_doublings(now.ep, shape.experts.count if shape.experts else 1)):
        yield Move(2 + steps / 4, "ep", ep)
    yield from _training_moves(fit) if setup.trains else _serving_moves(fit)


def _training_moves(fit: Fit) -> Iterator[Move]:
    setup = fit.job.usual
    now, compiler, on_gpu = setup.settings, setup.framework.compiler, setup.kind == "gpu"
    for stage in (1, 3):
        if now.zero < stage <= setup.framework.highest_zero and now.replicas > 1:
            yield Move(1 + stage / 4, "zero", stage)
    if now.shard_size:
        yield Move(2, "shard_size", now.replicas)
    if now.activation_checkpointing in ("none", "selective", "alternate"):
        yield Move(2, "activation_checkpointing", "full")
    if now.optimizer_step == "foreach" and not compiler:
        yield Move(1, "optimizer_step", "fused")
    if now.loss == "full" and compiler != "neuron":
        yield Move(2, "loss", "chunked" if compiler else "fused")
    if now.tp > 1 and not now.sequence_parallel:
        yield Move(1.5, "sequence_parallel", True)
    for steps, cp in enumerate(_doublings(now.cp, min(now.world_size, now.seq_len // 4096))):
        yield Move(4 + steps / 2, "cp", cp)
    if now.precision not in ("bf16", "fp16"):
        yield Move(6, "precision", "bf16")
    if on_gpu and setup.adapts and now.quantization == "none":
        yield Move(6, "quantization", "int4")
    if on_gpu and not setup.adapts and not compiler:
        if now.offload == "none":
            yield Move(7, "offload", "optimizer")
        if now.optimizer in ("adam", "adamw"):
            yield Move(6.5, "optimizer", "adam-8bit")


def _serving_moves(fit: Fit) -> Iterator[Move]:
    now = fit.job.usual.settings
    if now.max_sequences > 32:
        yield Move(1.5, "max_sequences", 32)
    if now.memory_fraction < 0.95:
        yield Move(1.5, "memory_fraction", 0.95)
    if fit.job.usual.tokens > 2048:
        yield Move(1.5, "prefill_tokens", 2048)
    if now.kv_cache != "fp8":
        yield Move(4, "kv_cache", "fp8")
    for steps in range(1, 6):
        if now.seq_len >> steps >= 2048:
            yield Move(4 + steps / 4, "seq_len", now.seq_len >> steps)
    if now.precision == "fp32":
        yield Move(4, "precision", "bf16")
    if now.quantization == "none":
        yield Move(6, "quantization", "fp8" if fit.job.device.kind == "gpu" else "int8")


def _doublings(start: int, limit: int) -> list[int]:
    return [start << steps for steps in range(1, 32) if start << steps <= limit]


WANTED = 3  # suggestions
MAX_DOUBLINGS = 12
MAX_BATCH = 4096
# For each world size, since an answer has to come in a fraction of a second.
MAX_LAYOUTS = 60
MAX_ESTIMATES = 40
_DOUBLING_DISRUPTION = 4

Change = tuple[Move, ...]


@dataclass(frozen=True)
class Suggestion:
    options: dict[str, Any]
    fit: Fit
    largest_batch: int


def largest_batch(fit: Fit, acceptable: Callable[[Fit], bool], limit: int = MAX_BATCH) -> int:
    """The largest acceptable micro-batch up to the limit; 0 if there is none."""

    def refused(size: int) -> bool:
        return not acceptable(fit.changed(micro_batch=size))

    top = 1
    while top < limit and not refused(top):
        top *= 2
    return top // 2 + bisect_left(range(top // 2 + 1, min(top, limit) + 1), True, key=refused)


def smallest_changes(fit: Fit) -> list[Suggestion]:
    """The least disruptive sets of options with which the job fits; first those that need no more cores."""
    found: list[Change] = []
    sizes_that_work = 0
    # More ranks on one host's CPUs would only divide the same memory further.
    for doublings in range(1 if fit.job.device.kind == "cpu" else MAX_DOUBLINGS + 1):
        cores = fit.job.usual.settings.world_size << doublings
        grown = (Move(_DOUBLING_DISRUPTION * doublings, "world_size", cores),) if doublings else ()
        found += [grown + change for change in _Search(fit.changed(world_size=cores)).changes()]
        sizes_that_work += bool(found)
        # The fewest cores that will do often take drastic changes, so the next size gets a hearing too.
        heard = not doublings or sizes_that_work > 1
        if sizes_that_work > 2 or (heard and len(_distinct(found)) >= WANTED):
            break
    return [_suggestion(fit, change) for change in _distinct(found)[:WANTED]]


def _distinct(changes: list[Change]) -> list[Change]:
    """In order of merit, without those that repeat a better one."""
    kept: list[Change] = []
    for change in sorted(changes, key=lambda change: ("world_size" in _options(change), _disruption(change))):
        if not any(_repeats(change, better) for better in kept):
            kept.append(change)
    return kept


def _repeats(change: Change, earlier: Change) -> bool:
    """Whether it only adds to the earlier one, or has the same options with other values."""
    return set(earlier) <= set(change) or _options(earlier).keys() == _options(change).keys()


def _suggestion(fit: Fit, change: Change) -> Suggestion:
    options = _options(change)
    batch = largest_batch(fit.changed(**options), lambda other: other.comfortable)
    if "micro_batch" in options:
        options["micro_batch"] = min(batch, fit.job.usual.settings.micro_batch)
    return Suggestion(options, fit.changed(**options), batch)


class _Search:
    """At one world size: each layout under which the state fits, with the least that the rest then needs."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._moves = sorted(moves_for(fit), key=lambda move: move.disruption)
        self._for_layout = [move for move in self._moves if move.field in LAYOUT]
        self._for_the_rest = [move for move in self._moves if move.field not in LAYOUT]
        self._estimated: dict[frozenset[Move], bool] = {}

    def changes(self) -> Iterator[Change]:
        # A pipeline saves no activations, and takes cores that context parallelism could use.
        orders = (self._for_layout, [move for move in self._for_layout if move.field != "pp"])
        utmost = next(filter(self._can_fit, (self._furthest((), moves) for moves in orders)), None)
        if utmost is None:
            return
        worked: list[Change] = []
        for layout in [*self._layouts(), utmost]:
            if len(worked) == WANTED or (worked and len(self._estimated) > MAX_ESTIMATES):
                return
            repeats = any(_repeats(layout, earlier) for earlier in worked if earlier)
            if not repeats and self._can_fit(layout):
                worked.append(layout)
                whole = self._furthest(layout, self._for_the_rest)
                rest = whole[len(layout) :]
                yield self._pared(whole, whole if layout is utmost else rest)
                if len(worked) == 1:  # and the same, with the batch kept if that is possible
                    batch = tuple(move for move in rest if move.field == "micro_batch")
                    yield self._pared(whole, batch, whole)

    def _can_fit(self, layout: Change) -> bool:
        return self._state_fits(layout) and self._fits(self._furthest(layout, self._for_the_rest))

    def _layouts(self) -> list[Change]:
        sets = (moves for count in range(4) for moves in combinations(self._for_layout, count))
        layouts = sorted((moves for moves in sets if len(_options(moves)) == len(moves)), key=_disruption)
        return list(islice(filter(self._divides_the_cores, layouts), MAX_LAYOUTS))

    def _divides_the_cores(self, layout: Change) -> bool:
        now = self._fit.job.usual.settings
        degrees = {"tp": now.tp, "pp": now.pp, "cp": now.cp} | _options(layout)
        return bool(now.world_size % (degrees["tp"] * degrees["pp"] * degrees["cp"]) == 0)

    def _furthest(self, change: Change, moves: list[Move]) -> Change:
        """With each option at the last of its values that is possible."""
        for field in dict.fromkeys(move.field for move in moves):
            values = (move for move in reversed(moves) if move.field == field)
            change += next(((move,) for move in values if self._changed((*change, move))), ())
        return change

    def _pared(self, change: Change, *rounds: Change) -> Change:
        """With these moves dropped or made milder where it still fits, the most disruptive first."""
        for moves in rounds:
            for move in sorted(set(moves) & set(change), reverse=True):
                others = tuple(other for other in change if other != move)
                milder = [other for other in self._moves if other.field == move.field and other < move]
                choices = [others, *((*others, other) for other in milder)]
                change = next(filter(self._fits, choices), change)
        return change

    def _state_fits(self, layout: Change) -> bool:
        if (fit := self._changed(layout)) is None or fit.job.model.shape is None:
            return False
        setup, held = fit.job.usual, fullest_stages(fit.job.model.shape, fit.job.usual)[0].held
        rest = at_rest(held, setup)._replace(gradients=gradient_bytes(held, setup))
        return (rest.state if setup.trains else rest.weights) < fit.job.device.usable_bytes

    def _fits(self, change: Change) -> bool:
        if (key := frozenset(change)) not in self._estimated:
            self._estimated[key] = (fit := self._changed(change)) is not None and fit.comfortable
        return self._estimated[key]

    def _changed(self, change: Change) -> Fit | None:
        """None if no job can be laid out so."""
        fit = self._fit.changed(**_options(change))
        try:
            validate_layout(fit.job.usual.settings, fit.job.model.shape, pads_heads=True)
        except LayoutError:
            return None
        return fit


def _options(change: Change) -> dict[str, Any]:
    return {move.field: move.value for move in change}


def _disruption(change: Change) -> float:
    return sum(move.disruption for move in change)
