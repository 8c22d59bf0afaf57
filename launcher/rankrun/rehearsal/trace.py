"""A rehearsed rank's journal, as the launcher reads it."""

import json
import os
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankrun.core.snapshots import Call


class Issued(NamedTuple):
    """`at` counts the rank's events, and so orders this among its other collectives and its doubts."""

    call: Call
    at: int


class Peak(NamedTuple):
    terms: dict[str, int]
    holders: dict[str, int]
    method: str
    exact: bool

    @property
    def total(self) -> int:
        return sum(self.terms.values())


class Cut(NamedTuple):
    name: str
    site: str
    made: int
    of: int | None
    shared: bool  # it issues collectives
    at: int

    @property
    def skipped(self) -> int | None:
        return None if self.of is None else self.of - self.made


class OutOfMemory(NamedTuple):
    """The target's own compiler has refused a program, after so many `steps`."""

    message: str
    site: list[str]
    steps: int
    is_on_the_real_path: bool


@dataclass
class Trace:
    rank: int
    path: str
    events: int = 0
    steps: int = 0
    reserved: int = 0
    members: dict[str, str] = field(default_factory=dict)
    brief_groups: set[str] = field(default_factory=set)  # they time out within a minute
    calls: dict[str, list[Issued]] = field(default_factory=dict)
    peaks: dict[str, Peak] = field(default_factory=dict)
    certain_peaks: dict[str, Peak] = field(default_factory=dict)  # from before it may have left the real path
    cuts: list[Cut] = field(default_factory=list)
    # By kind, such as branch, note or lighter: each text, and when it was first said.
    said: dict[str, dict[str, int]] = field(default_factory=dict)
    unanswered: str = ""  # an error that may be the rehearsal's, which was caught after the last step
    out_of_memory: OutOfMemory | None = None
    waits_for: tuple[int, str] | None = None
    keys: set[str] = field(default_factory=set)  # of the events that peers may wait for
    has_ended: bool = False
    ended_at: float = 0.0
    reason: str = ""  # why it ended early
    site: tuple[str, ...] = ()
    _offset: int = 0

    @property
    def finished(self) -> bool:
        return self.has_ended and not self.reason

    @property
    def collectives(self) -> int:
        return sum(map(len, self.calls.values()))

    @property
    def failed_for_memory(self) -> bool:
        """A script may instead catch the compiler's refusal, and go on with a smaller batch."""
        refusal, has_failed = self.out_of_memory, self.reason.startswith(("raised", "exited"))
        return bool(refusal and refusal.is_on_the_real_path and has_failed and self.steps == refusal.steps)

    @property
    def _is_on_the_real_path(self) -> bool:
        return not (self.of("branch") or self.of("caught"))

    def of(self, kind: str) -> dict[str, int]:
        return self.said.get(kind, {})

    def read(self) -> None:
        """What has been written since the last time."""
        if not os.path.exists(self.path):
            return
        with open(self.path, "rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._offset += len(line) + 1
            self._take(json.loads(line))

    def append(self, kind: str, **facts: Any) -> None:
        """On the rank's behalf, for peers that wait for it."""
        with open(self.path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"kind": kind, **facts}) + "\n")

    def _take(self, event: dict[str, Any]) -> None:
        self.keys.add(event.get("key", ""))
        if self.has_ended or event["kind"] == "nothing":
            return
        self.events, self.waits_for = self.events + 1, None
        match event:
            case {"kind": "group"}:
                self.members[event["group"]] = event["members"]
                if event["is_brief"]:
                    self.brief_groups.add(event["group"])
            case {"kind": "call", "call": call}:
                issued = Issued(Call(**call | {"site": tuple(call["site"])}), self.events)
                self.calls.setdefault(event["group"], []).append(issued)
            case {"kind": "step"}:
                self.steps, self.unanswered = self.steps + 1, ""
            case {"kind": "peak", "phase": phase}:
                self._take_peak(phase, Peak(*(event[name] for name in Peak._fields)))
            case {"kind": "reserved"}:
                self.reserved = event["size"]
            case {"kind": "cut", "name": name, "site": site}:
                self.cuts.append(Cut(name, site, event["made"], event["of"], event["shared"], self.events))
            case {"kind": "out-of-memory", "message": message, "site": site}:
                refusal = OutOfMemory(message, site, self.steps, self._is_on_the_real_path)
                self.out_of_memory = self.out_of_memory or refusal
            case {"kind": "waiting"}:
                self.waits_for = event["rank"], event["for_key"]
            case {"kind": "end"}:
                self.has_ended, self.reason, self.site = True, event["reason"], tuple(event["site"])
                self.ended_at = event.get("when", time.monotonic())
            case {"kind": kind, "text": text}:
                self.unanswered = text if kind == "caught" else self.unanswered
                self.said.setdefault(kind, {}).setdefault(text, self.events)

    def _take_peak(self, phase: str, peak: Peak) -> None:
        self.peaks[phase] = peak
        # A later report of the same peak only knows better what it holds.
        is_the_same = phase in self.certain_peaks and self.certain_peaks[phase].total == peak.total
        if self._is_on_the_real_path or is_the_same:
            self.certain_peaks[phase] = peak
