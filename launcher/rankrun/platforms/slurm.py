"""SLURM.

Under `srun rankrun`, each task is a launcher, and `detect` reads its position. In a batch script or an
salloc shell, rankrun runs once, and `allocate` builds the srun command that starts the launchers.
"""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from rankrun.core.membership import DetectionHints, HostShare, Membership, int_variable, port_for_job
from rankrun.platforms.base import (
    OptionError,
    RemoteHosts,
    StartRequest,
    Transport,
    launcher_argv,
    name_nodes_asked_for,
)
from rankrun.platforms.hostlist import MAX_HOSTS, Host, expand
from rankrun_preflight.guard import debug

# The batch, external and interactive steps have ids above those of the steps that srun starts.
_MAX_STEP_ID = 0xFFFFFFF0
_SQUEUE_SECONDS = 10
# Our srun must not inherit these. They would divide a node among tasks, or add a label to each line.
_NOT_FOR_OUR_STEP = re.compile(
    r"SLURM_(NTASKS.*|NPROCS|CPU_BIND.*|.*_PER_TASK|.*_BIND|DISTRIBUTION|LABELIO|UNBUFFEREDIO|STD.*MODE|EXACT)"
    r"|SRUN_CPUS_PER_TASK"
)
# The ranks get these back, because scripts read them to size their data loaders.
_RESTORED_FOR_RANKS = re.compile(r"SLURM_.PUS_PER_TASK")
_BINDING_VARIABLES = ("SLURM_TRES_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURMD_TRES_BIND")
_GPUS_PER_TASK = re.compile(r"(?:\bgpu(?::[\w.-]+)?[:=]|per_task:)([0-9]+)\b")


# Reading SLURM's environment variables


@dataclass(frozen=True)
class Allocation:
    """The nodes that a batch script or an salloc shell holds."""

    hosts: list[str]
    tasks: list[int]  # by node; empty unless the job asked for several tasks on a node
    is_only_this_host: bool


def current_allocation(environ: Mapping[str, str]) -> Allocation | None:
    """Returns None outside a SLURM job, and in a task of srun."""
    names = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    if not names or "SLURM_JOB_ID" not in environ or _is_srun_task(environ):
        return None
    hosts = expand(names)
    tasks = []
    # Unless the job asked for tasks, SLURM_TASKS_PER_NODE counts CPUs.
    if (
        int_variable(environ, "SLURM_NTASKS", 0) > len(hosts)
        or int_variable(environ, "SLURM_NTASKS_PER_NODE", 1) > 1
    ):
        tasks = task_counts(environ.get("SLURM_TASKS_PER_NODE", ""))
    return Allocation(
        hosts, tasks if len(tasks) == len(hosts) else [], hosts == [environ.get("SLURMD_NODENAME")]
    )


def task_counts(text: str) -> list[int]:
    """Parses SLURM's list of tasks on each node: `3,1(x2)` gives 3, 1 and 1."""
    counts: list[int] = []
    for part in filter(None, text.split(",")):
        match = re.fullmatch(r"([0-9]{1,6})(?:\(x([0-9]{1,5})\))?", part.strip())
        if not match or len(counts) > MAX_HOSTS:
            raise ValueError(f"{text[:60]!r} is not a list of task counts")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def has_own_gpus(environ: Mapping[str, str], granted: int, tasks_here: int) -> bool:
    """Whether the `granted` GPUs that this task sees are its own, and not shared with other tasks."""
    binding = " ".join(environ.get(name, "") for name in _BINDING_VARIABLES)
    if "none" in binding or not granted:
        return False
    on_node = int_variable(environ, "SLURM_GPUS_ON_NODE", tasks_here)
    if granted == 1 or granted < min(on_node, tasks_here):
        return True
    if "OMPI_COMM_WORLD_SIZE" in environ:  # mpirun passes on the whole allocation's variables and GPUs
        return False
    # If the task sees another number of GPUs than it asked for, a wrapper has changed the mask.
    requested = _GPUS_PER_TASK.findall(f"gpu:{environ.get('SLURM_GPUS_PER_TASK', '')} {binding}")
    return str(granted) in requested or ("mask_gpu" in binding and granted < on_node)


def _is_srun_task(environ: Mapping[str, str]) -> bool:
    """SLURM_PROCID is not enough to tell, since a batch script and the shell of `srun --pty` have it too."""
    step = environ.get("SLURM_STEP_ID") or environ.get("SLURM_STEPID") or ""
    is_step = int(step) <= _MAX_STEP_ID if step.isdecimal() else "SLURM_STEP_NODELIST" in environ
    return is_step and "SLURM_PROCID" in environ and not _is_pty_shell(environ)


def _is_pty_shell(environ: Mapping[str, str]) -> bool:
    """Whether this runs in the shell of `srun --pty`, where only task 0 takes commands.

    The tasks of an srun that is typed in that shell inherit its variables, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in environ or environ["SLURM_PROCID"] != "0":
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


# When srun has started this launcher


def detect(environ: Mapping[str, str], hints: DetectionHints) -> Membership | None:
    if _is_srun_task(environ):
        return _task_membership(environ)
    allocation = current_allocation(environ)
    if allocation and allocation.is_only_this_host:
        nproc = allocation.tasks[0] if allocation.tasks else None
        return Membership(1, 0, "localhost", nproc=nproc, fills_gpus=True, allows_spares=True)
    return None


def _task_membership(environ: Mapping[str, str]) -> Membership:
    # In a step that uses part of the allocation, the variables without STEP still describe all of it.
    def step_variable(name: str) -> str:
        return environ.get(f"SLURM_STEP_{name}") or environ.get(f"SLURM_{name}", "")

    hosts = expand(step_variable("NODELIST") or environ.get("SLURM_JOB_NODELIST", "localhost"))
    total = int_variable(environ, "SLURM_STEP_NUM_TASKS", int_variable(environ, "SLURM_NTASKS", 1))
    counts = task_counts(step_variable("TASKS_PER_NODE")) or [max(1, total // len(hosts))] * len(hosts)
    node = int_variable(environ, "SLURM_NODEID", int_variable(environ, "SLURM_PROCID") // counts[0])
    local = int_variable(environ, "SLURM_LOCALID", 0)
    if len(counts) != len(hosts) or node >= len(hosts):
        raise ValueError(f"they give {len(hosts)} hosts, {len(counts)} task counts and node number {node}")
    job, step = int_variable(environ, "SLURM_JOB_ID", 0), int_variable(environ, "SLURM_STEP_ID", 0)
    shares_hosts = max(counts) > 1
    return Membership(
        nnodes=sum(counts),
        node_rank=sum(counts[:node]) + local,  # not SLURM_PROCID, which may be dealt out round-robin
        host=hosts[0],
        port=port_for_job(job * 61 + step),
        id=f"{job}.{step}",
        names=tuple(host for host, count in zip(hosts, counts, strict=True) for _ in range(count)),
        advice="every task of this srun must start rankrun. For a separate job in each, add --standalone.",
        fills_gpus=not shares_hosts,
        share=HostShare(local, counts[node], node, len(hosts)) if shares_hosts else None,
        one_console=True,
        allows_spares=True,
    )


def missing_srun_advice(environ: Mapping[str, str], nnodes: int) -> str:
    """Advice for a launcher with a node rank whose peers probably never start. Empty if they probably do."""
    allocation = current_allocation(environ)
    if allocation and len(allocation.hosts) >= nnodes:
        return "a SLURM job's script runs on one node only: put srun in front, or leave out --node-rank."
    return ""


# When rankrun calls srun


def allocate(request: StartRequest) -> RemoteHosts | None:
    environ = request.environ
    if _is_one_of_the_launchers(request) or not (allocation := current_allocation(environ)):
        return None
    if request.min_nnodes:
        request.require_fixed_size("put srun in front, and give --rdzv-backend c10d and --rdzv-endpoint")
    available = len(allocation.hosts)
    nnodes = request.nnodes or available
    if nnodes > available:
        if request.has_rdzv_endpoint:  # the other launchers may be in another SLURM job
            return None
        asked = name_nodes_asked_for(nnodes, request.spares)
        raise OptionError("nnodes", f"it asks for {asked}, and the SLURM job has {available}")
    if request.has_rdzv_endpoint and _has_running_steps(environ):  # srun has started the other launchers
        return None
    if allocation.is_only_this_host or (request.nnodes == 1 and "SLURMD_NODENAME" in environ):
        return None

    hosts = [
        Host(name, allocation.tasks[node] if allocation.tasks else None)
        for node, name in enumerate(allocation.hosts[:nnodes])
    ]
    argv = _srun_argv(environ, allocation, nnodes)
    if request.spares:  # the step must outlive a node that fails
        argv.append("--no-kill")
    argv += launcher_argv(request.python, None)
    srun = Transport(argv, range(nnodes), _srun_environment(environ, allocation, nnodes), shows_output=True)
    return RemoteHosts(
        "slurm",
        hosts,
        [srun],
        fills_gpus=True,
        uses_master_addr=False,  # scripts often name the batch host, which need not be node 0
        # srun passes on everything else.
        forwarded={name: value for name, value in environ.items() if _RESTORED_FOR_RANKS.fullmatch(name)},
    )


def start_advice(output: str) -> str:
    if "cannot run srun" in output:
        return "a container may have no srun. Start from outside it: srun --container-image=... rankrun."
    return "try starting the launchers yourself, with srun rankrun."


def _is_one_of_the_launchers(request: StartRequest) -> bool:
    """Whether the options or mpirun show that something else starts the launchers of the other nodes."""
    if not request.may_detect or request.has_node_rank or "OMPI_COMM_WORLD_SIZE" in request.environ:
        return True
    return request.has_rdzv_endpoint and (request.nnodes is None or request.min_nnodes > 0)


def _has_running_steps(environ: Mapping[str, str]) -> bool:
    """Whether the job is running anything through srun at this moment."""
    argv = ["squeue", "--noheader", "--steps", f"--job={environ['SLURM_JOB_ID']}", "--format=%i"]
    try:
        steps = subprocess.run(argv, capture_output=True, text=True, timeout=_SQUEUE_SECONDS).stdout.split()
    except (OSError, subprocess.TimeoutExpired) as error:
        debug(f"squeue did not list the job's steps: {error}")
        return False
    return any(step.rpartition(".")[2].isdecimal() for step in steps)


def _srun_argv(environ: Mapping[str, str], allocation: Allocation, nnodes: int) -> list[str]:
    """The srun command for one task on each node, which gets all of the job's resources there."""
    argv = ["srun", f"--nodes={nnodes}", f"--ntasks={nnodes}", "--ntasks-per-node=1"]
    argv += ["--mpi=none", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0"]
    if nnodes < len(allocation.hosts):
        argv.append(f"--nodelist={','.join(allocation.hosts[:nnodes])}")
    gpus_per_task = environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    if allocation.tasks and gpus_per_task.isdecimal():
        argv.append(f"--gpus-per-node={int(gpus_per_task) * min(allocation.tasks)}")
    return argv


def _srun_environment(environ: Mapping[str, str], allocation: Allocation, nnodes: int) -> dict[str, str]:
    environment = {name: value for name, value in environ.items() if not _NOT_FOR_OUR_STEP.fullmatch(name)}
    model, colon, total = environ.get("SLURM_GPUS", "").rpartition(":")
    # Whether the variable is kept or unset, SLURM would ask these nodes for the whole allocation's GPUs.
    if nnodes < len(allocation.hosts) and total.isdecimal():
        environment["SLURM_GPUS"] = f"{model}{colon}{int(total) * nnodes // len(allocation.hosts)}"
    # Overlapping is needed only inside a step, and elsewhere it loses GPUs that were asked for with --gpus.
    # It is set as a variable, which releases before 20.11 ignore, whereas they would reject the option.
    if "SLURM_STEP_ID" in environ:
        environment["SLURM_OVERLAP"] = "1"
    return environment
