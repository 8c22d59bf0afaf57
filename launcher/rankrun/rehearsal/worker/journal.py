"""What a rehearsed rank tells the launcher, and its peers: one JSON object a line, written at once."""

import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from rankrun.inrank.call_sites import MACHINERY, kind_of, origin
from rankrun.inrank.recorder import Call
from rankrun.rehearsal.role import Role
from rankrun_preflight.ranksets import format_ranks

Event = dict[str, Any]

_STAGE = os.path.dirname(__file__)
_POLL_SECONDS = 0.005
_sleep, _open, _listdir = time.sleep, open, os.listdir  # the script gets others

role: Role
# What the script has done so far. Loops are cut short by these.
done: dict[str, int] = dict.fromkeys(("collectives", "passes", "backward", "steps"), 0)
ticks = 0  # changes whenever they do
before_the_end: list[Callable[[], None]] = []
_descriptor = -1
_positions: Counter[str] = Counter()
_latest: list[tuple[Sequence[int], str]] = []  # the last collective, until the peers have made it too
_said: set[tuple[str, ...]] = set()
_peers: dict[int, "_Peer"] = {}


def begin(own: Role) -> None:
    global role, _descriptor
    role, _descriptor = own, os.open(own.journal_of(own.rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.register_at_fork(after_in_child=_fall_silent)


def write(kind: str, **facts: Any) -> None:
    if _descriptor >= 0:
        os.write(_descriptor, (json.dumps({"kind": kind, **facts}) + "\n").encode())


def finish(reason: str, lines: list[str]) -> None:
    """`reason` is empty if the script ran to its end."""
    for report in before_the_end:
        report()
    write("end", reason=reason, site=lines, when=time.monotonic())


def count(what: str) -> None:
    global ticks
    done[what], ticks = done[what] + 1, ticks + 1


def site() -> list[str]:
    """The user's lines in the present stack, innermost first."""
    return [f"{file}:{line}" for file, line in origin(sys._getframe(1))[0]]


def is_the_users_turn() -> bool:
    """Whether the code that called us is the script's or a library's, and not the framework's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_STAGE):
        frame = frame.f_back
    return frame is not None and kind_of(frame.f_code.co_filename) != MACHINERY


def collective(group: str, members: Sequence[int], call: Call, is_brief: bool = False, **shared: Any) -> int:
    """Records a call that all `members` must make alike, and returns its position in the group.

    A group has the same name on every rank. `shared` is for peers that look the call up with `from_peer`.
    """
    if not _positions[group]:
        write("group", group=group, members=format_ranks(members), is_brief=is_brief)
    _positions[group] += 1
    count("collectives")
    lines, called, gate = origin(sys._getframe(1))
    place = {"site": [f"{file}:{line}" for file, line in lines], "called": called, "gate": gate}
    key = f"{group} {_positions[group]}"
    if call.family != "transfer":
        _latest[:] = [(members, key)]
    write("call", key=key, group=group, call=call._asdict() | place, **shared)
    return _positions[group]


def step() -> None:
    """The weights have been updated."""
    count("steps")
    write("step")


def computed() -> None:
    """A model has been run, which makes the loops around it worth cutting short."""
    count("passes")


def branched() -> None:
    """The script has decided something by an imaginary value."""
    _once("branch", *site()[:1])


def read_imaginary() -> None:
    """The script has taken an imaginary value where its use cannot be followed."""
    _once("read", *site()[:1])


def note(text: str) -> None:
    """A clause on how the rehearsal differs from the real run."""
    _once("note", text)


def lighter(text: str) -> None:
    """The real run may need less for its activations."""
    _once("lighter", text)


def spread(text: str) -> None:
    """What is counted on one device would really lie on several."""
    _once("spread", text)


def diverted(path: str) -> None:
    _once("diverted", path)


def let_peers_catch_up() -> None:
    """Before a file is changed: no real peer could be so far behind as to see that too early."""
    if _latest and threading.current_thread() is threading.main_thread():
        members, key = _latest.pop()
        for rank in peers_among(members):
            from_peer(rank, key)


def peak(
    phase: str, terms: Mapping[str, int], holders: Mapping[str, int], method: str, exact: bool = False
) -> None:
    """The most that a device has held in a phase so far. A later report of a phase replaces an earlier one.

    `terms` are fields of the memory check's Terms, and `holders` the bytes that each line holds.
    `method` names the source of the figure, which is `exact` if it is the target's own compiler's.
    """
    write("peak", phase=phase, terms=dict(terms), holders=dict(holders), method=method, exact=exact)


def out_of_memory(message: str) -> None:
    """The target's own compiler has refused a program."""
    write("out-of-memory", message=message, site=site())


def wants(rank: int, is_stage: bool = False) -> None:
    """Asks for another rank to be rehearsed too, since it plays another part."""
    _once("stage" if is_stage else "wants", str(rank))


def peers_among(members: Sequence[int]) -> list[int]:
    """Those that are rehearsed too."""
    cast = (int(name.partition(".")[0]) for name in _listdir(role.folder) if name.endswith(".journal"))
    return sorted(rank for rank in cast if rank != role.rank and rank in members)


def from_peer(rank: int, key: str) -> Event | None:
    """Waits for a peer's event with this key. None if the peer has ended without it, or is not rehearsed."""
    if rank not in _peers:
        wants(rank)
        _peers[rank] = _Peer(role.journal_of(rank))
    return _peers[rank].find(key, lambda: write("waiting", rank=rank, for_key=key))


def _once(kind: str, text: str = "") -> None:
    if (kind, text) not in _said:
        _said.add((kind, text))
        write(kind, text=text)


def _fall_silent() -> None:
    global _descriptor
    _descriptor = -1


class _Peer:
    def __init__(self, path: str) -> None:
        self._path, self._offset, self._has_ended = path, 0, False
        self._events: dict[str, Event] = {}

    def find(self, key: str, on_waiting: Callable[[], None]) -> Event | None:
        waited = 0
        while key not in self._events and not self._has_ended and _descriptor >= 0:
            if not self._read():
                if (waited := waited + 1) == 1 / _POLL_SECONDS:
                    on_waiting()
                _sleep(_POLL_SECONDS)
        return self._events.get(key)

    def _read(self) -> bool:
        if not os.path.exists(self._path):
            return False
        with _open(self._path, "rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._offset += len(line) + 1
            event = json.loads(line)
            self._has_ended |= event["kind"] == "end"
            if "key" in event:
                self._events[event["key"]] = event
        return bool(lines)
