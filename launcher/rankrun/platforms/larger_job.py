"""Signs that a launch is part of a larger job than the one it is about to start."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from rankrun.runtimes.tpu_slice import find_slice
from rankrun_preflight.findings import Finding
from rankrun_preflight.hardware.kernel import accelerators_present, text_of

JOB_SMALLER = "job-smaller"
_GIVE_THE_PLACE = "give --nnodes, --node-rank and --master-addr"
# The variables in which platforms that rankrun takes no place from count their nodes or processes.
_COUNTS = ("AWS_BATCH_JOB_NUM_NODES", "FLUX_JOB_NNODES", "PBS_NUM_NODES", "PMI_SIZE", "SKYPILOT_NUM_NODES")
_OF_A_COMPONENT = re.compile(r"SLURM_JOB_NUM_NODES_HET_GROUP_[0-9]+")
_CONTAINERS = ("APPTAINER_CONTAINER", "SINGULARITY_CONTAINER")


def signs_of_a_larger_job(environ: Mapping[str, str], nnodes: int) -> list[Finding]:
    """For a launch whose user has said nothing of its size."""
    size = "one node" if nnodes == 1 else f"{nnodes} nodes"
    silencer = "--standalone" if nnodes == 1 else "--nnodes"
    return [
        Finding(
            JOB_SMALLER,
            "warning",
            f"this job has {size}, but {sign}",
            f"{fix}. If it is meant so, give {silencer}.",
        )
        for sign, fix in _signs(environ, nnodes)
    ]


def _signs(environ: Mapping[str, str], nnodes: int) -> Iterator[tuple[str, str]]:
    for name in _COUNTS:
        if _count(environ, name) > nnodes:
            yield f"{name} is {environ[name].strip()}", _GIVE_THE_PLACE
    held = sum(_count(environ, name) for name in environ if _OF_A_COMPONENT.fullmatch(name))
    if held > nnodes:
        fix = "start every component with one srun, as in: srun rankrun train.py : rankrun train.py"
        yield f"the heterogeneous SLURM job has {held}", fix
    if nnodes > 1:
        return
    if index := _count(environ, "JOB_COMPLETION_INDEX"):
        yield f"this pod has index {index} in its Kubernetes Job", "give --nnodes the number of pods"
    is_cleaned = any(map(environ.get, _CONTAINERS)) and "SLURM_JOB_ID" not in environ
    if is_cleaned and re.search(r"/job_[0-9]+/step_[0-9]+", text_of(Path("/proc/self/cgroup"))):
        yield (
            "it is a task of srun whose container hides SLURM's variables",
            "leave out --cleanenv and --containall",
        )
    if "tpu" in accelerators_present() and find_slice(environ) is None:
        fix = f"set TPU_WORKER_HOSTNAMES and TPU_WORKER_ID, or {_GIVE_THE_PLACE}"
        yield "the metadata server does not say how many workers this TPU has", fix


def _count(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "").strip()
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 0
