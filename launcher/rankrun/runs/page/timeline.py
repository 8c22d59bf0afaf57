"""The table with a row for each lane, and a column for each collective."""

from collections.abc import Sequence

from rankrun.diagnose.scene import Lane, Step
from rankrun.runs.page.columns import Column, align
from rankrun.runs.page.markup import Markup, join, tag
from rankrun.runs.wording import count, duration, who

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
