"""Warns when the environment suggests that the job should have more nodes than rankrun is about to use."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from rankrun.runtimes.tpu import find_slice
from rankrun_preflight.findings import Finding
from rankrun_preflight.hardware import accelerators_present, text_of

JOB_SMALLER = "job-smaller"
_GIVE_OPTIONS = "give --nnodes, --node-rank and --master-addr"
# The node or process counts of platforms that rankrun does not detect.
_SIZE_VARIABLES = (
    "AWS_BATCH_JOB_NUM_NODES",
    "FLUX_JOB_NNODES",
    "PBS_NUM_NODES",
    "PMI_SIZE",
    "SKYPILOT_NUM_NODES",
)
_HET_GROUP_SIZE = re.compile(r"SLURM_JOB_NUM_NODES_HET_GROUP_[0-9]+")
_CONTAINER_VARIABLES = ("APPTAINER_CONTAINER", "SINGULARITY_CONTAINER")


def larger_job_warnings(environ: Mapping[str, str], nnodes: int) -> list[Finding]:
    """Returns the warnings for a launch whose options do not give the number of nodes."""
    size = "one node" if nnodes == 1 else f"{nnodes} nodes"
    option = "--standalone" if nnodes == 1 else "--nnodes"
    return [
        Finding(
            JOB_SMALLER,
            "warning",
            f"this job has {size}, but {evidence}",
            f"{fix}. If this size is intended, give {option}.",
        )
        for evidence, fix in _evidence(environ, nnodes)
    ]


def _evidence(environ: Mapping[str, str], nnodes: int) -> Iterator[tuple[str, str]]:
    """Yields each piece of evidence, with its fix."""
    for name in _SIZE_VARIABLES:
        if _count(environ, name) > nnodes:
            yield f"{name} is {environ[name].strip()}", _GIVE_OPTIONS
    allocated = sum(_count(environ, name) for name in environ if _HET_GROUP_SIZE.fullmatch(name))
    if allocated > nnodes:
        fix = "start every component with one srun, as in: srun rankrun train.py : rankrun train.py"
        yield f"the heterogeneous SLURM job has {allocated}", fix
    if nnodes > 1:
        return
    if index := _count(environ, "JOB_COMPLETION_INDEX"):
        yield f"this pod has index {index} in its Kubernetes Job", "set --nnodes to the number of pods"
    may_hide_slurm = any(map(environ.get, _CONTAINER_VARIABLES)) and "SLURM_JOB_ID" not in environ
    if may_hide_slurm and re.search(r"/job_[0-9]+/step_[0-9]+", text_of(Path("/proc/self/cgroup"))):
        yield (
            "it is a task of srun whose container hides SLURM's environment variables",
            "leave out --cleanenv and --containall",
        )
    if "tpu" in accelerators_present() and find_slice(environ) is None:
        fix = f"set TPU_WORKER_HOSTNAMES and TPU_WORKER_ID, or {_GIVE_OPTIONS}"
        yield "the metadata server does not say how many workers this TPU has", fix


def _count(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "").strip()
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 0
