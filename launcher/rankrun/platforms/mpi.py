"""Open MPI, whose mpirun starts one launcher for each MPI rank."""

import math
import re
import zlib
from collections.abc import Mapping

from rankrun.core.membership import DetectionHints, HostShare, Membership, int_variable, port_for_job
from rankrun.platforms.hostlist import expand


def detect(environ: Mapping[str, str], hints: DetectionHints) -> Membership | None:
    if "OMPI_COMM_WORLD_SIZE" not in environ:
        return None
    size, rank = int_variable(environ, "OMPI_COMM_WORLD_SIZE"), int_variable(environ, "OMPI_COMM_WORLD_RANK")
    local_size = max(1, int_variable(environ, "OMPI_COMM_WORLD_LOCAL_SIZE", 1))
    local_rank = int_variable(environ, "OMPI_COMM_WORLD_LOCAL_RANK", 0)
    job = environ.get("PMIX_NAMESPACE") or environ.get("OMPI_MCA_ess_base_jobid")
    default_port = port_for_job(zlib.crc32(job.encode())) if job else 0
    host = environ.get("MASTER_ADDR") or ("localhost" if local_size == size else _likely_first_host(environ))
    share = HostShare(local_rank, local_size, None, math.ceil(size / local_size))
    return Membership(
        nnodes=size,
        node_rank=rank,
        host=host,
        port=int_variable(environ, "MASTER_PORT", default_port) or None,
        advice="set --master-addr to the host of MPI's rank 0.",
        share=share if local_size > 1 else None,
        one_console=True,
    )


def _likely_first_host(environ: Mapping[str, str]) -> str | None:
    """A guess at rank 0's host, since Open MPI gives no list of hosts.

    Up to version 4 it names mpirun's own host. That may be a login node, so SLURM's list is preferred.
    """
    if allocated := environ.get("SLURM_JOB_NODELIST"):
        return expand(allocated)[0]
    mpirun = re.search(r"tcp://([0-9.]+)", environ.get("OMPI_MCA_orte_hnp_uri", ""))
    return mpirun[1] if mpirun else None
