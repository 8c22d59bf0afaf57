"""The interface of a platform through which rankrun starts launchers on other hosts.

Such a platform only chooses the hosts and builds the commands, called transports, that run a launcher on
them. The driver does the rest through each transport's standard input and output.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from rankrun.core.interpreter import argv_for
from rankrun.platforms.hostlist import Host

DEFAULT_JOIN_SECONDS = 900
SPARES_UNSUPPORTED = (
    "this platform's hosts cannot replace each other; spares work under SLURM and with --hosts"
)


class OptionError(Exception):
    """A usage error that is reported against the option with this key, such as "nnodes"."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


@dataclass(frozen=True)
class StartRequest:
    """The options from which a platform chooses hosts. None stands for an option that was not given."""

    environ: Mapping[str, str]
    python: str  # the interpreter on the hosts
    nnodes: int | None  # with the spares; for an elastic job, the maximum
    min_nnodes: int  # 0 unless the job is elastic
    nproc: int | str | None
    runtime: str | None
    join_timeout: float | None
    shutdown_timeout: float
    has_node_rank: bool
    has_rdzv_endpoint: bool
    may_detect: bool  # whether the environment may be taken to describe this job
    # Each of the rest belongs to one platform.
    hosts: Sequence[Host] | None
    hostfile: str | None
    tpu: str | None
    zone: str | None
    project: str | None
    internal_ip: bool
    tunnel_through_iap: bool
    ray_resources: Mapping[str, float]
    spares: int = 0

    def require_fixed_size(self, reason: str) -> None:
        if self.min_nnodes:
            raise OptionError("nnodes", f"this job cannot be elastic: {reason}")
        if self.spares:
            raise OptionError("spare_nodes", SPARES_UNSUPPORTED)


@dataclass(frozen=True)
class Transport:
    """A command, such as ssh or srun, that runs `launcher_argv` on the given nodes.

    It must copy its standard input to each of them, merge their output, and exit when they have.
    Its arguments, which other users can read, hold nothing of the job: the driver sends that as input.
    """

    argv: Sequence[str]
    nodes: range
    environment: Mapping[str, str] | None = None  # by default, the driver's
    shows_output: bool = False  # print its own messages at once, and not only to explain a failure
    retry_prefix: str = ""  # the start of the line that it prints when it reconnects by itself


@dataclass(frozen=True)
class RemoteHosts:
    """The hosts of a job, by node rank, and how to start their launchers. The defaults suit ssh."""

    platform: str
    hosts: Sequence[Host]  # a host that is yet to be chosen has an empty name
    transports: Sequence[Transport]
    # The hosts see the driver's Python installation and working directory at the same paths.
    shares_files: bool = True
    # The transport copies the working directory to another path, and starts the launchers there.
    ships_directory: bool = False
    # The transport waits in a queue for hosts. It reports on that and times out by itself, and it is given
    # time to release them.
    queues: bool = False
    # By default a torch job gets one rank for each GPU.
    fills_gpus: bool = False
    # The host in --master-addr or --rdzv-endpoint is taken to be node 0.
    uses_master_addr: bool = True
    # The environment variables to send in place of the usual selection.
    forwarded: Mapping[str, str] | None = None
    # Those to leave out of the usual selection, unless --env names them.
    withheld: tuple[str, ...] = ()


class Starter(Protocol):
    """The functions that the module of a platform in `STARTERS` defines."""

    def allocate(self, request: StartRequest) -> RemoteHosts | None:
        """Chooses the hosts, or returns None if this process should run as an ordinary launcher.

        It must start nothing, because --dry-run calls it too. It raises `OptionError`, or ValueError to
        blame the option that selected the platform.
        """

    def start_advice(self, output: str) -> str:
        """The fix to suggest if a transport printed `output` and no launcher answered. It may be empty."""


def name_nodes_asked_for(nnodes: int, spares: int) -> str:
    """Such as "3 nodes and 1 spare". `nnodes` counts the spares too."""
    nodes = "1 node" if nnodes - spares == 1 else f"{nnodes - spares} nodes"
    return f"{nodes} and {spares} {'spare' if spares == 1 else 'spares'}" if spares else nodes


def launcher_argv(python: str, node_rank: int | None) -> list[str]:
    """The command that a transport runs on a node. Without a node rank, the node reads SLURM_NODEID."""
    arguments = [] if node_rank is None else [str(node_rank)]
    return argv_for(python, "rankrun.cli.remote_node", *arguments)
