"""The requests and replies of the symmetry check. No request names a path, a file or a variable."""

from dataclasses import dataclass

from rankrun_preflight.symmetry.directories import TOKEN, FolderFacts

_MAX_PEERS = 64


@dataclass(frozen=True)
class Describe:
    """Replied to with `Description`."""


@dataclass(frozen=True)
class Description:
    """A digest of each topic, or the reason why it is `unread`."""

    digests: dict[str, str]
    unread: dict[str, str]


@dataclass(frozen=True)
class Elaborate:
    """For one node of those that gave the same digest. Replied to with `Elaboration`."""

    topics: tuple[str, ...]


@dataclass(frozen=True)
class Elaboration:
    entries: dict[str, dict[str, str]]


@dataclass(frozen=True)
class ReadClock:
    """Replied to with `ClockRead`."""


@dataclass(frozen=True)
class ClockRead:
    time: float


@dataclass(frozen=True)
class WriteMarkers:
    """In the folders that the agent's own launcher was given. Replied to with `MarkersWritten`."""

    token: str

    def __post_init__(self) -> None:
        if not TOKEN.fullmatch(self.token):
            raise ValueError("malformed marker")


@dataclass(frozen=True)
class MarkersWritten:
    shared: tuple[FolderFacts, ...]
    output: tuple[FolderFacts, ...]


@dataclass(frozen=True)
class SeekMarkers:
    """Node ranks, for each of the agent's shared folders. Replied to with `MarkersSeen`."""

    peers: tuple[tuple[int, ...], ...]

    def __post_init__(self) -> None:
        if any(len(ranks) > _MAX_PEERS for ranks in self.peers):
            raise ValueError("too many peers")


@dataclass(frozen=True)
class MarkersSeen:
    """None stands for a folder that did not answer."""

    peers: tuple[tuple[int, ...] | None, ...]


@dataclass(frozen=True)
class RemoveMarkers:
    """Replied to with `MarkersRemoved`."""


@dataclass(frozen=True)
class MarkersRemoved:
    pass


ComparisonRequest = Describe | Elaborate | ReadClock | WriteMarkers | SeekMarkers | RemoveMarkers
ComparisonReply = Description | Elaboration | ClockRead | MarkersWritten | MarkersSeen | MarkersRemoved
