"""A card for each distinct stack, with the ranks that share it."""

from collections.abc import Sequence
from itertools import groupby

from rankrun.diagnose.scene import Frame, Lane
from rankrun.runs.page.markup import Markup, join, tag
from rankrun.runs.wording import all_ranks, count, place, who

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
