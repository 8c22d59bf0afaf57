"""What an agent sees of its processes: the facts from which the watch concludes.

A site is a source line, as "file:line". Times are on the host's monotonic clock.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rankrun_preflight.ranksets import MAX_RANK, format_ranks, parse_ranks

# How a group's calls come to an end: on the host, as gloo's do; on a device, while the host runs ahead;
# as a channel, from one rank to another; or as a meeting, such as a rendezvous.
Pace = Literal["host", "device", "channel", "meeting"]
# Whether a wait keeps the main thread from going on. It is "likely" if the thread stands still in a place
# that we do not know, and only "possible" if there may also be other reasons for that.
Hold = Literal["certain", "likely", "possible", "none"]
# A "silent" process does not answer, most likely since native code holds the GIL.
Condition = Literal["running", "silent", "stopped", "debugging", "exiting", "ended"]
GuardKind = Literal["if", "loop", "exit", "handler"]


@dataclass(frozen=True)
class Caught:
    """An exception in one line, and the innermost of the user's lines that it came through."""

    site: str
    summary: str
    count: int = 1


@dataclass(frozen=True)
class Call:
    """Ranks must agree on `family`, `terms`, `form` and `reduction`, each where both give it.

    `site` is the user's lines, innermost first, and `called` the function that the first of them calls.
    `gate` names the flag whose gated code made the call, and `handling` an exception that was in flight.
    """

    operation: str
    family: str
    terms: str = ""
    form: str = ""
    detail: str = ""
    site: tuple[str, ...] = ()
    called: str = ""
    gate: str = ""
    handling: Caught | None = None
    reduction: str = ""


@dataclass(frozen=True)
class Group:
    """`members` are ranks of the `world`, as in members.py. A `brief` group was given a short timeout.

    A channel is `on_device` if the host only queues its transfers.
    """

    world: str
    members: str
    pace: Pace
    brief: bool = False
    on_device: bool = False

    @property
    def runs_ahead(self) -> bool:
        return self.on_device or self.pace == "device"


@dataclass(frozen=True)
class Claim:
    """A process's rank in a world, which is `closed` if no other job's process can join it.

    The world meets on a `host`, at a `place`: a port, a file or a kind of device.
    """

    world: str
    size: int
    rank: int
    closed: bool
    state: Literal["joining", "joined", "left"] = "joining"
    host: str = ""
    place: str = ""


@dataclass(frozen=True)
class Track:
    """Of the `count` calls in a group, those from position `first` on, by their index in the view."""

    count: int
    first: int
    calls: tuple[int, ...]


@dataclass(frozen=True)
class Entry:
    group: str
    position: int
    call: int
    at: float


@dataclass(frozen=True)
class Wait:
    """The positions from `first`, or from some earlier one if that is 0, to `last` are unfinished.

    Unless it is `known`, the framework has not said so: they are merely the latest. A wait is `queued` if
    the device has an earlier call of another group or channel to finish first.
    """

    group: str
    first: int
    last: int
    hold: Hold
    known: bool
    since: float
    queued: bool = False


@dataclass(frozen=True)
class ProcessSnapshot:
    """One Python process of a rank. It is `alone` if no other thread of it may issue a collective.

    `stack` holds "file:line:function", innermost first, and `site` the user's lines in it.
    `handling` is the exception with which it left its world or ended. It `may_catch` an error of the call
    that it waits in.
    """

    rank: int
    pid: int
    condition: Condition = "running"
    is_top: bool = True
    alone: bool = True
    awaits_child: bool = False
    claims: tuple[Claim, ...] = ()
    calls: tuple[Call, ...] = ()
    tracks: dict[str, Track] = field(default_factory=dict)
    recent: Sequence[Entry] = ()
    gated: tuple[Entry, ...] = ()
    waits: tuple[Wait, ...] = ()
    stack: tuple[str, ...] = ()
    site: tuple[str, ...] = ()
    caught: tuple[Caught, ...] = ()
    handling: Caught | None = None
    may_catch: bool = False


@dataclass(frozen=True)
class Guard:
    """A statement that decides whether a line is reached: it is in the `branch` of an "if" or in a "loop",
    an earlier "exit" may jump past it, or a "handler" swallows the errors around it.

    `rank_test` is where its condition reads the rank, and `picks` the rank that it singles out there. That is
    `by_index` if it counts as JAX or torch-xla does, which on a TPU need not be as the job does.
    `raises` is a `raise` that the handler covers.
    """

    kind: GuardKind
    site: str
    text: str
    branch: bool = True
    rank_test: str = ""
    picks: int | None = None
    raises: str = ""
    by_index: bool = False


@dataclass(frozen=True)
class Excerpt:
    """`guards` are innermost first. `sets_port` is a line of the same file that sets MASTER_PORT."""

    text: str
    guards: tuple[Guard, ...] = ()
    sets_port: str = ""


@dataclass(frozen=True)
class NodeSnapshot:
    """One node. Ranks in `unseen` have a process that we cannot look into, and that may yet do anything."""

    host: str
    views: tuple[ProcessSnapshot, ...] = ()
    groups: dict[str, Group] = field(default_factory=dict)
    excerpts: dict[str, Excerpt] = field(default_factory=dict)
    ended: tuple[int, ...] = ()
    unseen: tuple[int, ...] = ()


# A group's members as text. Every host sends it, so it must stay short however large the group is.

_LONGEST_LIST = 8
_SPAN = re.compile(r"([0-9]+)-([0-9]+)(?:/([0-9]+))?")


def fold(members: Iterable[int]) -> str:
    """As "0-3,7", or as "0-16376/8" for every eighth rank, which is how data-parallel groups lie."""
    ranks = sorted(set(members))
    strides = {after - before for before, after in itertools.pairwise(ranks)}
    if len(ranks) > _LONGEST_LIST and len(strides) == 1 and strides != {1}:
        return f"{ranks[0]}-{ranks[-1]}/{strides.pop()}"
    return format_ranks(ranks)


def unfold(text: str) -> Sequence[int]:
    """In order. Raises ValueError."""
    if (span := _SPAN.fullmatch(text)) and int(span[2]) <= MAX_RANK:
        return range(int(span[1]), int(span[2]) + 1, int(span[3] or 1))
    return sorted(parse_ranks(text))
