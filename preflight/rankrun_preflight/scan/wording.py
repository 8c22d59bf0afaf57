"""Writes a divergence as a compiler would: the gate, why it differs by rank, the way to the collective."""

import os
import re
from collections.abc import Callable, Sequence

from rankrun_preflight.findings import Finding, Location, Severity
from rankrun_preflight.scan.project import Unreadable
from rankrun_preflight.scan.suspects import Divergence
from rankrun_preflight.scan.values import Site

_MAX_TEXT = 90
_MAX_STEPS = 4
_SOURCES = {
    "rank": "It depends on the rank",
    "group": "It depends on the rank within a group",
    "data": "It depends on a value from the rank's own batch, which is not seen to be reduced",
    "clock": "It depends on each rank's own timing",
}
_DECIDE_ALIKE = "let all ranks decide alike: reduce or broadcast the value before you test it."
_FIXES_BY_SOURCE = {
    "data": _DECIDE_ALIKE,
    "clock": _DECIDE_ALIKE,
    "order": "sort it, by a key that leaves no ties.",
}
_FIXES = {
    "branch": "let every rank make the call, and gate only its side effects, such as logging.",
    "exit": "let all ranks leave together, or make the call before any does.",
    "loop": "give every rank the same number of rounds: pad or drop the last, or reduce the count first.",
    "handler": "let the error end the job, or let all ranks agree to skip the step with an all_reduce.",
    "order": "issue the same collectives in the same order on every rank.",
}


def word(found: Divergence, text_at: Callable[[Site], str]) -> Finding:
    event, gate = found.event, found.gate
    leads = _shortened([site for site in event.trail if site != gate.site] or event.trail)
    origin = [site for site in reversed(gate.why.trail) if site != gate.site]
    paragraphs = [("", _shortened([gate.site, gate.jump or gate.site]))]
    if gate.why.kind in _SOURCES and (origin or gate.why.kind in ("data", "clock")):
        paragraphs.append((_SOURCES[gate.why.kind] + (":" if origin else "."), _shortened(origin)))
    paragraphs.append(("The call:" if event.hunch else "The collective:", leads))
    if found.elsewhere:
        paragraphs.append(
            ("It is not resolved, but the program shards, and all ranks run it here:", [found.elsewhere])
        )
    sites = list(dict.fromkeys([gate.site, *leads, *(site for _, sites in paragraphs for site in sites)]))
    width = max(len(_place(site)) for site in sites)
    lines = [f"{_place(gate.site)}: {_headline(found, text_at)}"]
    for title, listed in paragraphs:
        if title:
            lines.append(title)
        lines += [f"  {_place(site):{width}}  {_brief(text_at(site))}" for site in listed]
    fix = _FIXES_BY_SOURCE.get(gate.why.kind, _FIXES[gate.form])
    severity: Severity = "error" if found.is_certain else "warning"
    locations = tuple(Location(_relative(site.file), site.line) for site in sites)
    return Finding(f"divergent-{gate.form}", severity, "\n".join(lines), fix, locations=locations)


def unreadable(path: str, problem: Unreadable) -> Finding:
    place = Location(_relative(path), problem.line)
    return Finding(
        "source-unreadable", "warning", f"{place}: not scanned, since {problem.reason}", locations=(place,)
    )


def _headline(found: Divergence, text_at: Callable[[Site], str]) -> str:
    event, gate = found.event, found.gate
    call = f"`{event.label}`{event.remark}" + f", which synchronises {event.when}" * bool(event.when)
    may = "" if gate.why.kind in ("rank", "group") and not event.hunch else "may "
    if gate.form == "branch":
        return f"only some ranks {may}reach {call}"
    if gate.form == "exit":
        how = re.search(r"\b(return|continue|break|raise)\b", text_at(gate.jump or gate.site))
        return f"some ranks {may}{how[1] if how else 'exit'} ahead of {call}"
    if gate.form == "loop":
        return f"ranks may run this loop a different number of times, and with it {call}"
    if gate.form == "handler":
        return f"a rank that swallows an error here skips {call}"
    if gate.why.kind == "order":
        return f"this loop follows a set's order, which may differ by rank, and issues {call}"
    return f"the two sides issue their collectives in different orders or numbers, from {call} on"


def _shortened(sites: Sequence[Site]) -> list[Site]:
    distinct = list(dict.fromkeys(sites))
    return distinct if len(distinct) <= _MAX_STEPS else [*distinct[: _MAX_STEPS - 1], distinct[-1]]


def _place(site: Site) -> str:
    return f"{_relative(site.file)}:{site.line}"


def _relative(path: str) -> str:
    return path if (relative := os.path.relpath(path)).startswith(os.pardir) else relative


def _brief(text: str) -> str:
    text = "".join(c for c in text.partition("  #")[0].strip() if c.isprintable())
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}..."
