"""Snapshots of a node's processes: the facts from which the watch diagnoses a job.

A site is a source line, written as "file:line". A world is a set of ranks that went through one rendezvous,
such as one call of init_process_group. A position is the number of a call within its process group, counted
from 1. Times are on the host's monotonic clock.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rankrun_preflight.ranksets import MAX_RANK, format_ranks, parse_ranks

# Where a group's calls complete: on the "host", as with gloo; on a "device" while the host runs ahead, as
# with NCCL; on a point-to-point "channel"; or at a "meeting", which is a rendezvous or the creation of a
# group.
GroupKind = Literal["host", "device", "channel", "meeting"]
# Whether a wait blocks the main thread. It is "likely" if the thread stands still at a line that we do not
# recognise, and only "possible" if the thread may also have other reasons to stand still.
Blocking = Literal["certain", "likely", "possible", "none"]
# A "silent" process does not answer our queries, most likely because native code holds the GIL.
Condition = Literal["running", "silent", "stopped", "debugging", "exiting", "ended"]
GuardKind = Literal["if", "loop", "exit", "handler"]
# A rank's main thread, another of its threads, a DataLoader worker, or another child process.
TaskRole = Literal["main", "thread", "worker", "process"]
# The kind of system call that a thread blocks in. "input" and "output" are those on the standard streams,
# "child" waits for a process, and "disk" is any other that cannot be interrupted.
SystemCall = Literal[
    "", "read", "write", "open", "lock", "network", "child", "sleep", "futex", "input", "output", "disk"
]


@dataclass(frozen=True)
class CaughtException:
    """An exception that a process caught: its summary, and the innermost user line that it came through."""

    site: str
    summary: str
    count: int = 1


@dataclass(frozen=True)
class Call:
    """One call of a collective. The field names are the keys of the records that a rank writes.

    Ranks must agree on these fields wherever both fill them in: `family` (the kind of operation and its
    root), `terms` (dtype and element count), `form` (shape) and `reduction` (the ReduceOp). `detail`
    describes the data for messages.

    `site` holds the user's lines, innermost first, and `called` is the function that the first of them calls.
    `gate` names the feature flag whose gated code made the call. `handling` is the exception that was being
    handled at the time.
    """

    operation: str
    family: str
    terms: str = ""
    form: str = ""
    detail: str = ""
    site: tuple[str, ...] = ()
    called: str = ""
    gate: str = ""
    handling: CaughtException | None = None
    reduction: str = ""


@dataclass(frozen=True)
class Group:
    """A process group, a point-to-point channel or a rendezvous.

    `members` are ranks of the `world`, in the form of `format_members`. A channel is `on_device` if the host
    only queues its transfers.
    """

    world: str
    members: str
    kind: GroupKind
    short_timeout: bool = False
    on_device: bool = False

    @property
    def runs_ahead(self) -> bool:
        """Whether the host continues before a call has completed."""
        return self.on_device or self.kind == "device"


@dataclass(frozen=True)
class RankClaim:
    """The rank that a process claims in a world.

    The world is `closed` if no process of another job can join it. Its rendezvous is on `host`, at
    `endpoint`, which is a port, a file or a kind of device.
    """

    world: str
    size: int
    rank: int
    closed: bool
    state: Literal["joining", "joined", "left"] = "joining"
    host: str = ""
    endpoint: str = ""


@dataclass(frozen=True)
class SpawnedClaim:
    """A claim by the process that rankrun started as `launched_rank`, or by one that `is_child` of that."""

    launched_rank: int
    claim: RankClaim
    is_child: bool = True
    has_ended: bool = False
    has_failed: bool = False
    has_children: bool = False


@dataclass(frozen=True)
class CallHistory:
    """A process's latest calls in one group.

    The process has made `count` calls there. `calls` holds those from position `first` on, as indexes into
    `ProcessSnapshot.calls`.
    """

    count: int
    first: int
    calls: tuple[int, ...]


@dataclass(frozen=True)
class CallRecord:
    """When a process made the call at one position of a group. `call` indexes `ProcessSnapshot.calls`."""

    group: str
    position: int
    call: int
    at: float


@dataclass(frozen=True)
class Wait:
    """A process's unfinished calls in one group, from position `first` to `last`.

    `first` is 0 if the earliest unfinished position is unknown. `known` means that the framework reports
    these calls as unfinished; otherwise they are merely the latest ones. A wait is `queued` if the device
    must first finish an earlier call of another group or channel.
    """

    group: str
    first: int
    last: int
    blocking: Blocking
    known: bool
    since: float
    queued: bool = False


@dataclass(frozen=True)
class ProcessSnapshot:
    """The state of one Python process of a rank.

    `rank` is the launched rank, and `is_main` marks the process that the launcher started, as opposed to its
    children. `is_only_caller` means that no other thread of the process may issue a collective.

    `stack` holds "file:line:function" frames, innermost first, and `site` holds the user's lines among them.
    `handling` is the exception with which the process left its world or ended. `may_catch` means that the
    script may catch an error from the call that it is waiting in.
    """

    rank: int
    pid: int
    condition: Condition = "running"
    is_main: bool = True
    is_only_caller: bool = True
    awaits_child: bool = False
    claims: tuple[RankClaim, ...] = ()
    calls: tuple[Call, ...] = ()
    histories: dict[str, CallHistory] = field(default_factory=dict)
    recent: Sequence[CallRecord] = ()
    gated: tuple[CallRecord, ...] = ()
    waits: tuple[Wait, ...] = ()
    stack: tuple[str, ...] = ()
    site: tuple[str, ...] = ()
    caught: tuple[CaughtException, ...] = ()
    handling: CaughtException | None = None
    may_catch: bool = False


@dataclass(frozen=True)
class SourceGuard:
    """A statement in the user's source that decides whether a line is reached.

    The line is in one `branch` of an "if" or inside a "loop", or an earlier "exit" may jump past it, or a
    "handler" swallows the errors around it. `raises` is a `raise` statement that the handler covers.

    `rank_test` is the site at which the condition reads the rank, and `selected_rank` is the rank that it
    singles out there. With `by_index`, that number is a process index of JAX or torch-xla, which on a TPU can
    differ from the job's rank.
    """

    kind: GuardKind
    site: str
    text: str
    branch: bool = True
    rank_test: str = ""
    selected_rank: int | None = None
    raises: str = ""
    by_index: bool = False


@dataclass(frozen=True)
class SourceExcerpt:
    """A line of the user's source, with the statements that guard it, innermost first.

    `sets_port` is a line of the same file that sets MASTER_PORT.
    """

    text: str
    guards: tuple[SourceGuard, ...] = ()
    sets_port: str = ""


@dataclass(frozen=True)
class Task:
    """A thread or a child process that each of `ranks` has. Its `stack` is like that of a `ProcessSnapshot`.

    It is blocked in a `call` on `file`, or `polls` in a loop. `stopped_pid` is its process's id if a signal
    has stopped that.
    """

    role: TaskRole
    name: str = ""
    stack: tuple[str, ...] = ()
    call: SystemCall = ""
    file: str = ""
    polls: Literal["", "lock", "condition"] = ""
    stopped_pid: int = 0
    is_daemon: bool = False
    awaits_device: bool = False
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class RankProfile:
    """One sample of a rank's main thread, with the seconds that it has spent on a CPU and `queued` for one.

    `stack` is empty while it waits in a collective. `text` is the source of the user's innermost line.
    """

    rank: int
    at: float
    cpu: float
    queued: float
    stack: tuple[str, ...] = ()
    text: str = ""


@dataclass(frozen=True)
class NodeSnapshot:
    """The state of all watched processes on one node.

    An `unobserved` rank has a process that the watch cannot look into, which might still do anything. `tasks`
    are listed only on request.
    """

    host: str
    processes: tuple[ProcessSnapshot, ...] = ()
    groups: dict[str, Group] = field(default_factory=dict)
    excerpts: dict[str, SourceExcerpt] = field(default_factory=dict)
    ended: tuple[int, ...] = ()
    unobserved: tuple[int, ...] = ()
    tasks: tuple[Task, ...] = ()


_LONGEST_LIST = 8
_STRIDED_RANGE = re.compile(r"([0-9]+)-([0-9]+)(?:/([0-9]+))?")


def format_members(members: Iterable[int]) -> str:
    """Formats a group's members compactly, since every host sends them however large the group is.

    The result looks like "0-3,7", or like "0-16376/8" for every eighth rank, as in a data-parallel group.
    """
    ranks = sorted(set(members))
    strides = {after - before for before, after in itertools.pairwise(ranks)}
    if len(ranks) > _LONGEST_LIST and len(strides) == 1 and strides != {1}:
        return f"{ranks[0]}-{ranks[-1]}/{strides.pop()}"
    return format_ranks(ranks)


def parse_members(text: str) -> Sequence[int]:
    """Parses the result of `format_members` into sorted ranks. Raises ValueError."""
    if (span := _STRIDED_RANGE.fullmatch(text)) and int(span[2]) <= MAX_RANK:
        return range(int(span[1]), int(span[2]) + 1, int(span[3] or 1))
    return sorted(parse_ranks(text))
