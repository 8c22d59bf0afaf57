"""The collectives that code reaches, on which lanes, and whether each has a partner on the others."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rankrun_preflight.scan.things import Function
from rankrun_preflight.scan.values import EVERYONE, LANES, Site, Variation

Form = Literal["branch", "exit", "loop", "handler", "order"]
HIDDEN = "hidden"
# The members of a group that the scan cannot list.
SOME_GROUP = 0
_MAX_EVENTS = 12


class Gate(NamedTuple):
    """A statement past which the lanes differ. `jump` is the return, break or the like that it leads to.

    Behind a `soft` one, all lanes may still get there, as in `if fsdp or is_main`.
    """

    form: Form
    site: Site
    why: Variation
    sure: bool = False
    soft: bool = False
    jump: Site | None = None


class Event(NamedTuple):
    """A collective of some `kind`. `trail` leads from the gate, or from the function's start, to its call.

    It is `sure` if it runs on its `lanes` come what may.
    `when` is what else must hold for it to synchronise. A `hunch` is a variable that a function calls, and
    whose value is not known.
    """

    kind: str
    label: str
    trail: tuple[Site, ...]
    lanes: int = EVERYONE
    gate: Gate | None = None
    sure: bool = False
    members: int = EVERYONE
    when: str = ""
    remark: str = ""
    hunch: tuple[Function, str] | None = None

    @property
    def is_gated(self) -> bool:
        return self.gate is not None and not self.gate.soft


def unpaired(events: Sequence[Event], among: int = EVERYONE) -> list[Event]:
    """Of `events`, those that some of the lanes `among` lack."""
    lonely = []
    for event in events:
        covered = 0
        for other in events:
            covered |= other.lanes if _may_pair(event, other) else 0
        if _needs(event) & among & ~covered:
            lonely.append(event)
    return lonely


def out_of_step(events: Sequence[Event], among: int = EVERYONE) -> Event | None:
    """Where all lanes have every kind: the first at which their sequences differ, if those are known.

    Its gate is given the form "order".
    """
    if not all(e.sure and e.kind != HIDDEN and e.members == EVERYONE for e in events):
        return None
    first, *others = ([e for e in events if e.lanes >> n & 1] for n in range(LANES) if among >> n & 1)
    for other in others:
        longer, shorter = (first, other) if len(first) >= len(other) else (other, first)
        for position, event in enumerate(longer):
            if position >= len(shorter) or shorter[position].kind != event.kind:
                return event._replace(gate=event.gate._replace(form="order")) if event.gate else None
    return None


def condensed(events: Sequence[Event]) -> tuple[Event, ...]:
    """Few enough to pass up through many calls. Where one stands for several, it is no longer sure."""
    if len(events) <= _MAX_EVENTS and all(event.sure for event in events):
        return tuple(events)
    kept: dict[object, Event] = {}
    for event in events:
        key = (
            event.kind,
            event.lanes,
            event.gate and event.gate.site,
            event.members,
            event.when,
            event.hunch,
        )
        if key not in kept or (event.sure and not kept[key].sure):
            kept[key] = event
    doubles = len(kept) < len(events)
    chosen = sorted(kept.values(), key=lambda event: event.hunch is not None)[:_MAX_EVENTS]
    return tuple(event._replace(sure=False) if doubles and not event.gate else event for event in chosen)


def _may_pair(one: Event, other: Event) -> bool:
    """A hunch is too weak to excuse a collective that is known."""
    return (one.kind == other.kind or HIDDEN in (one.kind, other.kind)) and bool(one.hunch or not other.hunch)


def _needs(event: Event) -> int:
    """A test of the rank around a group's collective is taken to pick the group's members."""
    if event.members != SOME_GROUP or event.gate is None:
        return event.members
    why = event.gate.why
    is_alone = why.sure and event.lanes == 1
    return EVERYONE if is_alone or why.kind not in ("rank", "group") else 0
