"""Decides which launcher speaks for the job, and which stands in for it if no coordinator is ever found."""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankrun.core.membership import DetectionHints, Membership, int_variable
from rankrun.core.plan import Rendezvous, ReportMode
from rankrun.platforms import DETECTORS
from rankrun_preflight.guard import debug

# Those whose variables describe tasks that share a console. The first that started this process counts.
_MERGING_PLATFORMS = ("mpi", "slurm")


class Reporting(NamedTuple):
    report_mode: ReportMode
    is_deputy: bool


def choose_reporting(
    environ: Mapping[str, str], member: Membership | None, rendezvous: Rendezvous
) -> Reporting:
    """Where srun or mpirun merges the output of all launchers, one of them reports for the job.

    In doubt a launcher speaks for itself, since a repeated verdict is better than none.
    """
    if member and member.nnodes == 1 and member.one_console:
        return Reporting("job", False)
    alone = Reporting("node", rendezvous.node_rank in (None, _deputy(0, rendezvous.names)))
    # The options may have overridden the platform's layout, as an elastic job's do. The console is still one.
    tasks = member or _tasks(environ)
    if not (tasks and tasks.one_console and tasks.nnodes > 1) or _has_own_file(environ):
        return alone
    speaker = _task_at(rendezvous.host, tasks.names) if rendezvous.node_rank is None else 0
    if member is None and (tasks.nnodes > rendezvous.nnodes or speaker is None):
        return alone  # the tasks may form several jobs, or be parts of one that is coordinated elsewhere
    speaker = speaker or 0
    if tasks.node_rank == speaker:
        return Reporting("job", False)
    return Reporting("none", tasks.node_rank == _deputy(speaker, tasks.names))


def _tasks(environ: Mapping[str, str]) -> Membership | None:
    if "RANKRUN_RUN_ID" in environ:  # a launch from inside a rank only inherits the variables
        return None
    try:
        for name in _MERGING_PLATFORMS:
            if found := DETECTORS[name](environ, DetectionHints(None, is_selected=False)):
                return found
        if environ.keys() >= {"PMI_SIZE", "PMI_RANK"}:  # the mpiexec of MPICH or Intel MPI
            size, rank = int_variable(environ, "PMI_SIZE"), int_variable(environ, "PMI_RANK")
            return Membership(size, rank, None, one_console=True)
    except ValueError as error:
        debug(f"the platform's variables do not say who shares this console: {error}")
    return None


def _has_own_file(environ: Mapping[str, str]) -> bool:
    """Whether a task of srun writes to a file that is named after it or its node, as with `-o %t.log`."""
    path = os.path.realpath("/proc/self/fd/2")
    if "SLURM_TASK_PID" not in environ or not os.path.isfile(path):
        return False
    name = os.path.join(*path.split(os.sep)[-2:])
    numbers = {number.lstrip("0") or "0" for number in re.findall(r"[0-9]+", name)}
    has_number = any(environ.get(variable) in numbers for variable in ("SLURM_PROCID", "SLURM_NODEID"))
    return has_number or socket.gethostname().partition(".")[0] in name


def _task_at(endpoint: str, names: Sequence[str]) -> int | None:
    """The first task on the endpoint's host, which coordinates. Without names, that is taken to be task 0."""
    if not names:
        return 0
    for task, name in enumerate(names):
        if name.partition(".")[0] == endpoint.partition(".")[0] or endpoint.startswith(f"{name}-"):
            return task
    try:
        return 0 if socket.gethostbyname(endpoint) == socket.gethostbyname(names[0]) else None
    except (OSError, UnicodeError) as error:
        debug(f"cannot tell which task is at {endpoint}: {error}")
        return None


def _deputy(speaker: int, names: Sequence[str]) -> int:
    """A task on another host if there is one, since a host's tasks are lost together."""
    elsewhere = (task for task, name in enumerate(names) if name != names[speaker])
    return next(elsewhere, 0 if speaker else 1)
