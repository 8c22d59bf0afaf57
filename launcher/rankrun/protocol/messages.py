"""The control protocol. No message carries a command, a file or an environment.

An agent answers each request below with one reply. News may be sent at any time.
"""

from dataclasses import dataclass

from rankrun.core.rank_state import RankState
from rankrun.core.report import Report
from rankrun.core.status_view import StatusView
from rankrun.protocol.mesh_messages import MeshReply, MeshRequest
from rankrun.protocol.symmetry_messages import ComparisonReply, ComparisonRequest
from rankrun.protocol.watch_messages import Poll, PollReply
from rankrun.runtimes.environment import NodePosition, Store
from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.hardware.neuron_specs import Layout
from rankrun_preflight.ranksets import HOST_NAME, MAX_RANK
from rankrun_preflight.reachability.probe import ProbeState
from rankrun_preflight.script.facts import ScriptFacts

PROTOCOL = 6

# The handshake. The coordinator speaks first, so a stranger on the port is never sent anything.


@dataclass(frozen=True)
class AuthChallenge:
    protocol: int
    nonce: str


@dataclass(frozen=True)
class AuthRequest:
    protocol: int
    job: str
    nonce: str
    proof: str


@dataclass(frozen=True)
class AuthReply:
    proof: str = ""
    refusal: Finding | None = None


@dataclass(frozen=True)
class NodeInfo:
    """Who a launcher is and what it was asked to do. `script` is the reason where it is not known.

    `least_nnodes` is 0 unless the job is elastic.
    """

    host: str
    pid: int
    is_coordinator: bool
    node_rank: int | None
    nnodes: int
    nproc: int
    role: str
    local_addr: str
    dialled: str
    patience: float
    target: str
    arguments: tuple[str, ...]
    script: ScriptFacts | str
    runtime: str
    accelerated: bool
    why_no_probe: str
    layout: Layout | None
    flags: dict[str, str]
    hash_seed: str
    check_only: bool
    skip: tuple[str, ...]
    strict: bool
    max_restarts: int
    watch: bool
    hang_timeout: float | None
    wants_status_views: bool
    least_nnodes: int = 0
    warnings: tuple[Finding, ...] = ()

    def __post_init__(self) -> None:
        if not 0 < self.nproc <= MAX_RANK or not 0 <= (self.node_rank or 0) < self.nnodes <= MAX_RANK:
            raise ValueError("impossible ranks")
        if not all(HOST_NAME.fullmatch(name) for name in (self.local_addr, self.dialled) if name):
            raise ValueError("malformed address")


# Requests, and their replies.


@dataclass(frozen=True)
class Assign:
    """Replied to with `Assigned`. A `provisional` place is only for checking a newcomer."""

    place: NodePosition
    skip: tuple[str, ...]
    provisional: bool = False


@dataclass(frozen=True)
class Assigned:
    results: tuple[CheckResult, ...]


@dataclass(frozen=True)
class Reread:
    """Asks what the script is by now. Replied to with `ScriptRead`."""


@dataclass(frozen=True)
class ScriptRead:
    script: ScriptFacts | str


@dataclass(frozen=True)
class LoadFramework:
    """Replied to with `Done`, as are the others unless they say otherwise."""


@dataclass(frozen=True)
class OpenStore:
    """For node 0. Replied to with `StoreOpened`."""

    for_probe: bool


@dataclass(frozen=True)
class StoreOpened:
    store: Store | Finding


@dataclass(frozen=True)
class StartProbe:
    store: Store


@dataclass(frozen=True)
class EndProbe:
    """Replied to when its devices are free. With `release`, its ranks give them back by themselves."""

    release: bool = False


@dataclass(frozen=True)
class StartRanks:
    store: Store
    attempt: int


@dataclass(frozen=True)
class RequestRankStates:
    """Asks for a glimpse of each living rank."""


@dataclass(frozen=True)
class StopRanks:
    """Replied to when the ranks and their descendants are gone. The `stuck` get no grace period."""

    stuck: tuple[int, ...] = ()


@dataclass(frozen=True)
class StandDown:
    """Ends the ranks, or checks that were broken off. Replied to with `StoodDown`."""


@dataclass(frozen=True)
class StoodDown:
    pass


@dataclass(frozen=True)
class Done:
    error: str = ""


# News from the coordinator.


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Remark:
    """A warning about a job that goes on."""

    finding: Finding


@dataclass(frozen=True)
class StatusUpdate:
    status_view: StatusView


@dataclass(frozen=True)
class Progress:
    """The report so far: after preflight, and before each restart."""

    report: Report


@dataclass(frozen=True)
class Verdict:
    report: Report


@dataclass(frozen=True)
class Ping:
    """Answered at once with `Pong`, whatever request is being worked on."""


# News from an agent.


@dataclass(frozen=True)
class Pong:
    pass


@dataclass(frozen=True)
class ProbeUpdate:
    state: ProbeState


@dataclass(frozen=True)
class RankUpdate:
    state: RankState


@dataclass(frozen=True)
class RequestStatus:
    """For `rankrun status`."""


@dataclass(frozen=True)
class Interrupt:
    signum: int

    def __post_init__(self) -> None:
        if not 0 < self.signum < 128:
            raise ValueError("no such signal")


Request = (
    Assign
    | Reread
    | LoadFramework
    | OpenStore
    | StartProbe
    | EndProbe
    | StartRanks
    | RequestRankStates
    | StopRanks
    | StandDown
    | ComparisonRequest
    | MeshRequest
)
Reply = Assigned | ScriptRead | StoreOpened | StoodDown | Done | ComparisonReply | MeshReply
Handshake = AuthChallenge | AuthRequest | AuthReply | NodeInfo
CoordinatorNews = Notice | Remark | StatusUpdate | Progress | Verdict | Poll | Ping
AgentNews = ProbeUpdate | RankUpdate | RequestStatus | Interrupt | PollReply | Pong
Message = Handshake | Request | Reply | CoordinatorNews | AgentNews
