"""Turns a compiler's figures and the live arrays into the peaks of a device."""

import functools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.jax import compilers, devices, holdings
from rankrun.rehearsal.worker.jax.executables import Executable
from rankrun.rehearsal.worker.jax.slots import Slot

_OUTSIDE = "eager code"
_COUNTED = "the sizes of the live arrays"
_OPTIMIZER = re.compile(
    r"(?:\b|_)(?:opt|optimizer|optimiser|mu|nu|momentum|moments?|adam)(?:\b|_)", re.IGNORECASE
)
_HOLDERS_TOLD = 8
# Live arrays get a phase of their own once they add this much to a program's figure.
_NOTABLE = 0.01

_peaks: Counter[str] = Counter()


class Meter:
    """For one program. `state` gives the name of each argument that it renews."""

    def __init__(
        self,
        executable: Executable,
        inputs: Sequence[Slot],
        outputs: Sequence[Slot],
        donated: Sequence[bool],
        state: Mapping[int, str],
    ) -> None:
        self._executable, self._state = executable, state
        self._shapes = [aval.shape for aval, _ in inputs]
        self._taken = [holdings.shard_bytes(*slot) for slot in inputs]
        self._given = sum(holdings.shard_bytes(*slot) for slot in outputs)
        self._reused = sum(size for size, is_donated in zip(self._taken, donated, strict=False) if is_donated)
        self._device = next(filter(devices.is_the_targets, executable.local_devices()), None)

    def report(self, arguments: Sequence[Any]) -> None:
        if self._device is None:
            return
        traits = self._executable.traits
        if traits.is_eager or (traits.is_small and not (traits.is_step or traits.is_a_model)):
            needed = sum(self._taken) + self._given - self._reused
            if needed > journal.role.usable_bytes and compilers.has_tpu_compiler():
                _ = self._executable.tpu_summary  # for its refusal
            _report_live(self._device, max(self._given - self._reused, 0))
            return
        name = traits.title or self._executable.name
        terms, method, is_exact = self._figure
        held = {id(each.holding): each.holding for each in arguments if getattr(each, "holding", None)}
        holders: Counter[str] = Counter()
        for holding in held.values():
            holders[holding.line] += holding.size
        others = holdings.on(self._device) - holders
        holders[holdings.present_line()] += max(terms.total() - holders.total(), 0)
        _report(name, terms, holders, method, is_exact)
        if others.total() > _NOTABLE * terms.total():
            with_others = terms + Counter(buffers=others.total())
            _report(
                f"{name} and other live arrays", with_others, holders + others, f"{method}, and {_COUNTED}"
            )

    @functools.cached_property
    def _figure(self) -> tuple[Counter[str], str, bool]:
        executable = self._executable
        sizes, is_exact = executable.summary.sizes, executable.request.is_for_tpu
        # What is far from the limit is not worth the TPU compiler's time.
        if not is_exact and compilers.has_tpu_compiler() and _total(sizes) > journal.role.usable_bytes / 2:
            sizes, is_exact = executable.tpu_summary.sizes, True
        terms = Counter(activations=sizes["temp"])
        for place, name in self._state.items():
            terms["optimizer" if _OPTIMIZER.search(name) else "weights"] += self._taken[place]
        if not terms["optimizer"] and (copies := self._copies_of_each_weight()) in (2, 3, 4):
            terms["optimizer"] = terms["weights"] - terms["weights"] // copies
            terms["weights"] //= copies
        rest = sizes["argument"] - terms["weights"] - terms["optimizer"]
        terms["activations" if self._state else "weights"] += rest
        terms["buffers"] += sizes["output"] - sizes["alias"]
        if min(terms.values()) < 0:  # the compiler packs small types tighter than we count them
            terms = Counter(weights=_total(sizes) - sizes["temp"], activations=sizes["temp"])
        return +terms, _method(is_exact), is_exact

    def _copies_of_each_weight(self) -> int:
        """Where arguments have no telling names, an optimizer shows in that every shape is repeated."""
        shapes = Counter(self._shapes[place] for place in self._state)
        return math.gcd(*(count for shape, count in shapes.items() if len(shape) > 1))


def report_outside_programs(array: Any) -> None:
    if device := next(filter(devices.is_the_targets, array.sharding._addressable_device_assignment), None):
        _report_live(device, 0)


def _total(sizes: Mapping[str, int]) -> int:
    return sizes["argument"] + sizes["output"] + sizes["temp"] - sizes["alias"]


def _method(is_exact: bool) -> str:
    if is_exact:
        return f"the TPU compiler for {compilers.topology()}"
    if journal.role.kind == "tpu" and (reason := compilers.why_no_tpu_compiler()):
        return f"the CPU compiler ({reason})"
    return "the CPU compiler"


def _report_live(device: Any, coming: int) -> None:
    holders = holdings.on(device)
    if holders.total() + coming > _peaks[_OUTSIDE]:
        holders[holdings.present_line()] += coming
        _report(_OUTSIDE, Counter(buffers=holders.total()), holders, _COUNTED)


def _report(
    phase: str, terms: Counter[str], holders: Counter[str], method: str, is_exact: bool = False
) -> None:
    if terms.total() > _peaks[phase]:
        _peaks[phase] = terms.total()
        named = {line: size for line, size in holders.most_common(_HOLDERS_TOLD) if line and size}
        journal.peak(phase, terms, named, method, is_exact)
