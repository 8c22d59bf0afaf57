"""Reads the collective calls that one process records in its ring buffer (see inrank/recorder.py)."""

import bisect
import contextlib
import functools
import json
import os
import zlib
from array import array
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from rankrun.core.codec import decode
from rankrun.core.observations import Observation
from rankrun.core.snapshots import Call, CaughtException, Group, RankClaim, format_members
from rankrun.inrank import ring_buffer
from rankrun_preflight.guard import Guard

# The most calls that are kept for a group while some member has not got past them.
_CALLS_KEPT = 32768
# How many calls before a position are kept as its context.
CONTEXT_CALLS = 8
_RECENT = 24
_MAX_GATED = 16
_MAX_OBSERVATIONS = 2048
_MAX_SUMMARY = 300
_LOOPBACK = ("localhost", "127.", "::1", "[::1]")


class WorldNames:
    """Gives the worlds on a node their names.

    Successive phases of a job may use the same rendezvous, so each name ends in a generation number.
    `private_ports` were picked at random for this job, so no process of another job can know them.
    """

    def __init__(self, host: str, private_ports: set[str]) -> None:
        self._host, self._private_ports = host, private_ports
        self._joined: Counter[tuple[str, int]] = Counter()

    def claim(self, fact: dict[str, Any]) -> RankClaim:
        name, rank = "{runtime} {place} {size}".format(**fact), fact["rank"]
        host = self._host if fact.get("host", "").startswith(_LOOPBACK) else fact.get("host", "")
        world, closed = f"{name} #{self._joined[name, rank]}", fact["place"] in self._private_ports
        return RankClaim(world, fact["size"], rank, closed, "joining", host, fact["place"])

    def joined(self, claim: RankClaim) -> None:
        self._joined[claim.world.rpartition(" #")[0], claim.rank] += 1


@dataclass(eq=False)
class CallSequence:
    """A process's calls in one group, each with its checksum. `calls` and `times` end at position `count`."""

    key: str
    group: Group
    size: int
    count: int = 0
    calls: list[tuple[Call, int]] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    first_at: float = 0.0

    @property
    def is_compared(self) -> bool:
        return self.group.kind in ("host", "device")

    @property
    def first(self) -> int:
        return self.count - len(self.calls) + 1

    def digest(self, after: int, through: int) -> int | None:
        """Returns a checksum of the calls in a range of positions, or None if some of them are not known."""
        if after + 1 < self.first or through > self.count:
            return None
        within = self.calls[after + 1 - self.first : through + 1 - self.first]
        return zlib.crc32(array("Q", [digest for _, digest in within]))

    def count_at(self, instant: float) -> int:
        """Returns how many calls the process had made at a recent instant."""
        return self.first - 1 + bisect.bisect_right(self.times, instant)

    def time_of(self, position: int) -> float:
        """Returns when the process made a call, or 0 if that is not known."""
        return self.times[position - self.first] if self.first <= position <= self.count else 0.0

    def forget_before(self, position: int) -> None:
        if (surplus := position - self.first) > 0:
            del self.calls[:surplus], self.times[:surplus]


class CallReader:
    """The agent's copy of what one process has recorded. It owns the file `descriptor`.

    If a fact about worlds or groups is lost, the reader becomes invalid and reports nothing more. `fault`
    then says why, unless the process has already reported the reason itself.
    """

    def __init__(self, descriptor: int, world_names: WorldNames, redact: Callable[[str], str]) -> None:
        self._descriptor, self._world_names, self._redact = descriptor, world_names, redact
        self._facts, self._entries = (
            ring_buffer.Reader(descriptor, *ring) for ring in ring_buffer.rings(descriptor)
        )
        self._parse = functools.lru_cache(maxsize=2048)(self._parse_call)
        self.claims: dict[int, RankClaim] = {}
        self.sequences: dict[int, CallSequence] = {}
        self.caught: dict[str, CaughtException] = {}
        self.recent: deque[tuple[CallSequence, int, Call, float]] = deque(maxlen=_RECENT)
        self.gated: dict[tuple[str, str], tuple[CallSequence, int, Call, float]] = {}
        self.observations: deque[Observation] = deque(maxlen=_MAX_OBSERVATIONS)  # those not yet sent on
        self.handling: CaughtException | None = None
        self.exiting = self.is_invalid = False
        self.fault = ""
        self.issued, self.last_at = 0, 0.0

    def read(self) -> None:
        if self._descriptor < 0 or self.is_invalid:
            return
        with Guard("reading the recorded calls") as guard:
            entries = self._entries.new_lines()  # read first, so that the facts include their groups
            for line in self._facts.new_lines():
                self._apply_fact(json.loads(line))
            for line in entries:
                self._apply_entry(*line.split(b" ", 2))
        self.fault = "the ring buffer that records them has overflowed" if self._facts.overrun else guard.note
        if self.fault:
            self.invalidate()

    def invalidate(self) -> None:
        self.is_invalid = True
        self.claims.clear()
        self.sequences.clear()

    def close(self) -> None:
        self.read()
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
        self._descriptor = -1

    def call_from(self, fields: dict[str, Any]) -> Call:
        call = decode(Call, {**fields, "handling": None})
        return replace(call, detail=self._redact(call.detail), handling=self._caught(fields["handling"]))

    def _caught(self, fields: list[str] | None) -> CaughtException | None:
        return CaughtException(fields[0], self._redact(fields[1])[:_MAX_SUMMARY]) if fields else None

    def _apply_fact(self, fact: dict[str, Any]) -> None:
        number = fact.get("number", 0)
        self.handling = self._caught(fact.get("handling")) or self.handling
        match fact["kind"]:
            case "world":
                self.claims[number], self.handling = self._world_names.claim(fact), None
            case "joined":
                self._world_names.joined(self.claims[number])
                self.claims[number] = replace(self.claims[number], state="joined")
            case "left" if number in self.claims:
                self.claims[number] = replace(self.claims[number], state="left")
            case "abandoned":
                world = self.claims.pop(number).world
                self.sequences = {n: s for n, s in self.sequences.items() if s.group.world != world}
            case "group" if claim := self.claims.get(fact["world"]):
                members = fact["members"] or range(claim.size)
                group = Group(
                    claim.world, format_members(members), fact["pace"], fact["brief"], fact["on_device"]
                )
                key = f"{claim.world}/{fact['name']}/{zlib.crc32(group.members.encode()):x}"
                self.sequences[number] = CallSequence(key, group, len(members))
            case "forget":
                self.sequences.pop(number, None)
            case "caught":
                summary = self._redact(fact["summary"])[:_MAX_SUMMARY]
                self.caught[fact["site"]] = CaughtException(fact["site"], summary, fact["count"])
            case "observed" if claim := self.claims.get(number):
                peers = format_members(fact["peers"] or range(claim.size))
                own = {"world": claim.world, "ranks": [claim.rank], "peers": peers}
                self.observations.append(decode(Observation, fact | own))
            case "exiting":
                self.exiting = True

    def _apply_entry(self, position_text: bytes, time_text: bytes, rest: bytes) -> None:
        number, entry = self._parse(rest)
        if (sequence := self.sequences.get(number)) is None:
            return
        position, at = int(position_text), int(time_text) / 1e9
        if entry is None:  # the process has retracted its last call
            sequence.count = position - 1
            del sequence.calls[-1:], sequence.times[-1:]
            return
        if position != sequence.count + 1:  # the ring buffer wrapped around before we read it
            sequence.calls.clear()
            sequence.times.clear()
        sequence.count, sequence.first_at = position, sequence.first_at or at
        self.issued, self.last_at = self.issued + 1, at
        sequence.calls.append(entry)
        sequence.times.append(at)
        self.recent.append((sequence, position, entry[0], at))
        if entry[0].gate and len(self.gated) < _MAX_GATED:
            self.gated.setdefault((sequence.key, entry[0].gate), self.recent[-1])
        limit = _CALLS_KEPT if sequence.is_compared else 2 * CONTEXT_CALLS + 1
        if len(sequence.calls) >= limit:
            sequence.forget_before(position - len(sequence.calls) // 2)

    def _parse_call(self, text: bytes) -> tuple[int, tuple[Call, int] | None]:
        number, fields = text.split(b" ", 1)
        if fields == b"null":
            return int(number), None
        call = self.call_from(json.loads(fields))
        checksum = zlib.crc32(f"{call.family} {call.terms} {call.form} {call.reduction}".encode())
        return int(number), (call, checksum)
