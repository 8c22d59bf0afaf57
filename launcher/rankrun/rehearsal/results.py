"""What a rehearsal has shown, as check results, as text and as JSON."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from rankrun.core.snapshots import Excerpt
from rankrun.diagnose.activity import locations, short
from rankrun.rehearsal import memory as charts
from rankrun.rehearsal import symmetry
from rankrun.rehearsal.memory import Fitting, fit
from rankrun.rehearsal.request import Request
from rankrun.rehearsal.runner import Performance
from rankrun.rehearsal.trace import Cut, Trace
from rankrun.watch.source import Sources
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.memory.text import gib
from rankrun_preflight.ranksets import name_ranks
from rankrun_preflight.redaction import Redactor

# How a rehearsal has differed from a real run, a sentence for each way.

_LISTED = 4
_SITE = re.compile(r"/\S*/([^/\s]+:\d+)")


def remarks_on(performance: Performance, excerpt: Callable[[str], Excerpt]) -> Iterator[str]:
    def said(kind: str) -> list[str]:
        return list(dict.fromkeys(text for each in performance.traces for text in each.of(kind)))

    yield from map(_about, _first_cuts(performance.traces)[:_LISTED])
    for site in filter(None, said("branch")[:_LISTED]):
        yield (
            f"The script branched on an imaginary value at {short(site)}, so what follows is less certain: "
            f"{excerpt(site).text}"
        )
    if paths := _outermost(said("diverted")):
        more = f" and {len(paths) - _LISTED} more" if len(paths) > _LISTED else ""
        yield f"Writes were diverted, and are gone: {', '.join(paths[:_LISTED])}{more}."
    if performance.left_out:
        yield f"Not rehearsed, although they play other parts: {name_ranks(performance.left_out)}."
    for text in (
        *said("spread"),
        *said("lighter"),
        *said("note"),
        *map(with_short_sites, said("caught")[:1]),
    ):
        yield f"Note: {text}."
    if stopped := performance.first_to_stop:
        yield f"Not reached: all that follows {short(stopped.site[0]) if stopped.site else 'that point'}."


def with_short_sites(text: str) -> str:
    return _SITE.sub(r"\1", text)


def _first_cuts(traces: list[Trace]) -> list[Cut]:
    """One for each loop, however often and on however many ranks it was cut."""
    by_site: dict[str, Cut] = {}
    for trace in traces:
        for cut in trace.cuts:
            by_site.setdefault(cut.site, cut)
    return list(by_site.values())


def _about(cut: Cut) -> str:
    whole = f" of its {cut.of}" if cut.of else ""
    turns = "turn" if (cut.of or cut.made) == 1 else "turns"
    return f"The loop at {short(cut.site)} was cut to {cut.made}{whole} {turns}."


def _outermost(paths: list[str]) -> list[str]:
    outermost = (path for path in paths if os.path.dirname(path) not in paths)
    return [path.removeprefix(os.path.join(os.getcwd(), "")) for path in outermost]


_SMALLER = (
    "use a smaller batch, activation checkpointing, or more sharding; rankrun memory can search for a layout."
)


class Review:
    def __init__(self, request: Request, performance: Performance) -> None:
        self._request, self._performance, self._traces = request, performance, performance.traces
        self._scrub = Redactor(request.environment, request.command.arguments).scrub
        self._excerpt = Sources(self._scrub).excerpt
        self._fitting = fit(request, self._traces)

    @cached_property
    def checks(self) -> tuple[CheckResult, CheckResult]:
        return self._symmetry(), self._memory()

    def text(self, fill: str = "#") -> str:
        """The charts, what was not as in a real run, and the verdicts."""
        request = self._request
        ranks = name_ranks(each.rank for each in self._traces)
        target = f"{request.world_size} on {request.device_name}"
        paragraphs = [f"Rehearsed {ranks} of {target} in {self._performance.seconds:.0f} s."]
        if fitting := self._fitting:
            paragraphs += charts.overview(fitting, self._request.device)
            paragraphs += charts.at_the_peak(fitting, request.device, self._excerpt, fill)
        if self._remarks:
            paragraphs.append("\n".join(self._remarks))
        for result in self.checks:
            for finding in result.findings:
                headline = replace(finding, message=finding.message.partition("\n")[0])
                # A memory finding's details would only repeat the charts.
                paragraphs.append((headline if result.name == "memory" else finding).render())
            if not result.findings:
                paragraphs.append(f"{result.name} {result.status}: {result.note}")
        return "\n\n".join(paragraphs)

    def to_json(self) -> dict[str, Any]:
        fitting, traces = self._fitting, self._traces
        memory = fitting and {
            "verdict": fitting.verdict,
            "rank": fitting.rank,
            "peak": fitting.worst.terms.total,
            "reserved": fitting.reserved or None,
            "method": fitting.peak.method,
            "phases": [
                asdict(phase) | {"terms": phase.terms._asdict(), "lines": fitting.peaks[phase.name].holders}
                for phase in fitting.phases
            ],
        }
        return {
            "device": asdict(self._request.device),
            "world_size": self._request.world_size,
            "seconds": round(self._performance.seconds, 1),
            "ram": self._performance.most_bytes,
            "memory": memory,
            "remarks": self._remarks,
            "ranks": [
                {
                    "rank": each.rank,
                    "steps": each.steps,
                    "collectives": each.collectives,
                    "stopped": self._why_stopped(each) or None,
                    "imaginary_branches": list(each.of("branch")),
                }
                for each in traces
            ],
        }

    @cached_property
    def _remarks(self) -> list[str]:
        return [self._scrub(remark) for remark in remarks_on(self._performance, self._excerpt)]

    @cached_property
    def _gap(self) -> str:
        """Why the script may not have shown all that it does."""
        if not (stopped := self._performance.first_to_stop):
            return self._shown(next((each.unanswered for each in self._traces if each.unanswered), ""))
        if stopped.cuts and stopped.reason.startswith("raised"):
            return f"{self._why_stopped(stopped)} (a loop had been cut short, which may be why)"
        return self._why_stopped(stopped)

    def _shown(self, text: str) -> str:
        return self._scrub(with_short_sites(text))

    def _why_stopped(self, trace: Trace) -> str:
        if not trace.reason:
            return ""
        place = f" at {short(trace.site[0])}" if trace.site else ""
        verb, colon, detail = trace.reason.partition(": ")
        return self._scrub(f"rank {trace.rank} {verb}{place}{colon}{detail}")

    def _less_certain(self) -> str:
        sites = [site for each in self._traces for site in each.of("branch") if site]
        return f"; less certain after {short(sites[0])}" if sites else ""

    def _symmetry(self) -> CheckResult:
        per_host = self._request.ranks_per_host
        hosts = {each.rank: f"host{each.rank // per_host}" for each in self._traces}
        if parting := symmetry.first_parting(self._traces):
            if (finding := symmetry.explain(parting, hosts, self._excerpt)) is None:
                return CheckResult.unchecked("symmetry", "the ranks run programs of different names")
            if doubt := self._shown(symmetry.doubt_about(parting, self._excerpt)):
                message = f"{finding.message}\n\nThis is not certain: {doubt}."
                finding = replace(finding, severity="warning", message=message)
            return CheckResult.of("symmetry", [finding])
        if gap := self._gap or self._shown(symmetry.uneven_loop(self._traces)):
            return CheckResult.unchecked("symmetry", gap)
        count = self._traces[0].collectives
        if self._request.world_size == 1 or not any(each.calls for each in self._traces):
            return CheckResult.unchecked("symmetry", "no collective was issued among several ranks")
        return CheckResult.of(
            "symmetry", [], f"the ranks agree on {count} collective{'s' * (count != 1)}{self._less_certain()}"
        )

    def _memory(self) -> CheckResult:
        fitting, device = self._fitting, self._request.device
        for each in self._traces:
            if refusal := each.out_of_memory:
                message = f"the compiler for {device.name} refuses the program: {refusal.message}"
                return CheckResult.of("memory", [_shortage(each.failed_for_memory, message, refusal.site)])
        if fitting is None:
            idle = "the script put nothing on the device; if it is meant for CPUs, give --device cpu"
            return CheckResult.unchecked("memory", self._gap or idle)
        worst = fitting.worst
        note = f"{gib(worst.expected)} of {gib(device.usable_bytes)} GiB a {device.noun}, in {worst.name}"
        if fitting.verdict != "fits":
            return CheckResult.of("memory", [self._too_full(fitting, note)], note)
        if self._gap:
            return CheckResult.unchecked("memory", f"{note} so far, but {self._gap}")
        return CheckResult.of("memory", [], f"it fits, at {note}{self._less_certain()}")

    def _too_full(self, fitting: Fitting, expected: str) -> Finding:
        device = self._request.device
        if is_certain := fitting.verdict == "will-not-fit":
            least = max(phase.low for phase in fitting.phases)
            headline = (
                f"a {device.noun} needs at least {gib(least)} GiB "
                f"and {device.name} has {gib(device.most_bytes)}"
            )
        else:
            doubt = f"; but {self._shown(fitting.doubt)}" if fitting.doubt else ""
            headline = f"memory may run out: expect {expected}{doubt}"
        details = "\n\n".join(charts.at_the_peak(fitting, device, self._excerpt))
        return _shortage(is_certain, f"{headline}\n{details}", fitting.peak.holders, (fitting.rank,))


def _shortage(is_certain: bool, message: str, sites: Iterable[str], ranks: tuple[int, ...] = ()) -> Finding:
    if is_certain:
        return Finding("memory-exceeded", "error", message, _SMALLER, ranks, locations=locations(sites))
    return Finding("memory-tight", "warning", message, _SMALLER, ranks, locations=locations(sites))
