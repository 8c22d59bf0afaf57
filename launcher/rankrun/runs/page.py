"""Writes one self-contained HTML page about a run: its findings, a timeline of collectives, and stacks."""

import heapq
import html
import json
import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

from rankrun._version import __version__
from rankrun.core.codec import decode
from rankrun.core.files import write_output
from rankrun.core.status_view import Frame, Lane, StatusView, Step
from rankrun.runs.layout import ReportSummary
from rankrun.runs.text import (
    all_ranks,
    at_fault_first,
    count,
    duration,
    ending,
    format_time,
    place,
    printable,
    size,
    who,
)
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_hosts, name_ranks

_MAX_OPEN_CARDS = 8
_MAX_LANES_NAMED = 3
_MAX_LIBRARY_FRAMES_IN_A_ROW = 3

_MAX_COLUMNS = 24
_MAX_COLUMNS_AFTER_DIVERGENCE = 2
_MANY_LANES = 12
_LEGEND = {
    "issued": "called",
    "waiting": "waiting in it",
    "parted": "the ranks disagree",
    "absent": "not called, while others wait",
}
_TONES = {"ok": "good", "unknown": "", "pass": "good", "warn": "warning", "fail": "error"}
_MAX_LOCATIONS = 4


class Markup(str):
    """HTML that was built here. Any other string is escaped when it is put into a page."""


def tag(name: str, *children: str, **attributes: str) -> Markup:
    """Builds an element. `name` may carry classes, as in "td.step.waiting". Empty attributes are left out."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(filter(None, classes)), **attributes}
    opening = "".join(f' {key}="{_escape(value)}"' for key, value in attributes.items() if value)
    return Markup(f"<{name}{opening}>{join(*children)}</{name}>")


def join(*children: str) -> Markup:
    return Markup("".join(child if isinstance(child, Markup) else _escape(child) for child in children))


def _escape(text: str) -> str:
    return html.escape(printable(text))


def stacks(lanes: Sequence[Lane]) -> Markup:
    """Builds a card for each distinct stack, with the ranks that share it."""
    sharing: dict[tuple[bool, tuple[Frame, ...]], list[Lane]] = {}
    for lane in lanes:
        if lane.stack:
            sharing.setdefault((lane.odd, lane.stack), []).append(lane)
    if not sharing:
        return Markup()
    cards = [_card(alike, number < _MAX_OPEN_CARDS) for number, alike in enumerate(sharing.values())]
    return join(
        tag("h2", "Stacks"),
        tag("p.aside", "Ranks with the same stack are merged. The innermost call is last."),
        tag("div.stacks", *cards),
    )


def _card(lanes: Sequence[Lane], is_open: bool) -> Markup:
    if len(lanes) <= _MAX_LANES_NAMED:
        names = [
            tag("span", tag("b", who(lane.ranks)), " ", tag("span.aside", lane.hosts), " ", lane.doing)
            for lane in lanes
        ]
    else:
        names = [tag("span", tag("b", who(all_ranks(lanes))))]
    return tag(
        "details.card.odd" if lanes[0].odd else "details.card",
        tag("summary", *names),
        *_frames(lanes[0].stack),
        open="open" if is_open else "",
    )


def _frames(stack: Sequence[Frame]) -> list[Markup]:
    parts = []
    for own, run in groupby(stack[:-1], lambda frame: frame.own):
        rows = [_frame(frame) for frame in run]
        if not own and len(rows) > _MAX_LIBRARY_FRAMES_IN_A_ROW:
            rows = [tag("details.folded", tag("summary", count(len(rows), "library frame")), *rows)]
        parts += rows
    return [*parts, _frame(stack[-1])]


def _frame(frame: Frame) -> Markup:
    return tag(
        "div.frame.own" if frame.own else "div.frame.library",
        tag("span", place(frame), " in ", tag("b", frame.function), title=frame.file),
        tag("code", frame.text.strip()) if frame.text else "",
    )


# Each lane's step, by the lane's index.
Column = dict[int, Step]
_Key = tuple[str, int]


def align(lanes: Sequence[Lane]) -> list[Column]:
    """Lines up the lanes' collectives in columns, earliest first.

    Groups that have no lane in common share a column. Otherwise 64 groups would form a staircase.
    """
    collectives: dict[_Key, Column] = defaultdict(dict)
    for index, lane in enumerate(lanes):
        for step in lane.steps:
            collectives[step.group, step.position][index] = step
    columns: dict[int, Column] = defaultdict(dict)
    filled: Counter[int | str] = Counter()  # how far from the right each lane and each group has come
    for key in _latest_first(lanes, collectives):
        tracks: list[int | str] = [key[0], *collectives[key]]
        depth = 1 + max(filled[track] for track in tracks)
        for track in tracks:
            filled[track] = depth
        columns[depth].update(collectives[key])
    return [columns[depth] for depth in sorted(columns, reverse=True)]


def _latest_first(lanes: Sequence[Lane], collectives: dict[_Key, Column]) -> Iterator[_Key]:
    """Orders collectives as each lane and each group does.

    Where lanes contradict each other, time decides.
    """
    pairs = {(a, b) for a, b in pairwise(sorted(collectives)) if a[0] == b[0]}
    for lane in lanes:
        pairs.update(pairwise((step.group, step.position) for step in lane.steps))
    earlier: dict[_Key, list[_Key]] = defaultdict(list)
    later_ones = Counter(first for first, _ in pairs)
    for first, second in pairs:
        earlier[second].append(first)
    left = {
        key: (min(step.seconds_ago for step in steps.values()), -key[1], key)
        for key, steps in collectives.items()
    }
    ready = sorted(age for key, age in left.items() if not later_ones[key])
    while left:
        key = (heapq.heappop(ready) if ready else min(left.values()))[-1]
        del left[key]
        yield key
        for first in earlier[key]:
            later_ones[first] -= 1
            if not later_ones[first] and first in left:
                heapq.heappush(ready, left[first])


def timeline(lanes: Sequence[Lane]) -> Markup:
    """Builds the table with a row for each lane and a column for each collective."""
    columns = align(lanes)
    divergence = next((column for column in columns if _has(column, "parted")), None)
    end = columns.index(divergence) + 1 + _MAX_COLUMNS_AFTER_DIVERGENCE if divergence else len(columns)
    shown = columns[:end][-_MAX_COLUMNS:]
    head = tag("tr", tag("th.lane", "ranks"), *(_heading(column, column is divergence) for column in shown))
    rows = [_row(index, lane, shown, divergence) for index, lane in enumerate(lanes)]
    table = tag(
        "table.dense" if len(lanes) > _MANY_LANES else "table", tag("thead", head), tag("tbody", *rows)
    )
    notes = ["Time runs to the right. Hover over a collective for its details."]
    if len(shown) < len(columns):
        notes.append(f"Not shown: {count(len(columns) - len(shown), 'more column')}.")
    return join(
        tag("h2", "Timeline"),
        tag("p.aside", " ".join(notes) if columns else "No collectives were recorded."),
        tag("div.timeline", table, tabindex="0"),
        _legend() if columns else "",
    )


def _has(column: Column, state: str) -> bool:
    return any(step.state == state for step in column.values())


def _heading(column: Column, is_divergence: bool) -> Markup:
    names = sorted({f"{step.group} #{step.position}" for step in column.values()})
    return tag(
        "th.divergence" if is_divergence else "th",
        tag("b", "divergence point") if is_divergence else "",
        names[0] if len(names) == 1 else f"{len(names)} groups",
        scope="col",
    )


def _row(index: int, lane: Lane, columns: Sequence[Column], divergence: Column | None) -> Markup:
    label = tag(
        "th.lane",
        tag("div", tag("b", who(lane.ranks)), " ", tag("span.aside", lane.hosts)),
        tag("div.doing", lane.doing),
        scope="row",
        title=f"{who(lane.ranks)} ({lane.hosts}) {lane.doing}",
    )
    reached = {step.group: step.position for step in lane.steps}
    cells = []
    for column in columns:
        if index in column:
            content = _step(column[index])
        else:
            awaited = [step for step in column.values() if step.state != "issued"]
            # Only a lane's own steps show which groups it belongs to.
            behind = any(reached.get(step.group, step.position) < step.position for step in awaited)
            behind = behind or (bool(awaited) and lane.odd and not lane.steps)
            content = tag("div.step.absent", "not called") if behind else Markup()
        cells.append(tag("td.divergence" if column is divergence else "td", content))
    return tag("tr.odd" if lane.odd else "tr", label, *cells)


def _step(step: Step) -> Markup:
    age = duration(step.seconds_ago)
    facts = [f"{step.operation}, #{step.position} of {step.group}", step.detail, step.site]
    lines = [tag("b", step.operation), tag("span", step.detail), tag("span", step.site)]
    if step.state == "waiting":
        lines.append(tag("span.age", f"waiting for {age}"))
    return tag(
        f"div.step.{step.state}", *lines, title="\n".join(filter(None, [*facts, f"called {age} earlier"]))
    )


def _legend() -> Markup:
    keys = [tag("li", tag(f"i.{state}"), meaning) for state, meaning in _LEGEND.items()]
    return tag("ul.legend", *keys, tag("li", tag("i.culprit"), "at fault, or holding up the others"))


_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def write_page(
    path: str | os.PathLike[str], report_json: dict[str, Any], status_view: StatusView | None, title: str
) -> None:
    """Writes the page for a report. Raises OSError."""
    # A report that has not been through a file holds tuples, but the decoder expects lists.
    text = _page(
        decode(ReportSummary, json.loads(json.dumps(report_json))),
        report_json.get("state"),
        status_view,
        title,
    )
    write_output(os.fspath(path), text)


def _page(report: ReportSummary, state: object, status_view: StatusView | None, title: str) -> str:
    label = str(state) if state in ("live", "dead") else ending(report)
    tone = "" if state == "live" else _TONES.get(label, "error")
    facts = [f"run {report.run.id}", size(report.run)] if report.run else []
    header = tag(
        "header",
        tag("p", tag(f"span.outcome.{tone}", label), *(tag("span.aside", fact) for fact in facts)),
        tag("h1", title),
        tag("ul.checks", *(_check(name, report) for name in report.checks)) if report.checks else "",
    )
    findings = [_finding(finding) for finding in report.findings] or [
        tag("p.aside", "There are no findings.")
    ]
    taken = (
        f"The ranks are shown as they were at {format_time(status_view.taken)}. "
        if status_view and status_view.lanes
        else ""
    )
    footer = tag("footer.aside", f"{taken}Written by rankrun {__version__}.")
    head = tag("head", _HEAD, tag("title", f"{label}: {title}"), tag("style", Markup(_STYLE)))
    body = tag("body", header, tag("main", *findings, _status_view(status_view)), footer)
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _check(name: str, report: ReportSummary) -> Markup:
    status = report.checks[name]
    note = report.check_notes.get(name, "")
    return tag("li", f"{name} ", tag(f"b.{_TONES.get(status, '')}", status), title=note)


def _finding(finding: Finding) -> Markup:
    headline, _, details = finding.message.partition("\n")
    facts = [
        name_ranks(finding.ranks) if finding.ranks else "",
        name_hosts(finding.hosts),
        *map(str, finding.locations[:_MAX_LOCATIONS]),
    ]
    return tag(
        f"section.finding.{finding.severity}",
        tag("p.facts", tag("b", finding.severity), *(tag("code", f) for f in [finding.code, *facts] if f)),
        tag("h2", headline),
        tag("pre", textwrap.dedent(details).strip("\n")) if details.strip() else "",
        tag("p.fix", tag("b", "Fix: "), finding.fix) if finding.fix else "",
    )


def _status_view(status_view: StatusView | None) -> Markup:
    if not status_view or not status_view.lanes:
        return tag("p.aside", "There is no record of where the ranks were, so there is no timeline or stack.")
    lanes = at_fault_first(status_view.lanes)
    slowest = tag("p.slowest", tag("b", "Straggler: "), status_view.slowest) if status_view.slowest else ""
    return join(slowest, timeline(lanes), stacks(lanes))


_STYLE = """
:root {
  color-scheme: light dark;
  --page: #f6f7f9; --card: #fff; --ink: #1b2029; --faint: #606a79; --rule: #dce0e7; --code: #f1f3f6;
  --red: #c0262d; --red-wash: #fdeeee; --amber: #8a5700; --amber-wash: #fff3d3; --amber-rule: #dba524;
  --green: #17743a; --blue-wash: #e9f0fb; --blue-rule: #bccfee;
  --mono: ui-monospace, SFMono-Regular, Menlo, Consolas, "DejaVu Sans Mono", monospace;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #101319; --card: #191d25; --ink: #e3e7ee; --faint: #97a1b1; --rule: #2e3542; --code: #11141b;
    --red: #ff8585; --red-wash: #331d22; --amber: #f0c05a; --amber-wash: #352b13; --amber-rule: #9c7823;
    --green: #62cf88; --blue-wash: #1d293d; --blue-rule: #344a6e;
  }
}
* { box-sizing: border-box; }
body {
  max-width: 1360px; margin: 0 auto; padding: 28px clamp(12px, 3vw, 32px);
  background: var(--page); color: var(--ink); font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere;
}
h1 { margin: 10px 0 8px; font: 600 20px/1.3 var(--mono); }
h2 { margin: 32px 0 2px; font-size: 18px; }
p { margin: 0 0 10px; }
ul {
  display: flex; flex-wrap: wrap; gap: 4px 20px; margin: 0; padding: 0; list-style: none; font-size: 13px;
}
pre, code, .frame { font: 13px/1.5 var(--mono); }
summary { cursor: pointer; }
header { margin-bottom: 20px; }
header p, .facts { display: flex; flex-wrap: wrap; gap: 4px 14px; align-items: baseline; margin: 0; }
footer { margin-top: 32px; }
.aside, .checks, .legend { color: var(--faint); font-size: 13px; font-weight: 400; }
.good { --tone: var(--green); }
.warning { --tone: var(--amber); }
.error { --tone: var(--red); }
.checks b, .facts b { color: var(--tone, var(--faint)); }
.outcome {
  padding: 2px 12px; border-radius: 99px; font-weight: 700;
  background: var(--tone, var(--faint)); color: var(--card);
}

.finding, .card, .timeline, .slowest {
  border: 1px solid var(--rule); border-radius: 8px; background: var(--card);
}
.finding, .slowest { margin-bottom: 12px; padding: 14px 18px; }
.finding { border-left: 4px solid var(--tone); }
.slowest { border-left: 4px solid var(--amber); }
.finding h2 { margin: 4px 0 0; font-size: 17px; }
.finding pre {
  margin: 10px 0 0; padding: 10px 14px; border-radius: 6px; background: var(--code); overflow: auto;
}
.facts b { font-size: 12px; letter-spacing: .05em; text-transform: uppercase; }
.facts code { color: var(--faint); }
.fix { margin: 10px 0 0; white-space: pre-wrap; }

/* Reversed, so that a wide table opens scrolled to its end, where the divergence point is. */
.timeline {
  display: flex; flex-direction: row-reverse; align-items: start;
  max-height: min(80vh, 640px); overflow: auto;
}
table { flex: 1 0 auto; border-spacing: 0; overflow-wrap: normal; }
th, td { padding: 6px 4px; border-bottom: 1px solid var(--rule); background: var(--card); text-align: left; }
tbody tr:last-child > * { border-bottom: 0; }
th:last-child, td:last-child { padding-right: 10px; }
thead th {
  position: sticky; top: 0; z-index: 2; padding-left: 12px; vertical-align: bottom;
  color: var(--faint); font: 12px/1.4 var(--mono); white-space: nowrap;
}
thead b {
  display: block; color: var(--red); font: 700 12px system-ui, sans-serif; text-transform: uppercase;
}
.lane {
  position: sticky; left: 0; z-index: 1; width: 270px; padding: 6px 14px; border-right: 1px solid var(--rule);
}
thead .lane { z-index: 3; }
.lane div { min-width: min(240px, 28vw); overflow-wrap: anywhere; }
.doing { font-size: 13px; font-weight: 400; }
tr.odd > *, .card.odd > summary, .culprit { background: var(--red-wash); }
tr.odd .lane, .card.odd > summary, .culprit { box-shadow: inset 4px 0 var(--red); }
tr.odd .lane b, .card.odd > summary b { color: var(--red); }
th.divergence, td.divergence { padding-inline: 10px; border-inline: 2px solid var(--red); }
.step { padding: 4px 8px; border-radius: 5px; font: 11px/1.4 var(--mono); white-space: nowrap; }
.step b, .step span {
  display: block; min-width: 100%; max-width: 44ch; overflow: hidden; text-overflow: ellipsis;
}
.step b { font-size: 12px; }
.step.issued span { max-width: 17ch; color: var(--faint); }
.issued { border: 1px solid var(--blue-rule); background: var(--blue-wash); }
.waiting { border: 1px solid var(--amber-rule); border-left-width: 5px; background: var(--amber-wash); }
.age { color: var(--amber); font-weight: 700; }
.parted { border: 2px solid var(--red); background: var(--red-wash); }
.odd .parted { background: var(--red); color: var(--card); }
.absent { border: 1px dashed var(--faint); color: var(--faint); text-align: center; }
.odd .absent { border-color: var(--red); color: var(--red); font-weight: 700; }
.dense tbody th, .dense td { padding-block: 3px; line-height: 1.25; }
.dense .step { padding-block: 2px; }
.dense .issued span, .dense tr:not(.odd) .waiting span { display: none; }
.dense .issued b { font-weight: 400; }
.legend { margin-top: 10px; }
.legend i {
  display: inline-block; width: 22px; height: 13px; margin-right: 6px;
  border-radius: 3px; vertical-align: -2px;
}

.stacks { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(520px, 100%), 1fr)); gap: 12px; }
.card { align-self: start; overflow: hidden; }
.card > summary { padding: 10px 14px; }
.card > summary > span + span { display: block; margin-left: 1.1em; }
.card[open] { padding-bottom: 8px; }
.card[open] > summary { margin-bottom: 8px; border-bottom: 1px solid var(--rule); }
.frame, .folded > summary { padding: 3px 14px; }
.frame code { display: block; margin-left: 2ch; white-space: pre-wrap; }
.own code { padding: 2px 8px; border-radius: 4px; background: var(--blue-wash); }
.library, .library code, .folded > summary { color: var(--faint); font: 12px/1.5 var(--mono); }
.library b { font-weight: 400; }
@media print { .timeline { max-height: none; } * { print-color-adjust: exact; } }
"""
