"""Everything that one launcher was asked to do, resolved and frozen before anything starts."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from rankrun.core.flags import Flag
from rankrun.core.membership import HostShare
from rankrun_preflight.findings import Finding
from rankrun_preflight.known_issues.catalogue import Catalogue
from rankrun_preflight.memory.request import Request
from rankrun_preflight.script.facts import Kind

# How far a rehearsal may go.


@dataclass(frozen=True)
class Limits:
    steps: int
    seconds: float
    gib: float  # of RAM, for all rehearsed ranks together
    allows_network: bool


# Which of the ranks' standard streams an option applies to.

STDOUT, STDERR = 1, 2


@dataclass(frozen=True)
class StreamChoice:
    """torchrun's `3` or `0:1,1:2`: a mask of STDOUT and STDERR, for all local ranks or by local rank."""

    masks: int | Mapping[int, int] = 0

    def includes(self, local_rank: int, stream: int) -> bool:
        mask = self.masks if isinstance(self.masks, int) else self.masks.get(local_rank, 0)
        return bool(mask & stream)


CHECKS = ("symmetry", "reachability", "memory", "devices", "known-issues", "scan")
REHEARSAL = "rehearsal"  # a check too, but only in the reports of those who ask for it
OF_THE_SCRIPT = ("scan", REHEARSAL)  # made on node 0 for the whole job, so they say nothing of that host
# What a launcher says: all, as one node or for the whole job; all but the verdict, which `spawn` raises;
# only that the coordinator is gone; or nothing.
ReportMode = Literal["node", "job", "start", "deputy", "none"]
QUIET = ("deputy", "none")


@dataclass(frozen=True)
class Command:
    """`target` is None for `rankrun check` without a script. `source` is inspected in its place, if given."""

    kind: Kind
    target: str | None
    arguments: tuple[str, ...]
    python: str
    python_options: tuple[str, ...] = ("-u",)
    source: str | None = None

    @property
    def identity(self) -> str:
        """What stays the same between runs of one job."""
        if self.kind == "script":
            return os.path.realpath(self.target or "")
        # A wrapper or a shell may run any job, which its first arguments name.
        return str((os.path.realpath(os.curdir), self.target, self.arguments[: 2 * (self.kind == "program")]))

    def argv(self, local_rank: int) -> list[str]:
        python = [self.python, *self.python_options]
        start = {"script": python, "module": [*python, "-m"], "program": []}[self.kind]
        # torchrun's one macro.
        arguments = [word.replace("${local_rank}", str(local_rank)) for word in self.arguments]
        return [*start, self.target or "", *arguments]


@dataclass(frozen=True)
class Elasticity:
    """With `least` nodes, a job waits `last_call` seconds for more. It `is_open` if any can still come."""

    least: int
    last_call: float
    is_open: bool = True


@dataclass(frozen=True)
class Rendezvous:
    """Where the launchers meet. With a `node_rank` it is static, and the ranks' store takes the same port.

    A platform may know the nodes' `names`, and have `advice` for when one is missing.
    With `elasticity`, `nnodes` is the most that the job takes.
    """

    nnodes: int
    node_rank: int | None
    host: str
    port: int
    id: str
    local_addr: str | None
    is_host: bool | None
    join_timeout: float
    names: tuple[str, ...] = ()
    advice: str = ""
    elasticity: Elasticity | None = None

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def store_port(self) -> int:
        """Zero stands for any free port."""
        return 0 if self.node_rank is None else self.port


@dataclass(frozen=True)
class Output:
    log_dir: str | None
    redirects: StreamChoice
    tee: StreamChoice
    shown_ranks: frozenset[int] | None
    filters: Mapping[int, tuple[str, ...]]
    log_events: bool


@dataclass(frozen=True)
class Degrees:
    tp: int = 1
    pp: int = 1
    cp: int = 1


@dataclass(frozen=True)
class Preflight:
    """`skip` holds the names of checks and the codes of findings."""

    only: bool
    skip: frozenset[str]
    strict: bool
    runtime: str | None
    probe_timeout: float | None
    memory: Request
    rehearsal: Limits | None
    named_device: str
    catalogue: Catalogue
    shared_dirs: tuple[str, ...]
    output_dirs: tuple[str, ...]
    scan_knowledge: tuple[str, ...]
    scan_baseline: str | None


@dataclass(frozen=True)
class Supervision:
    """`wants_scenes` is for a launcher that writes a page."""

    max_restarts: int
    shutdown_timeout: float
    signals: tuple[str, ...]
    watch: bool
    hang_timeout: float | None
    wants_status_views: bool
    cold_start: bool


@dataclass(frozen=True)
class Plan:
    """`environment` is what all ranks on this node inherit, and `vouched_for` the names given to `--env`.

    `cpus` is by local rank, and empty if unbound. `warnings` are about the plan itself.
    """

    command: Command
    nproc: int
    role: str
    environment: Mapping[str, str]
    vouched_for: frozenset[str]
    flags: tuple[Flag, ...]
    degrees: Degrees
    virtual_local_rank: bool
    cpus: tuple[frozenset[int], ...]
    token: str | None
    rendezvous: Rendezvous
    preflight: Preflight
    supervision: Supervision
    output: Output
    share: HostShare | None
    report_mode: ReportMode
    nproc_is_default: bool = True
    warnings: tuple[Finding, ...] = ()

    @property
    def speaks(self) -> bool:
        """Else another launcher says what this one would."""
        return self.report_mode not in QUIET

    @property
    def inherited_descriptors(self) -> tuple[int, ...]:
        """MPI's line to srun or mpiexec, for a rank that stands for this task."""
        text = self.environment.get("PMI_FD", "")
        is_open = self.nproc == 1 and text.isdecimal() and os.path.exists(f"/dev/fd/{text}")
        return (int(text),) if is_open and os.get_inheritable(int(text)) else ()

    @property
    def may_restart(self) -> bool:
        return bool(self.supervision.max_restarts or self.rendezvous.elasticity)
