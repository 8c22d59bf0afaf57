"""A call of a compiled program: tells the journal, and makes up the results."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.jax import evaluation, holdings, memory, peers
from rankrun.rehearsal.worker.jax.arrays import UNKNOWN, Array, Contents, contents_of
from rankrun.rehearsal.worker.jax.executables import Executable
from rankrun.rehearsal.worker.jax.slots import Slot, bare, logical, physical
from rankrun_preflight.ranksets import format_ranks


class Execution:
    def __init__(self, unloaded: Any, donated: Sequence[bool]) -> None:
        self.name = unloaded.name
        self._unloaded, self._donated = unloaded, donated
        self._executable: Executable = unloaded.xla_executable
        self._inputs = list(map(physical, unloaded.input_avals, unloaded.input_shardings))
        self._outputs = list(map(physical, unloaded.output_avals, unloaded.output_shardings))
        traits = self._executable.traits
        self._renewed = _pair(self._inputs, self._outputs) if traits.is_step else {}
        names = unloaded.all_args_info.debug_info.arg_names or ()
        kept = [name for place, name in enumerate(names) if place in unloaded.kept_var_idx]
        state = {place: kept[place] if place < len(kept) else "" for place in self._renewed.values()}
        self._meter = memory.Meter(self._executable, self._inputs, self._outputs, donated, state)

    def __call__(self, *given: Any) -> list[Any]:
        unloaded, traits = self._unloaded, self._executable.traits
        arguments = [each for place, each in enumerate(given) if place in unloaded.kept_var_idx]
        arguments += unloaded.mut.in_mut if unloaded.mut else []
        arrays = list(map(bare, arguments))
        self._meter.report(arrays)
        values = self._results(self._meet([contents_of(each) for each in arrays]))
        lines = self._lines(arrays)
        for argument, is_donated in zip(arrays, self._donated, strict=False):
            if is_donated and isinstance(argument, Array):
                argument.delete()
        made = [
            Array.made(aval, sharding, unloaded.committed, contents, line)
            for (aval, sharding), contents, line in zip(self._outputs, values, lines, strict=True)
        ]
        if traits.is_step:
            journal.step()
        elif traits.is_a_model:
            journal.computed()
        results = list(map(logical, made, unloaded.output_avals))
        if not unloaded.mut:
            return results
        for place, result in zip(unloaded.mut.out_mut, results, strict=True):
            if place is not None:
                arguments[place]._refs._buf._replace_with(result)
        return [result for place, result in zip(unloaded.mut.out_mut, results, strict=True) if place is None]

    def _meet(self, inputs: list[Contents]) -> list[Contents]:
        """Returns the inputs as all processes agree on them."""
        is_evaluated = evaluation.is_worthwhile(self._executable.traits, inputs)
        if not (exchange := self._executable.exchange):
            return inputs
        members, call = exchange
        if len(members) < journal.role.world_size:
            journal.collective(f"processes {format_ranks(members)}", members, call)
            return [UNKNOWN if each.is_partial else each for each in inputs]
        return peers.meet(call, inputs, self._inputs, is_evaluated)

    def _results(self, inputs: list[Contents]) -> list[Contents]:
        if evaluation.is_worthwhile(self._executable.traits, inputs):
            return evaluation.evaluate(self._executable, inputs, self._inputs, self._outputs)
        starts_afresh = not any(aval.ndim and aval.dtype.kind not in "iub" for aval, _ in self._inputs)
        results = [UNKNOWN] * len(self._outputs)
        for place, (aval, _) in enumerate(self._outputs):
            # Whole numbers in a training state count its steps.
            if aval.size == 1 and aval.dtype.kind in "iu":
                before = inputs[self._renewed[place]].value if place in self._renewed else None
                count = int(not starts_afresh) if before is None else before + 1
                results[place] = Contents(numpy.full(aval.shape, count, aval.dtype))
        return results

    def _lines(self, arrays: Sequence[Any]) -> list[str]:
        """Renewed state stays with the line that first made it."""
        lines = [holdings.present_line()] * len(self._outputs)
        for output, argument in self._renewed.items():
            if holding := getattr(arrays[argument], "holding", None):
                lines[output] = holding.line
        return lines


def _pair(inputs: Sequence[Slot], outputs: Sequence[Slot]) -> dict[int, int]:
    """For each output that renews an input, that input. Like ones are taken in order."""
    waiting: defaultdict[Any, deque[int]] = defaultdict(deque)
    for place, (aval, _) in enumerate(inputs):
        waiting[aval.shape, aval.dtype].append(place)
    likes = (waiting[aval.shape, aval.dtype] for aval, _ in outputs)
    return {place: like.popleft() for place, like in enumerate(likes) if like}
