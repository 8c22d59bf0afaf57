"""A launcher's position in a job, as the platform or the driver that started it reports it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

_FIRST_PORT, _PORT_COUNT = 20000, 9000


@dataclass(frozen=True)
class DetectionHints:
    """The options that bear on detecting a platform."""

    nnodes: int | None  # None unless --nnodes was given
    is_selected: bool  # whether --platform names this platform


@dataclass(frozen=True)
class HostShare:
    """A launcher's position among those on its host, where a platform starts one launcher for each rank.

    Each of those launchers counts as a node. `host_rank` is None if the platform does not number its hosts,
    and the number of `hosts` is then only an estimate.
    """

    local_rank: int
    local_size: int
    host_rank: int | None
    hosts: int


@dataclass(frozen=True)
class Membership:
    """The job that this launcher belongs to, and its node rank in it."""

    nnodes: int
    node_rank: int
    host: str | None  # node 0's address, if the platform gives it
    port: int | None = None
    id: str | None = None
    names: tuple[str, ...] = ()  # the host names, by node rank
    advice: str = ""  # the fix to suggest if a node does not join
    nproc: int | None = None  # the default for --nproc-per-node
    fills_gpus: bool = False  # without `nproc`, a torch job gets one rank for each GPU
    share: HostShare | None = None
    one_console: bool = False  # the platform merges the output of all launchers
    variables: Mapping[str, str] = field(default_factory=dict)  # defaults for the ranks' environment
    allows_spares: bool = False  # a node may run the ranks of another
    left_out: int = 0  # the number of nodes that a driver could not start, which `nnodes` does not count

    def __post_init__(self) -> None:
        if not 0 <= self.node_rank < self.nnodes:
            raise ValueError(f"they make this node {self.node_rank} of {self.nnodes}")


def int_variable(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    """Reads a whole number from an environment variable. Raises ValueError."""
    text = environ.get(name, "").strip()
    if not text and default is not None:
        return default
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise ValueError(f"{name} should be a whole number, not {text!r}")
    return int(text)


def slurm_step_variables(hosts: Sequence[str], node_rank: int) -> dict[str, str]:
    """The variables that srun would set for a step with one task on each of exactly these hosts.

    A step with spares has more tasks than that, and scripts read their rank and their peers from these.
    """
    counts = "NNODES JOB_NUM_NODES STEP_NUM_NODES NTASKS NPROCS STEP_NUM_TASKS"
    values = {
        counts: str(len(hosts)),
        "PROCID NODEID GTIDS": str(node_rank),
        "NODELIST JOB_NODELIST STEP_NODELIST": ",".join(hosts),
        "TASKS_PER_NODE STEP_TASKS_PER_NODE": f"1(x{len(hosts)})" if hosts[1:] else "1",
    }
    return {f"SLURM_{name}": value for names, value in values.items() for name in names.split()}


def port_for_job(job_id: int) -> int:
    """A rendezvous port that every launcher of a job can compute, and that other jobs are unlikely to use."""
    return _FIRST_PORT + job_id % _PORT_COUNT
