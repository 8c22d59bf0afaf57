"""Finds the distributed jobs on this host, and the processes that are their ranks, from /proc alone.

A rank is a Python process that has joined a process group, or the first one to have been given a rank in its
environment. Its children inherit those variables, and are not ranks for that.
"""

import os
import re
import shlex
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import psutil

from rankrun.core.report import UsageError
from rankrun.watch import procfs
from rankrun_preflight.redaction import Redactor

# The variables that hold a process's rank, each with the one for the world size. The first is the innermost
# launcher's, as when srun starts torchrun.
RANK_VARIABLES = {
    "RANK": "WORLD_SIZE",
    "JAX_PROCESS_ID": "JAX_NUM_PROCESSES",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}
# The ranks of one job agree on these, and those of two jobs do not.
_JOB_VARIABLES = (
    *RANK_VARIABLES.values(),
    *"MASTER_ADDR MASTER_PORT RANKRUN_RUN_ID JAX_COORDINATOR_ADDRESS PMIX_NAMESPACE SLURM_JOB_ID".split(),
    "SLURM_STEP_ID",
)
# The threads of a process group. A forked child does not inherit them.
_GROUP_THREADS = ("gloo_tcp_loop", "pt_gloo", "pt_nccl")
# The threads of torch's store and of JAX's coordination, which other programs may have too.
_RENDEZVOUS_THREADS = ("pt_tcpstore", "grpc_global_tim")
_WORKER_NAME = "pt_data_worker"
_HELPER_COMMAND = re.compile(r"resource_tracker|compile_worker|torch_shm_manager|wandb[- ](core|service)")
_FRAMEWORK_LIBRARY = re.compile(rb"/libtorch|/jaxlib/")


@dataclass(eq=False)
class HostProcess:
    """One process on this host. `environ` is what it started with, and is None if we may not read it."""

    pid: int
    name: str
    argv: list[str]
    executable: str
    environ: dict[str, str] | None
    user: str
    started: float
    parent: "HostProcess | None" = None
    children: list["HostProcess"] = field(default_factory=list)

    def variable(self, name: str) -> str:
        return (self.environ or {}).get(name, "")

    def number(self, name: str) -> int | None:
        text = self.variable(name).strip()
        return int(text) if re.fullmatch(r"[0-9]{1,6}", text) else None

    def ancestors(self) -> Iterator["HostProcess"]:
        if self.parent:
            yield self.parent
            yield from self.parent.ancestors()

    def descendants(self) -> Iterator["HostProcess"]:
        for child in self.children:
            yield child
            yield from child.descendants()

    @property
    def is_python(self) -> bool:
        return any(os.path.basename(path).startswith("python") for path in (self.executable, *self.argv[:1]))

    @property
    def is_helper(self) -> bool:
        """Whether a library started it for its own housekeeping."""
        return bool(_HELPER_COMMAND.search(" ".join(self.argv[:4])))

    @property
    def may_be_a_rank(self) -> bool:
        return self.is_python and not self.is_helper and self.name != _WORKER_NAME

    @cached_property
    def has_joined(self) -> bool:
        return self.has_thread(_GROUP_THREADS)

    def has_thread(self, prefixes: tuple[str, ...]) -> bool:
        threads = procfs.family(self.pid)[self.pid]
        return any(procfs.name(self.pid, thread).startswith(prefixes) for thread in threads)

    @property
    def position(self) -> dict[str, int]:
        """The variables that give it a rank."""
        # A batch script and the shell of `srun --pty` have SLURM_PROCID too.
        is_task = (self.number("SLURM_STEP_NUM_TASKS") or 0) > 1 and not self.variable("SLURM_PTY_PORT")
        names = (name for name in (*RANK_VARIABLES, "LOCAL_RANK") if is_task or name != "SLURM_PROCID")
        return {name: number for name in names if (number := self.number(name)) is not None}

    @property
    def has_own_position(self) -> bool:
        """Whether it has a rank that it did not inherit from another Python process."""
        above = next((each for each in self.ancestors() if each.is_python), None)
        return bool(self.position) and (above is None or above.position != self.position)

    @property
    def program(self) -> str:
        """Its script, module or code. multiprocessing puts each child's own descriptors in parentheses."""
        return next((word for word in self.argv[1:] if not word.startswith("-")), "").partition("(")[0]

    @property
    def stands_alone(self) -> bool:
        """Whether it is a Python program of its own with no rank, and so no worker of a job above it."""
        is_a_fork = self.parent is not None and self.parent.argv == self.argv
        return self.may_be_a_rank and not (self.position or is_a_fork or "multiprocessing." in self.program)

    @property
    def copies(self) -> list["HostProcess"]:
        """The children that it started as the other local ranks, as Lightning's first rank does."""
        children = [child for child in self.children if child.may_be_a_rank and child.has_own_position]
        # Unlike a launcher, it sets no RANK for them, and keeps local rank 0 for itself.
        alike = [child for child in children if child.variable("RANK") == self.variable("RANK")]
        firsts = {child.program for child in alike if not child.number("LOCAL_RANK")}
        return [c for c in alike if self.is_python and c.variable("NODE_RANK") and c.program not in firsts]

    @cached_property
    def redactor(self) -> Redactor:
        return Redactor(self.environ or {}, self.argv)


@dataclass(frozen=True)
class Job:
    """The ranks of one job on this host, in the order of their start."""

    ranks: tuple[HostProcess, ...]

    @property
    def launcher(self) -> HostProcess:
        """The process that started the ranks. With Lightning, that is the first rank."""
        return _launcher_of(self.ranks[0])

    @property
    def is_evident(self) -> bool:
        """Whether there is more of a sign than that the processes run one program, as a pool's do."""
        return any(r.position or r.has_thread((*_GROUP_THREADS, *_RENDEZVOUS_THREADS)) for r in self.ranks)

    @property
    def command(self) -> str:
        """The ranks' command line, or the launcher's for those of multiprocessing. Secrets are masked."""
        first = self.ranks[0]
        named = (each for each in (first, *first.ancestors()) if "multiprocessing." not in each.program)
        program, *arguments = next(named, first).redactor.arguments or ("?",)
        return shlex.join([os.path.basename(program), *arguments])

    def redact(self, text: str) -> str:
        return self.launcher.redactor.scrub(self.ranks[0].redactor.scrub(text))


def read_processes() -> dict[int, HostProcess]:
    """Returns the living processes on this host, other than this one."""
    found, parents = {}, {}
    keys = ["ppid", "name", "cmdline", "exe", "environ", "username", "create_time", "status"]
    for each in psutil.process_iter(keys):
        parent, name, argv, executable, environ, user, started, status = map(each.info.get, keys)
        if each.pid != os.getpid() and status != psutil.STATUS_ZOMBIE:
            found[each.pid] = HostProcess(
                each.pid, name or "", argv or [], executable or "", environ, user or "?", started or 0.0
            )
            parents[each.pid] = parent
    for pid, process in found.items():
        if above := found.get(parents[pid] or 0):
            process.parent = above
            above.children.append(process)
    return found


def all_jobs(processes: dict[int, HostProcess]) -> list[Job]:
    """Returns the jobs among the processes, oldest first."""
    ranks = _ranks_among([each for each in processes.values() if each.parent is None])
    # Processes that JAX joined, or that still wait in a rendezvous, show no sign but that they run together.
    taken = {each for rank in ranks for each in (rank, *rank.ancestors(), *rank.descendants())}
    families = _grouped((p for p in processes.values() if p.may_be_a_rank and p not in taken), _family_of)
    families = [family for family in families if len(family) > 1 and any(map(_uses_a_framework, family))]
    members = {each for family in families for each in family}
    families = [family for family in families if members.isdisjoint(family[0].ancestors())]
    groups = [part for group in _grouped(ranks, _job_of) for part in _split_if_ranks_repeat(group)]
    jobs = [Job(tuple(sorted(group, key=lambda p: (p.started, p.pid)))) for group in (*groups, *families)]
    return sorted(jobs, key=lambda job: job.ranks[0].started)


def jobs_of(pid: int, processes: dict[int, HostProcess]) -> list[Job]:
    """Returns the jobs that a process is part of or has started. A lone Python process counts as one."""
    if not (process := processes.get(pid)):
        raise UsageError(f"no process with the id {pid} is running on this host")
    if process.is_helper and process.parent:
        process = process.parent
    jobs, tree = all_jobs(processes), {process, *process.descendants()}
    ports = _ports_of_srun(tree)
    tree |= {each for each in processes.values() if each.number("SLURM_SRUN_COMM_PORT") in ports}
    for related in (tree, set() if process.stands_alone else set(process.ancestors())):
        if found := [job for job in jobs if not related.isdisjoint(job.ranks)]:
            return found
    pythons = {each for each in tree if each.may_be_a_rank}
    if not pythons and process.parent and process.name == _WORKER_NAME:
        pythons = {process.parent}
    if not (outermost := [each for each in pythons if pythons.isdisjoint(each.ancestors())]):
        raise UsageError(f"process {pid} ({process.name}) is not Python, and has no Python process below it")
    return [Job((each,)) for each in sorted(outermost, key=lambda each: each.pid)]


def _ranks_among(siblings: list[HostProcess]) -> list[HostProcess]:
    """Returns the ranks among some children of one parent, and among their descendants."""
    ranks, undecided = [], []
    for process in (each for each in siblings if not each.is_helper):
        below = _ranks_among(process.children)
        if not process.may_be_a_rank:
            ranks += below
        elif process.has_joined or process.copies:
            ranks += [process, *(each for each in below if each.has_joined or each in process.copies)]
        elif below or process.has_own_position:
            ranks += below or [process]
        else:
            undecided.append(process)
    # A rank of mp.spawn that is late, or has left the group, is known by its siblings.
    families = {_family_of(rank) for rank in ranks if not rank.has_own_position}
    return ranks + [process for process in undecided if _family_of(process) in families]


def _family_of(process: HostProcess) -> Hashable:
    return process.parent, process.program


def _job_of(rank: HostProcess) -> Hashable:
    described = next(iter(rank.copies), rank)
    shared = tuple(map(described.variable, _JOB_VARIABLES))
    return (rank.user, shared) if described.position and any(shared) else _family_of(rank)


def _launcher_of(rank: HostProcess) -> HostProcess:
    if rank.copies:
        return rank
    above = (each for each in rank.ancestors() if not rank.has_own_position or each.position != rank.position)
    return next(above, rank)


def _split_if_ranks_repeat(ranks: list[HostProcess]) -> list[list[HostProcess]]:
    """Tells apart jobs with the same address, such as a new one and the orphans of an old one."""
    positions = [tuple(rank.position.items()) for rank in ranks if rank.has_own_position]
    return [ranks] if len(set(positions)) == len(positions) else _grouped(ranks, _launcher_of)


def _grouped(
    processes: Iterable[HostProcess], key: Callable[[HostProcess], Hashable]
) -> list[list[HostProcess]]:
    groups: dict[Hashable, list[HostProcess]] = {}
    for process in processes:
        groups.setdefault(key(process), []).append(process)
    return list(groups.values())


def _uses_a_framework(process: HostProcess) -> bool:
    try:
        with open(f"/proc/{process.pid}/maps", "rb") as maps:
            return bool(_FRAMEWORK_LIBRARY.search(maps.read()))
    except OSError:  # it has ended, or belongs to another user
        return False


def _ports_of_srun(processes: Iterable[HostProcess]) -> set[int]:
    """Returns the ports on which srun listens. Its tasks know one of them, and are not its children."""
    if not (pids := {each.pid for each in processes if each.name == "srun"}):
        return set()
    sockets = psutil.net_connections("tcp")
    return {each.laddr[1] for each in sockets if each.pid in pids and each.laddr and not each.raddr}
