"""SLURM. A task of srun is a launcher; in a batch script or an salloc shell, a driver calls srun."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from rankrun.core.membership import HostShare, Membership, PlatformValue, number, port_of_job
from rankrun.platforms.hostlist import MAX_HOSTS, expand

# The numbers of the batch, external and interactive steps lie above those of real ones.
_LAST_STEP = 0xFFFFFFF0
_SQUEUE_SECONDS = 10
# These would divide the allocation among tasks, or put words before each line.
_NOT_FOR_OUR_STEP = re.compile(
    r"SLURM_(NTASKS.*|NPROCS|CPU_BIND.*|.*_PER_TASK|.*_BIND|DISTRIBUTION|LABELIO|UNBUFFEREDIO|STD.*MODE|EXACT)"
    r"|SRUN_CPUS_PER_TASK"
)
_BINDING_VARIABLES = ("SLURM_TRES_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURMD_TRES_BIND")
_GPUS_PER_TASK = re.compile(r"(?:\bgpu(?::[\w.-]+)?[:=]|per_task:)([0-9]+)\b")


@dataclass(frozen=True)
class Allocation:
    """`tasks` is by node, and empty unless several on a node were asked for."""

    hosts: list[str]
    tasks: list[int]
    is_here: bool


def find(environ: Mapping[str, str], told: PlatformValue) -> Membership | None:
    if in_task(environ):
        return _task(environ)
    if (held := allocation(environ)) and held.is_here:
        return Membership(1, 0, "localhost", nproc=held.tasks[0] if held.tasks else None, fills_gpus=True)
    return None


def in_task(environ: Mapping[str, str]) -> bool:
    """A batch script has SLURM_PROCID too, and `srun --pty` gives a shell of which only one takes input."""
    step = environ.get("SLURM_STEP_ID") or environ.get("SLURM_STEPID") or ""
    is_step = int(step) <= _LAST_STEP if step.isdecimal() else "SLURM_STEP_NODELIST" in environ
    return is_step and "SLURM_PROCID" in environ and not _is_pty_shell(environ)


def _is_pty_shell(environ: Mapping[str, str]) -> bool:
    """The tasks of an srun typed in that shell inherit its variables, but not its terminal."""
    if "SLURM_PTY_PORT" not in environ or environ["SLURM_PROCID"] != "0":
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def has_own_gpus(environ: Mapping[str, str], granted: int, tasks_here: int) -> bool:
    """Whether a task's mask names GPUs of its own, and not those that its host's tasks share."""
    binding = " ".join(environ.get(name, "") for name in _BINDING_VARIABLES)
    if "none" in binding or not granted:
        return False
    on_node = number(environ, "SLURM_GPUS_ON_NODE", tasks_here)
    if granted == 1 or granted < min(on_node, tasks_here):
        return True
    if "OMPI_COMM_WORLD_SIZE" in environ:  # mpirun passes on the variables and the mask of its allocation
        return False
    # A mask of another length than was asked for has been set by a wrapper.
    asked = _GPUS_PER_TASK.findall(f"gpu:{environ.get('SLURM_GPUS_PER_TASK', '')} {binding}")
    return str(granted) in asked or ("mask_gpu" in binding and granted < on_node)


def has_steps(environ: Mapping[str, str]) -> bool:
    """Whether the job runs something through srun just now."""
    argv = ["squeue", "--noheader", "--steps", f"--job={environ['SLURM_JOB_ID']}", "--format=%i"]
    try:
        steps = subprocess.run(argv, capture_output=True, text=True, timeout=_SQUEUE_SECONDS).stdout.split()
    except (OSError, subprocess.TimeoutExpired):
        return False
    return any(step.rpartition(".")[2].isdecimal() for step in steps)


def of_the_users_tasks(environ: Mapping[str, str]) -> dict[str, str]:
    """What our own step loses, and scripts read to size their loaders."""
    return {name: value for name, value in environ.items() if re.fullmatch(r"SLURM_.PUS_PER_TASK", name)}


def allocation(environ: Mapping[str, str]) -> Allocation | None:
    """For a shell that holds one, and has started no task in it."""
    names = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    if not names or "SLURM_JOB_ID" not in environ or in_task(environ):
        return None
    hosts = expand(names)
    # Unless tasks were asked for, SLURM_TASKS_PER_NODE counts CPUs.
    asked = number(environ, "SLURM_NTASKS", 0) > len(hosts) or number(environ, "SLURM_NTASKS_PER_NODE", 1) > 1
    tasks = task_counts(environ.get("SLURM_TASKS_PER_NODE", "")) if asked else []
    return Allocation(
        hosts, tasks if len(tasks) == len(hosts) else [], hosts == [environ.get("SLURMD_NODENAME")]
    )


def srun(environ: Mapping[str, str], held: Allocation, nnodes: int) -> tuple[list[str], dict[str, str]]:
    """The command and the environment for one task on each node, with all that the job has there."""
    argv = ["srun", f"--nodes={nnodes}", f"--ntasks={nnodes}", "--ntasks-per-node=1"]
    argv += ["--mpi=none", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0"]
    if nnodes < len(held.hosts):
        argv.append(f"--nodelist={','.join(held.hosts[:nnodes])}")
    if held.tasks and (each := environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]).isdecimal():
        argv.append(f"--gpus-per-node={int(each) * min(held.tasks)}")
    kept = {name: value for name, value in environ.items() if not _NOT_FOR_OUR_STEP.fullmatch(name)}
    model, colon, total = environ.get("SLURM_GPUS", "").rpartition(":")
    # With or without the variable, SLURM would ask these nodes for the GPUs of all.
    if nnodes < len(held.hosts) and total.isdecimal():
        kept["SLURM_GPUS"] = f"{model}{colon}{int(total) * nnodes // len(held.hosts)}"
    # As a variable, which releases before 20.11 pass over. Overlapping is needed only inside a step, and
    # elsewhere loses GPUs that were asked for with --gpus.
    overlap = {"SLURM_OVERLAP": "1"} if "SLURM_STEP_ID" in environ else {}
    return argv, {**kept, **overlap}


def task_counts(text: str) -> list[int]:
    """`3,1(x2)` is 3, 1 and 1."""
    counts: list[int] = []
    for part in filter(None, text.split(",")):
        match = re.fullmatch(r"([0-9]{1,6})(?:\(x([0-9]{1,5})\))?", part.strip())
        if not match or len(counts) > MAX_HOSTS:
            raise ValueError(f"{text[:60]!r} is not a list of task counts")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _task(environ: Mapping[str, str]) -> Membership:
    # In a smaller step, the variables without STEP still describe the whole job.
    def of_step(name: str) -> str:
        return environ.get(f"SLURM_STEP_{name}") or environ.get(f"SLURM_{name}", "")

    hosts = expand(of_step("NODELIST") or environ.get("SLURM_JOB_NODELIST", "localhost"))
    total = number(environ, "SLURM_STEP_NUM_TASKS", number(environ, "SLURM_NTASKS", 1))
    counts = task_counts(of_step("TASKS_PER_NODE")) or [max(1, total // len(hosts))] * len(hosts)
    node = number(environ, "SLURM_NODEID", number(environ, "SLURM_PROCID") // counts[0])
    local = number(environ, "SLURM_LOCALID", 0)
    if len(counts) != len(hosts) or node >= len(hosts):
        raise ValueError(f"they give {len(hosts)} hosts, {len(counts)} task counts and node number {node}")
    job, step = number(environ, "SLURM_JOB_ID", 0), number(environ, "SLURM_STEP_ID", 0)
    shares = max(counts) > 1
    return Membership(
        nnodes=sum(counts),
        node_rank=sum(counts[:node]) + local,  # SLURM_PROCID may go round the hosts
        host=hosts[0],
        port=port_of_job(job * 61 + step),
        id=f"{job}.{step}",
        names=tuple(host for host, count in zip(hosts, counts, strict=True) for _ in range(count)),
        advice="every task of this srun must start rankrun; for a job of its own in each, add --standalone.",
        fills_gpus=not shares,
        share=HostShare(local, counts[node], node, len(hosts)) if shares else None,
        one_console=True,
    )
