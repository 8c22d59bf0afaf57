"""Open MPI, whose mpirun starts a launcher for each of its ranks."""

import re
import zlib
from collections.abc import Mapping

from rankrun.core.membership import HostShare, Membership, PlatformValue, number, port_of_job
from rankrun.platforms.hostlist import expand


def find(environ: Mapping[str, str], told: PlatformValue) -> Membership | None:
    if "OMPI_COMM_WORLD_SIZE" not in environ:
        return None
    size, rank = number(environ, "OMPI_COMM_WORLD_SIZE"), number(environ, "OMPI_COMM_WORLD_RANK")
    here = max(1, number(environ, "OMPI_COMM_WORLD_LOCAL_SIZE", 1))
    job = environ.get("PMIX_NAMESPACE") or environ.get("OMPI_MCA_ess_base_jobid")
    local_rank = number(environ, "OMPI_COMM_WORLD_LOCAL_RANK", 0)
    return Membership(
        nnodes=size,
        node_rank=rank,
        host=environ.get("MASTER_ADDR") or ("localhost" if here == size else _likely_first_host(environ)),
        port=number(environ, "MASTER_PORT", port_of_job(zlib.crc32(job.encode())) if job else 0) or None,
        advice="give --master-addr the host of MPI's rank 0.",
        share=HostShare(local_rank, here, None, -(-size // here)) if here > 1 else None,
        one_console=True,
    )


def _likely_first_host(environ: Mapping[str, str]) -> str | None:
    """There is no list of peers. Up to version 4 mpirun's own host is named, which may be a login node."""
    if allocated := environ.get("SLURM_JOB_NODELIST"):
        return expand(allocated)[0]
    mpirun = re.search(r"tcp://([0-9.]+)", environ.get("OMPI_MCA_orte_hnp_uri", ""))
    return mpirun[1] if mpirun else None
