"""The requests and replies of the mesh test."""

import ipaddress
from dataclasses import dataclass

from rankrun_preflight.reachability.mesh import MAX_PARTNERS, Attempt, MeshEndpoint


@dataclass(frozen=True)
class OpenMesh:
    """Replied to with `MeshOpened`. The other hosts reached the coordinator at `coordinator_address`."""

    nonce: str
    coordinator_address: str


@dataclass(frozen=True)
class MeshOpened:
    station: MeshEndpoint


@dataclass(frozen=True)
class Target:
    position: int
    address: str
    port: int
    coordinates: bool

    def __post_init__(self) -> None:
        if ipaddress.ip_address(self.address).is_loopback or not 0 < self.port < 1 << 16:
            raise ValueError("not another host's address")


@dataclass(frozen=True)
class Dial:
    """Replied to with `Dialled`. `patience` is how long a connection may make no progress."""

    position: int
    targets: tuple[Target, ...]
    patience: float

    def __post_init__(self) -> None:
        if len(self.targets) > MAX_PARTNERS:
            raise ValueError("too many targets")


@dataclass(frozen=True)
class Dialled:
    attempts: tuple[Attempt, ...]


@dataclass(frozen=True)
class CloseMesh:
    pass


MeshRequest = OpenMesh | Dial | CloseMesh
MeshReply = MeshOpened | Dialled
