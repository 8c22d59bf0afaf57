"""The messages between a driver and its nodes, and the environment variables that the driver forwards.

A job starts with this exchange. The driver waits for every node's reply before it goes on.

    driver      node
    Greeting    Hello       the driver compares the versions
    FindNode0   FoundNode0  each node looks for an address at which it reaches node 0
    Start       Ended       in between, the nodes run the job as ordinary launchers
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rankrun.core.report import JobMetrics, Report
from rankrun.core.status_view import StatusView
from rankrun.platforms.framing import Message
from rankrun_preflight.findings import Finding
from rankrun_preflight.redaction import looks_secret

HEARTBEAT_SECONDS = 2


# The first exchange. Every version must be able to read these two, so that a mismatch can be reported:
# their kinds and fields must not change, and a new field needs a default.


@dataclass(frozen=True)
class Greeting(Message, kind="greet"):
    """Asks each node for its version, and node 0 to listen on `port`, or on any free port if that is 0."""

    port: int
    id: str


@dataclass(frozen=True)
class Hello(Message, kind="hello"):
    """A node's reply. Only node 0 gives its `port` and `addresses`."""

    version: str
    host: str = ""
    port: int = 0
    addresses: tuple[str, ...] = ()


# From the driver to its nodes


@dataclass(frozen=True)
class FindNode0(Message, kind="search"):
    """Asks each node to try these addresses of node 0, in order."""

    addresses: tuple[str, ...]
    port: int


@dataclass(frozen=True)
class Job:
    """The user's command line, which each node resolves for itself."""

    typed: dict[str, tuple[str, ...]]  # the options as typed, by key
    words: tuple[str, ...]  # the script and its arguments
    config: str | None  # the job file, as in `JobFile.for_hosts`
    check_only: bool
    directory: str  # the working directory; empty to stay where the transport started the launcher
    environment: dict[str, str]
    named_variables: tuple[str, ...]  # those that were given as `--env NAME`


@dataclass(frozen=True)
class Start(Message, kind="start"):
    """Gives the nodes the job, and all that they need for its rendezvous."""

    job: Job
    token: str
    id: str
    port: int
    names: tuple[str, ...]  # the host names, by node
    slots: tuple[int, ...]  # the default number of ranks, by node; 0 if there is none
    left_out: tuple[int, ...]  # the nodes that an elastic job, or one with spares, starts without
    requires_directory: bool  # a node that cannot enter the working directory refuses the job
    fills_gpus: bool


@dataclass(frozen=True)
class Heartbeat(Message, kind="beat"):
    """Shows that the driver is alive. A node exits if it hears nothing for too long."""


@dataclass(frozen=True)
class Pause(Message, kind="pause"):
    """The driver is being suspended, so the nodes must wait for its next message without a timeout."""


@dataclass(frozen=True)
class Signal(Message, kind="signal"):
    """A signal that the driver received, for each launcher to handle as its own."""

    signum: int


@dataclass(frozen=True)
class StatusRequest(Message, kind="status-request"):
    """Asks for a `Status`, on behalf of `rankrun status`."""


# From a node to the driver. `Refused` and `Gone` are in `platforms.framing`.


@dataclass(frozen=True)
class FoundNode0(Message, kind="found"):
    """The reply to `FindNode0`. `error` is empty if the node reached node 0."""

    error: str


@dataclass(frozen=True)
class Notice(Message, kind="say"):
    """A line to print for the user."""

    text: str


@dataclass(frozen=True)
class Progress(Message, kind="progress"):
    """The report so far, sent when an attempt starts its ranks."""

    report: Report


@dataclass(frozen=True)
class Remark(Message, kind="remark"):
    """A finding that does not end the job."""

    finding: Finding


@dataclass(frozen=True)
class Status(Message, kind="status"):
    """Where each rank is, for the run directory."""

    view: StatusView


@dataclass(frozen=True)
class Metrics(Message, kind="metrics"):
    metrics: JobMetrics


@dataclass(frozen=True)
class BadUsage(Message, kind="usage"):
    """An option is not valid on this node."""

    text: str


@dataclass(frozen=True)
class Ended(Message, kind="ended"):
    """The node's final report."""

    report: Report


# The environment variables that are forwarded to the hosts. Any other must be named with `--env`.

_FRAMEWORK_SETTINGS = re.compile(
    r"(NCCL|GLOO|XLA|JAX|NEURON|LIBTPU|TORCH|PYTORCH|FI|UCX|OMP|MKL|NVTE|CUBLAS|CUDNN|NXD|PET|RANKRUN)_.*"
    r"|PJRT_DEVICE|CUDA_(DEVICE_.*|LAUNCH_BLOCKING)|PYTHON(HASHSEED|FAULTHANDLER|WARNINGS)"
    r"|TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE|HF_HUB_OFFLINE"
)
# These hold paths, so they go only to hosts that share the driver's files.
_INSTALLATION = re.compile(r"PATH|PYTHONPATH|PYTHON_EXEC|LD_LIBRARY_PATH|VIRTUAL_ENV|CONDA_PREFIX|HF_HOME")
_HOST_SPECIFIC = re.compile(r"NCCL_HOSTID|RANKRUN_(RUN_ID|SCOPE|STATE_DIR)")
# These describe a host's network, so a host's own value takes precedence over the driver's.
_DEFAULTS_ONLY = re.compile(r".*_SOCKET_IFNAME|NCCL_IB_(HCA|GID_INDEX)|NCCL_TOPO_FILE")


def variables_to_forward(
    environ: Mapping[str, str], named: Collection[str], shares_files: bool, withheld: Collection[str] = ()
) -> dict[str, str]:
    """The part of the driver's environment that it sends. A secret is sent only if it is `named`."""

    def is_forwarded_by_default(name: str) -> bool:
        if name in withheld or _HOST_SPECIFIC.fullmatch(name):
            return False
        if not (_FRAMEWORK_SETTINGS.fullmatch(name) or (shares_files and _INSTALLATION.fullmatch(name))):
            return False
        return name.startswith("RANKRUN_FLAG_") or not looks_secret(name)

    return {name: value for name, value in environ.items() if name in named or is_forwarded_by_default(name)}


def variables_to_apply(own: Mapping[str, str], job: Job) -> dict[str, str]:
    """The forwarded variables that a node sets on top of its `own` environment."""
    return {
        name: value
        for name, value in job.environment.items()
        if name in job.named_variables or name not in own or not _DEFAULTS_ONLY.fullmatch(name)
    }
