"""Works out a device's memory peaks from the compiler's figures and the live arrays."""

import functools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rankrun.rehearsal.worker import recorder
from rankrun.rehearsal.worker.jax.arrays import ShardedAval, bytes_on, current_line, shard_bytes
from rankrun.rehearsal.worker.jax.compilation import (
    Executable,
    has_tpu_compiler,
    topology_name,
    why_no_tpu_compiler,
)
from rankrun.rehearsal.worker.jax.devices import is_target_device

_EAGER_PHASE = "eager code"
_LIVE_ARRAYS_METHOD = "the sizes of the live arrays"
_OPTIMIZER_NAME = re.compile(
    r"(?:\b|_)(?:opt|optimizer|optimiser|mu|nu|momentum|moments?|adam)(?:\b|_)", re.IGNORECASE
)
_MAX_REPORTED_LINES = 8
# Other live arrays get a phase of their own once they add this fraction to a program's figure.
_MIN_LIVE_FRACTION = 0.01

_peaks: Counter[str] = Counter()


class Meter:
    """Reports the memory of one program. `state` names the arguments that it updates, by position."""

    def __init__(
        self,
        executable: Executable,
        inputs: Sequence[ShardedAval],
        outputs: Sequence[ShardedAval],
        donated: Sequence[bool],
        state: Mapping[int, str],
    ) -> None:
        self._executable, self._state = executable, state
        self._shapes = [aval.shape for aval, _ in inputs]
        self._input_bytes = [shard_bytes(*each) for each in inputs]
        self._output_bytes = sum(shard_bytes(*each) for each in outputs)
        self._donated_bytes = sum(
            size for size, is_donated in zip(self._input_bytes, donated, strict=False) if is_donated
        )
        self._device = next(filter(is_target_device, executable.local_devices()), None)

    def report(self, arguments: Sequence[Any]) -> None:
        if self._device is None:
            return
        traits = self._executable.traits
        if traits.is_eager or (traits.is_small and not (traits.is_step or traits.is_model)):
            needed = sum(self._input_bytes) + self._output_bytes - self._donated_bytes
            if needed > recorder.config.usable_bytes and has_tpu_compiler():
                _ = self._executable.tpu_summary  # raises the compiler's OOM error
            _report_live(self._device, max(self._output_bytes - self._donated_bytes, 0))
            return
        name = traits.title or self._executable.name
        terms, method, is_exact = self._compiler_figure
        allocations = {
            id(each.allocation): each.allocation for each in arguments if getattr(each, "allocation", None)
        }
        bytes_by_line: Counter[str] = Counter()
        for allocation in allocations.values():
            bytes_by_line[allocation.line] += allocation.size
        others = bytes_on(self._device) - bytes_by_line
        bytes_by_line[current_line()] += max(terms.total() - bytes_by_line.total(), 0)
        _report(name, terms, bytes_by_line, method, is_exact)
        if others.total() > _MIN_LIVE_FRACTION * terms.total():
            with_others = terms + Counter(buffers=others.total())
            _report(
                f"{name} and other live arrays",
                with_others,
                bytes_by_line + others,
                f"{method}, and {_LIVE_ARRAYS_METHOD}",
            )

    @functools.cached_property
    def _compiler_figure(self) -> tuple[Counter[str], str, bool]:
        """The terms of the compiler's figure, which compiler gave it, and whether it is exact."""
        executable = self._executable
        sizes, is_exact = executable.summary.sizes, executable.request.is_for_tpu
        # The TPU compiler is slow, so it is not used for a program that is far below the limit.
        if not is_exact and has_tpu_compiler() and _total(sizes) > recorder.config.usable_bytes / 2:
            sizes, is_exact = executable.tpu_summary.sizes, True
        terms = Counter(activations=sizes["temp"])
        for position, name in self._state.items():
            terms["optimizer" if _OPTIMIZER_NAME.search(name) else "weights"] += self._input_bytes[position]
        if not terms["optimizer"] and (copies := self._copies_of_each_weight()) in (2, 3, 4):
            terms["optimizer"] = terms["weights"] - terms["weights"] // copies
            terms["weights"] //= copies
        rest = sizes["argument"] - terms["weights"] - terms["optimizer"]
        terms["activations" if self._state else "weights"] += rest
        terms["buffers"] += sizes["output"] - sizes["alias"]
        if min(terms.values()) < 0:  # the compiler packs small types more tightly than we count them
            terms = Counter(weights=_total(sizes) - sizes["temp"], activations=sizes["temp"])
        return +terms, _method(is_exact), is_exact

    def _copies_of_each_weight(self) -> int:
        """Finds optimizer state that argument names do not reveal, since it repeats each weight's shape."""
        shapes = Counter(self._shapes[position] for position in self._state)
        return math.gcd(*(count for shape, count in shapes.items() if len(shape) > 1))


def report_outside_programs(array: Any) -> None:
    if device := next(filter(is_target_device, array.sharding._addressable_device_assignment), None):
        _report_live(device, 0)


def _total(sizes: Mapping[str, int]) -> int:
    return sizes["argument"] + sizes["output"] + sizes["temp"] - sizes["alias"]


def _method(is_exact: bool) -> str:
    if is_exact:
        return f"the TPU compiler for {topology_name()}"
    if recorder.config.kind == "tpu" and (reason := why_no_tpu_compiler()):
        return f"the CPU compiler ({reason})"
    return "the CPU compiler"


def _report_live(device: Any, new_bytes: int) -> None:
    bytes_by_line = bytes_on(device)
    if bytes_by_line.total() + new_bytes > _peaks[_EAGER_PHASE]:
        bytes_by_line[current_line()] += new_bytes
        _report(_EAGER_PHASE, Counter(buffers=bytes_by_line.total()), bytes_by_line, _LIVE_ARRAYS_METHOD)


def _report(
    phase: str, terms: Counter[str], bytes_by_line: Counter[str], method: str, is_exact: bool = False
) -> None:
    if terms.total() > _peaks[phase]:
        _peaks[phase] = terms.total()
        named = {line: size for line, size in bytes_by_line.most_common(_MAX_REPORTED_LINES) if line and size}
        recorder.peak(phase, terms, named, method, is_exact)
