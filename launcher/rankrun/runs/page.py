"""One self-contained HTML page about a run."""

import heapq
import html
import json
import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

from rankrun import __version__
from rankrun.core.codec import decode
from rankrun.core.files import write_output
from rankrun.core.status_view import Frame, Lane, StatusView, Step
from rankrun.runs.layout import Verdict
from rankrun.runs.page_style import STYLE
from rankrun.runs.text import (
    all_ranks,
    count,
    duration,
    ending,
    moment,
    odd_first,
    place,
    printable,
    size,
    who,
)
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_hosts, name_ranks

# Builds HTML so that text is escaped unless it was built here.


class Markup(str):
    pass


def tag(name: str, *children: str, **attributes: str) -> Markup:
    """`name` may carry classes, as in "td.step.waiting". Empty attributes are left out."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(filter(None, classes)), **attributes}
    opening = "".join(f' {key}="{_escape(value)}"' for key, value in attributes.items() if value)
    return Markup(f"<{name}{opening}>{join(*children)}</{name}>")


def join(*children: str) -> Markup:
    return Markup("".join(child if isinstance(child, Markup) else _escape(child) for child in children))


def _escape(text: str) -> str:
    return html.escape(printable(text))


# A card for each distinct stack, with the ranks that share it.

_MAX_OPEN_CARDS = 8
_MAX_LANES_NAMED = 3
_MAX_LIBRARY_FRAMES_IN_A_ROW = 3


def stacks(lanes: Sequence[Lane]) -> Markup:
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
        open="open" * is_open,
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


# Lines up the lanes' collectives in columns.

# Each lane's step, by the lane's index.
Column = dict[int, Step]
_Key = tuple[str, int]


def align(lanes: Sequence[Lane]) -> list[Column]:
    """Earliest first. Groups with no lane in common share a column, or 64 groups would make a staircase."""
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
    """In each lane's and each group's own order. Where lanes contradict each other, time decides."""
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


# The table with a row for each lane, and a column for each collective.

MAX_COLUMNS = 24
MAX_COLUMNS_AFTER_PARTING = 2
_MANY_LANES = 12
_LEGEND = {
    "issued": "issued",
    "waiting": "waiting in it",
    "parted": "the ranks disagree",
    "absent": "not issued, while others wait",
}


def timeline(lanes: Sequence[Lane]) -> Markup:
    columns = align(lanes)
    parting = next((column for column in columns if _has(column, "parted")), None)
    end = columns.index(parting) + 1 + MAX_COLUMNS_AFTER_PARTING if parting else len(columns)
    shown = columns[:end][-MAX_COLUMNS:]
    head = tag("tr", tag("th.lane", "ranks"), *(_heading(column, column is parting) for column in shown))
    rows = [_row(index, lane, shown, parting) for index, lane in enumerate(lanes)]
    table = tag(
        "table.dense" if len(lanes) > _MANY_LANES else "table", tag("thead", head), tag("tbody", *rows)
    )
    notes = ["Time runs to the right. Hover over a collective for its details."]
    if len(shown) < len(columns):
        notes.append(f"Left out: {count(len(columns) - len(shown), 'column')} further from the end.")
    return join(
        tag("h2", "Timeline"),
        tag("p.aside", " ".join(notes) if columns else "No collectives were recorded."),
        tag("div.timeline", table, tabindex="0"),
        _legend() if columns else "",
    )


def _has(column: Column, state: str) -> bool:
    return any(step.state == state for step in column.values())


def _heading(column: Column, is_parting: bool) -> Markup:
    names = sorted({f"{step.group} #{step.position}" for step in column.values()})
    return tag(
        "th.parting" if is_parting else "th",
        tag("b", "parting point") if is_parting else "",
        names[0] if len(names) == 1 else f"{len(names)} groups",
        scope="col",
    )


def _row(index: int, lane: Lane, columns: Sequence[Column], parting: Column | None) -> Markup:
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
            # Only its own steps show which groups a lane is in.
            behind = any(reached.get(step.group, step.position) < step.position for step in awaited)
            behind = behind or (bool(awaited) and lane.odd and not lane.steps)
            content = tag("div.step.absent", "not issued") if behind else Markup()
        cells.append(tag("td.parting" if column is parting else "td", content))
    return tag("tr.odd" if lane.odd else "tr", label, *cells)


def _step(step: Step) -> Markup:
    age = duration(step.seconds_ago)
    facts = [f"{step.operation}, #{step.position} of {step.group}", step.detail, step.site]
    lines = [tag("b", step.operation), tag("span", step.detail), tag("span", step.site)]
    if step.state == "waiting":
        lines.append(tag("span.age", f"waiting for {age}"))
    return tag(
        f"div.step.{step.state}", *lines, title="\n".join(filter(None, [*facts, f"issued {age} earlier"]))
    )


def _legend() -> Markup:
    keys = [tag("li", tag(f"i.{state}"), meaning) for state, meaning in _LEGEND.items()]
    return tag("ul.legend", *keys, tag("li", tag("i.culprit"), "at fault, or holding up the others"))


# The page as a whole: the verdict and findings, then the timeline and the stacks.

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_TONES = {"ok": "good", "unknown": "", "pass": "good", "warn": "warning", "fail": "error"}
_MAX_LOCATIONS = 4


def write_page(
    path: str | os.PathLike[str], report_json: dict[str, Any], status_view: StatusView | None, title: str
) -> None:
    """Raises OSError."""
    # A report that has not been through a file holds tuples, where the decoder expects lists.
    text = _page(
        decode(Verdict, json.loads(json.dumps(report_json))), report_json.get("state"), status_view, title
    )
    write_output(os.fspath(path), text)


def _page(verdict: Verdict, state: object, status_view: StatusView | None, title: str) -> str:
    label = str(state) if state in ("live", "dead") else ending(verdict)
    tone = "" if state == "live" else _TONES.get(label, "error")
    facts = [f"run {verdict.run.id}", size(verdict.run)] if verdict.run else []
    header = tag(
        "header",
        tag("p", tag(f"span.outcome.{tone}", label), *(tag("span.aside", fact) for fact in facts)),
        tag("h1", title),
        tag("ul.checks", *(_check(name, verdict) for name in verdict.checks)) if verdict.checks else "",
    )
    findings = [_finding(finding) for finding in verdict.findings] or [
        tag("p.aside", "There are no findings.")
    ]
    taken = (
        f"The ranks are shown as they were at {moment(status_view.taken)}. "
        if status_view and status_view.lanes
        else ""
    )
    footer = tag("footer.aside", f"{taken}Written by rankrun {__version__}.")
    head = tag("head", _HEAD, tag("title", f"{label}: {title}"), tag("style", Markup(STYLE)))
    body = tag("body", header, tag("main", *findings, _status_view(status_view)), footer)
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _check(name: str, verdict: Verdict) -> Markup:
    status = verdict.checks[name]
    note = verdict.check_notes.get(name, "")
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
        return tag("p.aside", "There is no record of where the ranks were, so no timeline and no stacks.")
    lanes = odd_first(status_view.lanes)
    slowest = tag("p.slowest", tag("b", "Slowest: "), status_view.slowest) if status_view.slowest else ""
    return join(slowest, timeline(lanes), stacks(lanes))


__all__ = ["write_page"]
