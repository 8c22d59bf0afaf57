"""Collectives that lack a partner, until the whole program has been seen."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from rankrun_preflight.scan.events import HIDDEN, Event, Gate, unpaired
from rankrun_preflight.scan.values import EVERYONE, Class, Function, Site


class Divergence(NamedTuple):
    """`elsewhere` is where all ranks make the call that is only a hunch."""

    event: Event
    gate: Gate
    is_certain: bool
    elsewhere: Site | None = None


class Suspects:
    """`blind` lanes have run unseen code by themselves, and `doubtful` kinds are issued only sometimes.

    Either may be a partner after all. Nothing is certain once the scan `has_guessed` which way a branch goes,
    or who is in the world. It may take a world for granted only if the script `forms_one`.
    """

    def __init__(self) -> None:
        self.blind = 0
        self.doubtful: set[str] = set()
        self.has_guessed = self.assumes_a_world = self.forms_one = False
        self._events: dict[tuple[Site, Site], Event] = {}
        self._excused: set[tuple[Site, Site]] = set()
        self._certain: set[tuple[Site, Site]] = set()
        self._by_class: dict[Class, list[Event]] = {}
        self._run_by_all: dict[tuple[Function, str], list[Site]] = {}

    def begin(self) -> None:
        """For another script."""
        self.blind, self.doubtful, self.has_guessed = 0, set(), False
        self.assumes_a_world = self.forms_one = False

    def add(self, event: Event, owner: Class | None = None) -> None:
        if owner and event.kind == "barrier":
            self._by_class.setdefault(owner, []).append(event)
        if event.is_gated:
            self._events.setdefault(_key(event), event)

    def excuse(self, event: Event) -> None:
        """A caller has its partner."""
        self._excused.add(_key(event))

    def note_hunches(self, events: Iterable[Event]) -> None:
        for event in events:
            if event.hunch and not event.gate:
                self._run_by_all.setdefault(event.hunch, []).append(event.trail[0])

    def confirm(self, events: Iterable[Event], size_is_known: bool) -> None:
        """Takes what a script's top level is left with. Of an unknown size, only two ranks are certain."""
        self.has_guessed |= self.assumes_a_world and not self.forms_one
        for event in events if size_is_known else unpaired([e for e in events if e.gate], among=0b11):
            gate = event.gate
            if gate and gate.sure and event.sure and event.is_gated and not self.has_guessed:
                may_pair = event.members & ~event.lanes & self.blind or {event.kind, HIDDEN} & self.doubtful
                if not may_pair and event.kind != HIDDEN and event.members == EVERYONE:
                    self._certain.add(_key(event))

    def divergences(self, shards: Callable[[Gate], bool]) -> Iterator[Divergence]:
        """One for each gate: that of which most is known."""
        for events in self._by_class.values():  # an object's ranks may meet in two of its methods
            lonely = unpaired(events)
            self._excused.update(_key(event) for event in events if event not in lonely)
        by_gate: dict[Site, list[Divergence]] = {}
        for key, event in self._events.items():
            elsewhere = self._elsewhere(event)
            if (
                key not in self._excused
                and event.gate
                and (not event.hunch or (elsewhere and shards(event.gate)))
            ):
                by_gate.setdefault(key[0], []).append(
                    Divergence(event, event.gate, key in self._certain, elsewhere)
                )
        for site in sorted(by_gate):
            yield min(
                by_gate[site], key=lambda d: (not d.is_certain, bool(d.event.hunch), bool(d.event.when))
            )

    def _elsewhere(self, event: Event) -> Site | None:
        """In the gate's own file, and not merely the unresolved call itself."""
        sites = self._run_by_all.get(event.hunch, ()) if event.hunch and event.gate else ()
        is_by_rank = event.gate and event.gate.why.kind == "rank" and event.gate.form == "branch"
        return next(
            (s for s in sites if is_by_rank and s.file == event.trail[0].file and s not in event.trail), None
        )


def _key(event: Event) -> tuple[Site, Site]:
    return event.gate.site if event.gate else event.trail[0], event.trail[-1]
