"""What to change. Every suggestion is estimated again before it is made."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import combinations, product

from .fit import Fit

Change = dict[str, int | str]

MAX_STAGES = 16
MAX_DOUBLINGS = 12


def largest_batch(fit: Fit, acceptable: Callable[[Fit], bool]) -> int:
    """The largest acceptable micro-batch up to the present one; 0 if there is none."""
    sizes = range(1, fit.usual.micro_batch + 1)
    return bisect_left(sizes, True, key=lambda size: not acceptable(fit.changed(micro_batch=size)))


def smallest_change(fit: Fit) -> Change | None:
    """The fewest options that make the job fit comfortably, on as few more cores as will do."""
    for doublings in range(MAX_DOUBLINGS + 1):
        grown: Change = {"world_size": fit.training.world_size << doublings} if doublings else {}
        for change in _changes(fit.changed(**grown)):
            candidate = fit.changed(**grown, **change)
            if candidate.comfortable:
                if "micro_batch" in change:
                    candidate = candidate.changed(micro_batch=fit.usual.micro_batch)
                    change["micro_batch"] = largest_batch(candidate, lambda other: other.comfortable)
                return grown | change
        if fit.device.kind == "cpu":
            break  # More ranks on this host would only divide the same memory further.
    return None


def _changes(fit: Fit) -> Iterator[Change]:
    """Fewest options first, and among those the least disruptive."""
    now = fit.usual
    stages = range(now.pp + 1, min(fit.shape.layers, MAX_STAGES) + 1)
    levers: dict[str, list[int | str]] = {
        "zero": list(range(now.zero + 1, 4)) if now.replicas > 1 else [],
        "activation_checkpointing": ["full"] if now.activation_checkpointing in ("none", "selective") else [],
        "pp": [pp for pp in stages if now.world_size % (now.tp * now.cp * pp) == 0],
        "micro_batch": [1] if now.micro_batch > 1 else [],
        "precision": ["bf16"] if now.precision not in ("bf16", "fp16") else [],
    }
    for count in range(len(levers) + 1):
        for fields in combinations(levers, count):
            for values in product(*(levers[field] for field in fields)):
                yield dict(zip(fields, values, strict=True))
