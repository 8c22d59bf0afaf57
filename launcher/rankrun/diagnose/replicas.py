"""Decides from their fingerprints whether replicas have drifted apart, since when, and why.

Replicas may differ in their last bits without harm, as on unlike hardware or with kernels that are not
deterministic. So a difference counts only if it is large beside how far training has moved the parameter, if
its cause is known, or if one rank leaves others that still agree bit for bit.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from rankrun.core.observations import Fingerprint, Observation
from rankrun.diagnose.observed import Observed, by_value, ranks_of, rows, warning
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_hosts, name_ranks

_SHARE_OF_MOVEMENT = 0.05
_ROUNDINGS = 8
# For a parameter that is first sampled after this step, the movement until then is not known.
_EARLY_STEP, _SHARE_OF_SIZE = 2, 0.01
# After this many steps, replicas that agree bit for bit have shown that the job is deterministic.
_DETERMINISTIC_STEPS = 3
_NAMES_SHOWN = 3
# A parameter with one of these doubts that was never equal is a rank's own, such as an expert.
_MAY_BE_OWN = ("added", "left-out")
# For each doubt of a rank: the cause, and its fix.
_CAUSES = {
    "bypassed": (
        "The forward pass never goes through the DDP wrapper, so the gradients are not averaged.",
        "call the wrapper itself, and not its .module or the model that it wraps.",
    ),
    "converted": (
        "The model was converted to another dtype or device after DDP had wrapped it. That drops the hooks "
        "which average the gradients.",
        "convert the model first, and wrap it afterwards.",
    ),
    "unfrozen": (
        "It was frozen when DDP wrapped the model, so DDP does not average its gradient.",
        "wrap the model anew after changing requires_grad.",
    ),
    "added": (
        "It was added after DDP had wrapped the model, so DDP does not average its gradient.",
        "finish building the model, with its adapters and new layers, before wrapping it.",
    ),
    "replaced": (
        "It was replaced after DDP had wrapped the model, so DDP does not average its gradient.",
        "copy new values into the parameter, or replace it before wrapping the model.",
    ),
    "left-out": (
        "The tensor-parallel plan leaves its layer out, and the ranks' copies see different inputs.",
        "with sequence parallelism, give the layer the style SequenceParallel. Otherwise, give the ranks of "
        "a tensor-parallel group the same batch.",
    ),
    "rates": (
        "The ranks have different learning rates.",
        "step the scheduler alike on all ranks. One that follows a loss needs that loss averaged first.",
    ),
    "unaveraged": (
        "DDP has issued no collective since they were last equal, so the gradients are not averaged.",
        "make sure that the loss comes from the wrapper's forward pass, and goes through backward().",
    ),
    "seeds": (
        "The ranks have different seeds, and nothing has broadcast the weights.",
        "create the model with the same seed on all ranks, and seed by rank only afterwards.",
    ),
    "start": (
        "They were made or loaded differently, and nothing has broadcast them since.",
        "initialise or load the weights on every rank, or do it on one before DDP wraps the model.",
    ),
    "unknown": (
        "Their gradients are not all averaged, or something else changes them on some ranks.",
        "look for code that changes weights, gradients or the learning rate differently by rank.",
    ),
    "JAX": (
        "JAX takes an array that is declared replicated to be equal in all processes, and does not check.",
        "give every process the same seed and the same replicated inputs, and average the gradients inside a "
        "shard_map.",
    ),
}
_ROLES = {"bypass": "The model is called at", "seed": "The seed is set at", "wrapper": "It is wrapped at"}


@dataclass
class _Parameter:
    """`equal_at` is the last sample at which its replicas were equal, and `differs_from` the first since."""

    first_sketch: tuple[float, ...]
    first_step: int
    equal_at: Observation | None = None
    differs_from: int | None = None
    large_differences: int = 0
    is_own: bool = False


@dataclass
class ReplicaHistory:
    """The samples so far of one set of parameters, on the ranks that share them."""

    _parameters: dict[str, _Parameter] = field(default_factory=dict)
    _is_reported: bool = False

    def judge(self, observed: Observed) -> Iterator[Finding]:
        """Takes the next sample."""
        by_name: dict[str, list[tuple[Observation, Fingerprint]]] = {}
        for each in observed:
            for fingerprint in each.fingerprints:
                by_name.setdefault(fingerprint.name, []).append((each, fingerprint))
        drifted = [name for name, replicas in by_name.items() if self._has_drifted(name, replicas)]
        if drifted and not self._is_reported:
            self._is_reported = True
            yield self._explain(drifted, by_name[drifted[0]])

    def _has_drifted(self, name: str, replicas: list[tuple[Observation, Fingerprint]]) -> bool:
        sample, prints = replicas[0][0], [fingerprint for _, fingerprint in replicas]
        is_new = name not in self._parameters
        parameter = self._parameters.setdefault(name, _Parameter(prints[0].sketch, sample.step))
        if len({each.digest for each in prints}) == 1:
            if len(ranks_of([each for each, _ in replicas])) > 1:
                parameter.equal_at, parameter.differs_from, parameter.large_differences = sample, None, 0
            return False
        if parameter.differs_from is None:
            parameter.differs_from = sample.step
        parameter.is_own |= is_new and prints[0].doubt in _MAY_BE_OWN
        parameter.large_differences += _is_large(prints, parameter)
        if parameter.is_own:
            return False
        if sample.facts["kind"] == "JAX":  # a single result need not be state
            return parameter.large_differences > 1
        is_explained = sample.facts["kind"] == "DDP" and prints[0].doubt
        return bool(parameter.large_differences or is_explained or _lone_rank(parameter, replicas))

    def _explain(self, names: list[str], replicas: list[tuple[Observation, Fingerprint]]) -> Finding:
        parameter, (sample, fingerprint) = self._parameters[names[0]], replicas[0]
        observed, lines = [each for each, _ in replicas], _other_names(names)
        if parameter.equal_at is None:
            since = f"from step {parameter.differs_from} on" if parameter.differs_from else "from the start"
        elif parameter.equal_at.step + 1 == parameter.differs_from:
            since = f"since step {parameter.differs_from}"
        else:
            since = f"since a step between {parameter.equal_at.step + 1} and {parameter.differs_from}"
        cause = _cause(parameter, observed, fingerprint)
        if cause == "unknown" and (lone := _lone_rank(parameter, replicas)):
            return _departure(names[0], since, lines, lone, observed)
        minority = _minority(replicas)
        who = name_ranks(ranks_of(observed))
        if minority:
            who = (
                f"{name_ranks(ranks_of(minority))} and {name_ranks(ranks_of(observed) - ranks_of(minority))}"
            )
        claim = (
            "is declared replicated" if sample.facts["kind"] == "JAX" else "must be equal on all its ranks"
        )
        headline = f"{names[0]} {claim}, but differs between {who} {since}"
        reason, fix = _CAUSES[cause]
        if cause == "rates":
            lines[:0] = rows(observed, lambda each: f"learning rate {each.facts['rates']}")
        roles = {role: words for role, words in _ROLES.items() if role != "seed" or cause in ("seeds", "JAX")}
        roles["step"] = "The step is taken at"
        return warning("replicas-differ", headline, [reason, *lines], roles, fix, minority or observed)


def _is_large(prints: list[Fingerprint], parameter: _Parameter) -> bool:
    first = prints[0]
    if not all(each.sketch for each in prints):
        return any(each.sketch for each in prints)  # only some are finite
    spread = max(math.dist(first.sketch, each.sketch) for each in prints)
    movement = math.dist(first.sketch, parameter.first_sketch) if parameter.first_sketch else 0.0
    has_unknown_past = parameter.first_step > _EARLY_STEP and parameter.equal_at is None
    share_of_size = max(_ROUNDINGS * first.epsilon, _SHARE_OF_SIZE if has_unknown_past else 0.0)
    return spread > max(_SHARE_OF_MOVEMENT * movement, share_of_size * first.size)


def _minority(replicas: list[tuple[Observation, Fingerprint]]) -> Observed:
    """The ranks that differ from an agreeing majority, if there is one."""
    digests = {id(each): fingerprint.digest for each, fingerprint in replicas}
    observed = [each for each, _ in replicas]
    largest = max(by_value(observed, lambda each: digests[id(each)]).values(), key=lambda s: len(ranks_of(s)))
    if 2 * len(ranks_of(largest)) <= len(ranks_of(observed)):
        return []
    usual = digests[id(largest[0])]
    return [each for each in observed if digests[id(each)] != usual]


def _lone_rank(parameter: _Parameter, replicas: list[tuple[Observation, Fingerprint]]) -> Observed:
    """The one rank that has left the others, in a job that had been deterministic until then."""
    was_deterministic = parameter.equal_at is not None and parameter.equal_at.step >= _DETERMINISTIC_STEPS
    is_telling = "exact" in replicas[0][0].facts or parameter.large_differences > 0
    minority = _minority(replicas) if was_deterministic and is_telling else []
    return minority if len(ranks_of(minority)) == 1 else []


def _cause(parameter: _Parameter, observed: Observed, fingerprint: Fingerprint) -> str:
    sample, equal_at = observed[0], parameter.equal_at
    if sample.facts["kind"] == "JAX":
        return "JAX" if equal_at is None or equal_at.step < _DETERMINISTIC_STEPS else "unknown"
    if parameter.differs_from == 0 or (equal_at is None and not fingerprint.doubt):
        are_seeded_apart = len({each.facts["seed"] for each in observed}) > 1
        if sample.facts["kind"] != "DDP" and are_seeded_apart:
            return "seeds"
        return "start" if parameter.differs_from == 0 else "unknown"
    if fingerprint.doubt:
        return fingerprint.doubt
    if len({each.facts["rates"] for each in observed}) > 1:
        return "rates"
    is_silent = (
        sample.facts["kind"] == "DDP" and equal_at is not None and equal_at.position == sample.position
    )
    return "unaveraged" if is_silent else "unknown"


def _other_names(names: list[str]) -> list[str]:
    if not (others := names[1:]):
        return []
    more = f" and {len(others) - _NAMES_SHOWN} more" if len(others) > _NAMES_SHOWN else ""
    return [f"Among the sampled parameters, these differ too: {', '.join(others[:_NAMES_SHOWN])}{more}."]


def _departure(name: str, since: str, lines: list[str], lone: Observed, observed: Observed) -> Finding:
    (rank,), host = ranks_of(lone), name_hosts(each.host for each in lone)
    others = name_ranks(ranks_of(observed) - {rank})
    headline = f"{name} differs on rank {rank} ({host}) {since}, while {others} still agree bit for bit"
    reason = (
        f"They were all equal until then, which points at the memory or the device of rank {rank} on {host}."
    )
    fix = f"resume from an earlier checkpoint without {host}, and test it with rankrun check --benchmark."
    if rank == 0:
        reason += " But code that runs only on rank 0, such as loading a checkpoint, would look the same."
        fix = f"look for code that changes the model on rank 0 alone. If there is none, {fix}"
    return warning("replica-departed", headline, [reason, *lines], {}, fix, lone)
