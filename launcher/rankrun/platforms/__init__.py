"""Who the launchers of a job are: told by the variables of whatever started them, or started by a driver."""

from collections.abc import Callable, Mapping

from rankrun.core.membership import Membership, PlatformValue
from rankrun.platforms import kubernetes, mpi, sagemaker, slurm, tpu_pod

# The innermost comes first: mpirun may run under SLURM.
FINDERS: dict[str, Callable[[Mapping[str, str], PlatformValue], Membership | None]] = {
    "mpi": mpi.find,
    "slurm": slurm.find,
    "tpu-pod": tpu_pod.find,
    "sagemaker": sagemaker.find,
    "kubernetes": kubernetes.find,
}
PLATFORMS = ("local", "ssh", "ray", *FINDERS)
