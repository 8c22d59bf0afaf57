"""What a platform knows of this launcher's place in a job."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_FIRST_PORT, _PORTS = 20000, 9000


@dataclass(frozen=True)
class PlatformValue:
    """What the user gave: `--nnodes`, and whether `--platform` names this platform."""

    nnodes: int | None
    is_named: bool


@dataclass(frozen=True)
class HostShare:
    """Where a platform starts a launcher for each rank, several share a host and each counts as a node.

    Without a `host_rank` the platform does not number the hosts, and `hosts` is only a guess.
    """

    local_rank: int
    local_size: int
    host_rank: int | None
    hosts: int


@dataclass(frozen=True)
class Membership:
    """`host` is node 0's, if known. `names` are the nodes' hosts, and `advice` is for when one is missing.

    `nproc` is the default number of ranks here; without one, `fills_gpus` gives a torch job one for each GPU.
    The launchers have `one_console` where the platform merges their output. The ranks get its `variables`
    where they are unset.
    """

    nnodes: int
    node_rank: int
    host: str | None
    port: int | None = None
    id: str | None = None
    names: tuple[str, ...] = ()
    advice: str = ""
    nproc: int | None = None
    fills_gpus: bool = False
    share: HostShare | None = None
    one_console: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.node_rank < self.nnodes:
            raise ValueError(f"they make this node {self.node_rank} of {self.nnodes}")


def number(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    text = environ.get(name, "").strip()
    if not text and default is not None:
        return default
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise ValueError(f"{name} should be a whole number, not {text!r}")
    return int(text)


def port_of_job(job: int) -> int:
    """One that all its launchers know without asking, and that a job beside it is unlikely to have."""
    return _FIRST_PORT + job % _PORTS
