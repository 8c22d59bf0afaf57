"""One way of running a model on a device: each phase's peak as a range, and the verdict."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from .description import Description
from .estimates import xla
from .estimates.bound import least_parameters, least_peaks
from .estimates.loading import warm_up_bytes
from .estimates.overhead import reserved_bytes, runtime_bytes
from .estimates.peaks import Peak, expected_peaks, peaks_on
from .terms import Terms, fullest

Verdict = Literal["fits", "uncertain", "will-not-fit"]

# Beyond the framework's own: experts' loads vary unless shapes are compiled in, and FSDP1 fragments memory.
_ROUTING_SPREAD = 0.2
_FSDP1_SPREAD = 0.1


@dataclass(frozen=True)
class Phase:
    """Bytes on the fullest core, the runtime's among them. With only weights known, there is no `high`."""

    name: str
    low: int
    expected: int
    high: int | None
    terms: Terms
    runtime: int
    stage: int = 0


@dataclass(frozen=True)
class Fit:
    job: Description

    def changed(self, **options: Any) -> "Fit":
        return Fit(self.job.changed(**options))

    @property
    def verdict(self) -> Verdict:
        return "will-not-fit" if self.impossible else "fits" if self.comfortable else "uncertain"

    @property
    def impossible(self) -> bool:
        """A guess can save a job from refusal, but cannot cause one."""
        job = self.job
        if job.doubt or "model" in job.guessed or max(self.lows.values()) <= self.most_bytes:
            return False
        return not job.guessed or Fit(replace(job, guessed={})).impossible

    @property
    def comfortable(self) -> bool:
        return bool(self.peaks) and self.high <= self.usable_bytes

    @property
    def high(self) -> int:
        return max(map(self._high, self.peaks))

    @property
    def usable_bytes(self) -> int:
        return int(self.job.device.usable_bytes * self.job.usual.settings.memory_fraction)

    @property
    def most_bytes(self) -> int:
        return int(self.job.device.most_bytes * self.job.favourable.settings.memory_fraction)

    @cached_property
    def phases(self) -> list[Phase]:
        job = self.job
        floors = {} if self.peaks else least_peaks(job.model, job.usual)
        phases = []
        for name, low in self.lows.items():
            peak = self.peaks.get(name)
            terms = peak.terms if peak else floors[name]
            runtime = runtime_bytes(terms, job.usual, job.device)
            expected = terms.total + runtime
            high, stage = (self._high(name), peak.stage.index) if peak else (None, 0)
            phases.append(Phase(name, min(low, expected), expected, high, terms, runtime, stage))
        return phases

    @property
    def worst(self) -> Phase:
        """The phase that decides the verdict."""
        if self.impossible:
            return max(self.phases, key=lambda phase: (phase.low, phase.expected))
        return max(self.phases, key=lambda phase: phase.high or phase.expected)

    @property
    def parameters_on_core(self) -> int:
        if not self.peaks:
            return least_parameters(self.job.model, self.job.usual)[0]
        return max(peak.stage.held.own for peak in self.peaks.values())

    @property
    def reserved(self) -> int | None:
        """What nvidia-smi would show for a PyTorch job on a card with room to spare."""
        setup, shape = self.job.usual, self.job.model.shape
        if shape is None or setup.kind != "gpu" or setup.framework.compiler or not setup.trains:
            return None
        stage = self.peaks[self.worst.name].stage
        return reserved_bytes(peaks_on(stage, shape, setup), stage, setup) + self.worst.runtime

    @cached_property
    def peaks(self) -> dict[str, Peak]:
        """Empty if the model's layers are not understood."""
        shape = self.job.model.shape
        return expected_peaks(shape, self.job.usual) if shape else {}

    @cached_property
    def least(self) -> dict[str, Terms]:
        """The bound, raised to the framework's own least where the user has named one."""
        job, shape, setup = self.job, self.job.model.shape, self.job.favourable
        least = least_peaks(job.model, setup)
        if shape is None:
            return least
        # Parts that are not understood, or that need not be loaded, leave only the bound.
        if not job.preset or shape.has_two_sequences or job.model.components:
            loads = setup.settings.loading != "sharded" and not job.model.components
            own = {"load": expected_peaks(shape, setup)["load"].terms} if loads else {}
        elif setup.framework.compiler == "xla" and setup.trains:
            own = {"backward": xla.least_peak(shape, setup.settings)}
        else:
            peaks = expected_peaks(shape, setup)
            own = {name: self._lowered(peak.terms) for name, peak in peaks.items()}
            own["load"] = peaks["load"].terms
        return {name: fullest(terms, own.get(name, terms)) for name, terms in least.items()}

    @cached_property
    def lows(self) -> dict[str, int]:
        """The runtime's size is a typical one, so half of it counts, and only once the framework is known."""
        job = self.job
        lows = {}
        for name, terms in self.least.items():
            runtime = min(runtime_bytes(terms, setup, job.device) for setup in (job.favourable, job.usual))
            lows[name] = terms.total + (runtime // 2 if job.preset else 0)
        return lows

    @property
    def _spread(self) -> float:
        shape, setup = self.job.model.shape, self.job.usual
        routes = bool(shape and shape.experts) and not setup.framework.compiler
        # The margin without a preset already covers any engine.
        fragments = setup.engine == "fsdp1" and bool(setup.framework.name)
        return setup.framework.spread + _ROUTING_SPREAD * routes + _FSDP1_SPREAD * fragments

    def _lowered(self, terms: Terms) -> Terms:
        """Buffers depend on how finely the model is wrapped, and DeepSpeed's on sizes that can be set."""
        buffers = 0 if self.job.favourable.engine == "deepspeed" else terms.buffers // 2
        return _scaled(terms, 1 - self._spread)._replace(buffers=buffers)

    def _high(self, name: str) -> int:
        job, (terms, stage) = self.job, self.peaks[name]
        runtime = runtime_bytes(terms, job.usual, job.device)
        if name == "load" and job.model.shape and (block := warm_up_bytes(job.model.shape, stage, job.usual)):
            return block + terms.weights + runtime  # with no pool, the block may outlast the first weights
        return _scaled(terms, 1 if name == "load" else 1 + self._spread).total + runtime


def _scaled(terms: Terms, factor: float) -> Terms:
    """State is known to the byte, and stays as it is."""
    exact = {name: getattr(terms, name) for name in ("weights", "gradients", "optimizer", "kv_cache")}
    return terms.times(factor)._replace(**exact)
