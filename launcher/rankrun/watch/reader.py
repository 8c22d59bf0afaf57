"""The agent's copy of one process's ledger (see inside/evidence/ledger.py)."""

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
from rankrun.core.snapshots import Call, Caught, Claim, Group, fold
from rankrun.inrank import ring_buffer
from rankrun_preflight.guard import Guard

# Until all members have got past them, or for groups that are not compared.
_CALLS_KEPT = 32768
CONTEXT = 8
_RECENT = 24
_MAX_GATED = 16
_MAX_SUMMARY = 300
_LOOPBACK = ("localhost", "127.", "::1", "[::1]")


class Census:
    """Names the worlds on a node. Phases may meet at one place in turn, so a name has a generation.

    `private_ports` were picked at random for this job, so no other job's process can know them.
    """

    def __init__(self, host: str, private_ports: set[str]) -> None:
        self._host, self._private_ports = host, private_ports
        self._joined: Counter[tuple[str, int]] = Counter()

    def claim(self, fact: dict[str, Any]) -> Claim:
        name, rank = "{runtime} {place} {size}".format(**fact), fact["rank"]
        host = self._host if fact.get("host", "").startswith(_LOOPBACK) else fact.get("host", "")
        world, closed = f"{name} #{self._joined[name, rank]}", fact["place"] in self._private_ports
        return Claim(world, fact["size"], rank, closed, "joining", host, fact["place"])

    def joined(self, claim: Claim) -> None:
        self._joined[claim.world.rpartition(" #")[0], claim.rank] += 1


@dataclass(eq=False)
class CallSequence:
    """A process's calls in one group. `calls` and `times` end at position `count`."""

    key: str
    group: Group
    size: int
    count: int = 0
    calls: list[tuple[Call, int]] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    @property
    def is_compared(self) -> bool:
        return self.group.pace in ("host", "device")

    @property
    def first(self) -> int:
        return self.count - len(self.calls) + 1

    def digest(self, after: int, through: int) -> int | None:
        if after + 1 < self.first or through > self.count:
            return None
        within = self.calls[after + 1 - self.first : through + 1 - self.first]
        return zlib.crc32(array("Q", [digest for _, digest in within]))

    def forget_before(self, position: int) -> None:
        if (surplus := position - self.first) > 0:
            del self.calls[:surplus], self.times[:surplus]


class CallReader:
    """It owns `descriptor`. With a gap in its facts it is `spoilt`, and says nothing more.

    `fault` says why, unless the process has said so itself.
    """

    def __init__(self, descriptor: int, census: Census, scrub: Callable[[str], str]) -> None:
        self._descriptor, self._census, self._scrub = descriptor, census, scrub
        self._facts, self._entries = (
            ring_buffer.Reader(descriptor, *ring) for ring in ring_buffer.rings(descriptor)
        )
        self._parse = functools.lru_cache(maxsize=2048)(self._parse_call)
        self.claims: dict[int, Claim] = {}
        self.sequences: dict[int, CallSequence] = {}
        self.caught: dict[str, Caught] = {}
        self.recent: deque[tuple[CallSequence, int, Call, float]] = deque(maxlen=_RECENT)
        self.gated: dict[tuple[str, str], tuple[CallSequence, int, Call, float]] = {}
        self.handling: Caught | None = None
        self.exiting = self.spoilt = False
        self.fault = ""

    def read(self) -> None:
        if self._descriptor < 0 or self.spoilt:
            return
        with Guard("reading a ledger") as guard:
            entries = self._entries.new_lines()  # first, so that their groups are among the facts
            for line in self._facts.new_lines():
                self._learn(json.loads(line))
            for line in entries:
                self._enter(*line.split(b" ", 2))
        self.fault = "its ledger has overflowed" if self._facts.overrun else guard.note
        if self.fault:
            self.spoil()

    def spoil(self) -> None:
        self.spoilt = True
        self.claims.clear()
        self.sequences.clear()

    def close(self) -> None:
        self.read()
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
        self._descriptor = -1

    def call_from(self, fields: dict[str, Any]) -> Call:
        call = decode(Call, {**fields, "handling": None})
        return replace(call, detail=self._scrub(call.detail), handling=self._caught(fields["handling"]))

    def _caught(self, fields: list[str] | None) -> Caught | None:
        return Caught(fields[0], self._scrub(fields[1])[:_MAX_SUMMARY]) if fields else None

    def _learn(self, fact: dict[str, Any]) -> None:
        number = fact.get("number", 0)
        self.handling = self._caught(fact.get("handling")) or self.handling
        match fact["kind"]:
            case "world":
                self.claims[number], self.handling = self._census.claim(fact), None
            case "joined":
                self._census.joined(self.claims[number])
                self.claims[number] = replace(self.claims[number], state="joined")
            case "left" if number in self.claims:
                self.claims[number] = replace(self.claims[number], state="left")
            case "abandoned":
                world = self.claims.pop(number).world
                self.sequences = {n: s for n, s in self.sequences.items() if s.group.world != world}
            case "group" if claim := self.claims.get(fact["world"]):
                members = fact["members"] or range(claim.size)
                group = Group(claim.world, fold(members), fact["pace"], fact["brief"], fact["on_device"])
                key = f"{claim.world}/{fact['name']}/{zlib.crc32(group.members.encode()):x}"
                self.sequences[number] = CallSequence(key, group, len(members))
            case "forget":
                self.sequences.pop(number, None)
            case "caught":
                summary = self._scrub(fact["summary"])[:_MAX_SUMMARY]
                self.caught[fact["site"]] = Caught(fact["site"], summary, fact["count"])
            case "exiting":
                self.exiting = True

    def _enter(self, position_text: bytes, time_text: bytes, rest: bytes) -> None:
        number, entry = self._parse(rest)
        if (sequence := self.sequences.get(number)) is None:
            return
        position, at = int(position_text), int(time_text) / 1e9
        if entry is None:  # retracted
            sequence.count = position - 1
            del sequence.calls[-1:], sequence.times[-1:]
            return
        if position != sequence.count + 1:  # the writer has lapped us
            sequence.calls.clear()
            sequence.times.clear()
        sequence.count = position
        sequence.calls.append(entry)
        sequence.times.append(at)
        self.recent.append((sequence, position, entry[0], at))
        if entry[0].gate and len(self.gated) < _MAX_GATED:
            self.gated.setdefault((sequence.key, entry[0].gate), self.recent[-1])
        if len(sequence.calls) > 2 * CONTEXT and not (
            sequence.is_compared and len(sequence.calls) < _CALLS_KEPT
        ):
            sequence.forget_before(position - len(sequence.calls) // 2)

    def _parse_call(self, text: bytes) -> tuple[int, tuple[Call, int] | None]:
        number, fields = text.split(b" ", 1)
        if fields == b"null":
            return int(number), None
        call = self.call_from(json.loads(fields))
        return int(number), (
            call,
            zlib.crc32(f"{call.family} {call.terms} {call.form} {call.reduction}".encode()),
        )
