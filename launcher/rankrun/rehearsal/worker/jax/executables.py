"""What JAX is given in place of an executable. It is compiled only when something is asked of it."""

import functools
import re
from collections.abc import Callable
from typing import Any

from rankrun.inrank.compat.jax import programs
from rankrun.inrank.recorder import Call
from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.jax import compilers, devices
from rankrun.rehearsal.worker.jax.compilers import Request
from rankrun.rehearsal.worker.jax.internals import jax, xla
from rankrun.rehearsal.worker.jax.summaries import Summary, summary_of
from rankrun.rehearsal.worker.jax.traits import Traits


class Executable:
    def __init__(
        self,
        name: str,
        request: Request,
        traits: Traits,
        memory_kinds: list[str | None],
        for_tpu: Callable[[], Request],
    ) -> None:
        self.name = re.sub(r"^p?jit[(_]|\)$", "", name)
        self.request, self.traits, self._for_tpu = request, traits, for_tpu
        self._memory_kinds = memory_kinds

    @functools.cached_property
    def real(self) -> Any:
        return compilers.compiled(self.request)

    @functools.cached_property
    def summary(self) -> Summary:
        return _accepted(summary_of(self.request, lambda: self.real))

    @functools.cached_property
    def tpu_summary(self) -> Summary:
        if self.request.is_for_tpu:
            return self.summary
        request = self._for_tpu()
        return _accepted(summary_of(request, lambda: compilers.compiled(request)))

    @functools.cached_property
    def exchange(self) -> tuple[list[int], Call] | None:
        """The processes that must execute it together, if any."""
        processes = [device.process_index for device in self.request.devices]
        if len(set(processes)) == 1 or journal.role.rank not in processes:
            return None
        return programs.exchanges(self.name, self.summary.collectives, processes, journal.role.rank)

    def get_parameter_shardings(self) -> list[Any]:
        return [_parsed(each) for each in self.summary.input_shardings]

    def get_output_shardings(self) -> list[Any]:
        return [_parsed(each) for each in self.summary.output_shardings]

    def get_output_memory_kinds(self) -> list[list[str | None]]:
        return [self._memory_kinds]

    def local_devices(self) -> list[Any]:
        return list(filter(devices.is_local, self.request.devices))

    def get_compiled_memory_stats(self) -> Any:
        return self.real.get_compiled_memory_stats()

    def cost_analysis(self) -> Any:
        return self.real.cost_analysis()

    def hlo_modules(self) -> Any:
        return self.real.hlo_modules()


def _accepted(summary: Summary) -> Summary:
    if summary.refusal:
        first_paragraph = " ".join(summary.refusal.split("\n\n")[0].split())
        journal.out_of_memory(first_paragraph)
        raise jax.errors.JaxRuntimeError(first_paragraph)
    return summary


def _parsed(text: str) -> Any:
    sharding = xla.OpSharding()
    sharding.ParseFromString(bytes.fromhex(text))
    return sharding
