"""The rehearsed peaks as the memory check's phases, with the device's overhead and a verdict."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rankrun.core.snapshots import Excerpt
from rankrun.diagnose.activity import short
from rankrun.rehearsal.request import Request
from rankrun.rehearsal.trace import Peak, Trace
from rankrun_preflight.memory.device import Device
from rankrun_preflight.memory.fit import Phase, Verdict
from rankrun_preflight.memory.terms import Terms
from rankrun_preflight.memory.text import bars, gib, phase_table

# Kernels' workspaces are not seen, and a GPU's kernel may keep a little more or less than its stand-in.
_BELOW, _ABOVE = 0.05, 0.10
_ADAPTS = re.compile(r"OutOfMemoryError|out of memory|find_executable_batch_size|auto_find_batch_size")


@dataclass(frozen=True)
class Fitting:
    """Of the fullest rank. `doubt` says why a peak that is too large would not refuse the job."""

    rank: int
    phases: list[Phase]
    peaks: dict[str, Peak]
    reserved: int
    verdict: Verdict
    doubt: str

    @property
    def worst(self) -> Phase:
        return max(self.phases, key=lambda phase: phase.expected)

    @property
    def peak(self) -> Peak:
        return self.peaks[self.worst.name]


def fit(request: Request, traces: Sequence[Trace]) -> Fitting | None:
    """None if nothing was ever put on the device."""
    fullest = max(traces, key=lambda each: max((peak.total for peak in each.peaks.values()), default=0))
    if not any(peak.total for peak in fullest.peaks.values()):
        return None
    device = request.device
    groups = sum(">" not in name for name in fullest.members)  # the others are channels from rank to rank
    runtime = device.runtime_bytes + device.group_bytes * groups
    phases = [_phase(name, peak, fullest, runtime) for name, peak in fullest.peaks.items() if peak.total]
    verdict: Verdict = "uncertain"
    if all(peak.exact for peak in fullest.peaks.values()) and not fullest.out_of_memory:
        verdict = "fits"  # its own compiler has taken every program
    elif max(phase.high or 0 for phase in phases) <= device.usable_bytes:
        verdict = "fits"
    elif max(phase.low for phase in phases) > device.most_bytes and not _ADAPTS.search(request.source):
        verdict = "will-not-fit"
    return Fitting(fullest.rank, phases, fullest.peaks, fullest.reserved, verdict, _doubt(request, fullest))


def _phase(name: str, peak: Peak, trace: Trace, runtime: int) -> Phase:
    terms = Terms(**peak.terms)
    if peak.exact:
        return Phase(name, terms.state, peak.total, peak.total, terms, 0)
    if name in trace.certain_peaks:
        certain = Terms(**trace.certain_peaks[name].terms)
    else:  # it was first seen after a branch, which took no weights away
        loaded = (each.terms.get("weights", 0) for each in trace.certain_peaks.values())
        certain = Terms(weights=min(terms.weights, max(loaded, default=0)))
    if trace.of("spread"):
        low = 0
    elif peak.method != "tensors" or trace.of("lighter"):
        # Another compiler's temporaries, or eager ones in place of compiled, say little of the real ones.
        low = certain.state
    else:
        low = certain.state + int((1 - _BELOW) * (certain.total - certain.state))
    high = terms.state + int((1 + _ABOVE) * (terms.total - terms.state)) + runtime
    return Phase(name, low, terms.total + runtime, high, terms, runtime)


def _doubt(request: Request, trace: Trace) -> str:
    if _ADAPTS.search(request.source):
        return "the script may adapt when memory runs out"
    if branches := trace.of("branch"):
        return f"the peak may depend on the imaginary value at {next(iter(branches))}"
    return next(iter(trace.of("caught") | trace.of("spread") | trace.of("lighter")), "")


# The rehearsed peaks as paragraphs: each phase, the worst one's bars, and the lines that hold the most.

_WORTH_A_CHART = 10 << 20
_MAX_WIDTH = 120


def overview(fitting: Fitting, device: Device) -> list[str]:
    is_worth_it = fitting.peak.total >= _WORTH_A_CHART
    return ["\n".join(phase_table(fitting.phases, device.noun))] if is_worth_it else []


def at_the_peak(
    fitting: Fitting, device: Device, excerpt: Callable[[str], Excerpt], fill: str = "#"
) -> list[str]:
    if fitting.peak.total < _WORTH_A_CHART:
        return []
    return ["\n".join(lines) for lines in (_bars(fitting, device, fill), _holders(fitting, excerpt)) if lines]


def _bars(fitting: Fitting, device: Device, fill: str) -> list[str]:
    source = "" if fitting.peak.method == "tensors" else f", by {fitting.peak.method}"
    lines = [f"At the peak of {fitting.worst.name}, on rank {fitting.rank}{source}:"]
    lines += bars(fitting.worst, device.usable_bytes, device.name, fill)
    if fitting.reserved and device.kind == "gpu":
        reserved = gib(fitting.reserved)
        lines.append(
            f"With the blocks that it caches and can give back, PyTorch would reserve {reserved} GiB."
        )
    return lines


def _holders(fitting: Fitting, excerpt: Callable[[str], Excerpt]) -> list[str]:
    peak = fitting.peak
    width = max((len(short(site)) for site in peak.holders), default=0)
    rows = [
        f"{gib(size):>9}  {short(site):<{width}}  {excerpt(site).text}"[:_MAX_WIDTH]
        for site, size in peak.holders.items()
        if size > max(peak.total / 100, _WORTH_A_CHART / 2)
    ]
    return ["GiB held, by the line that made it:", *rows] if rows else []
