"""Pods of a PyTorchJob, of Kubeflow's JAX runtime, or of an indexed Job or a JobSet.

Kubeflow's torch runtime needs nothing here, since it sets torchrun's own PET_* variables.
"""

import re
import socket
from collections.abc import Mapping

from rankrun.platforms.membership import Membership, Told, number


def find(environ: Mapping[str, str], told: Told) -> Membership | None:
    if "JOB_COMPLETION_INDEX" in environ and told.nnodes:
        return _indexed(environ, told.nnodes)
    if not told.is_named and ("KUBERNETES_SERVICE_HOST" not in environ or "LOCAL_RANK" in environ):
        return None
    if environ.keys() >= {"JAX_NUM_PROCESSES", "JAX_PROCESS_ID", "JAX_COORDINATOR_ADDRESS"}:
        host = environ["JAX_COORDINATOR_ADDRESS"].rpartition(":")[0].strip("[]") or None
        return Membership(number(environ, "JAX_NUM_PROCESSES"), number(environ, "JAX_PROCESS_ID"), host)
    if environ.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR"}:  # RANK is the pod's
        pods, port = told.nnodes or number(environ, "WORLD_SIZE"), number(environ, "MASTER_PORT", 0)
        return Membership(pods, number(environ, "RANK"), environ["MASTER_ADDR"], port or None)
    return None


def _indexed(environ: Mapping[str, str], nnodes: int) -> Membership:
    """Pods are called <job>-<index>, and a JobSet's jobs <set>-<replicated job>-<job index>."""
    jobs = max(1, number(environ, "JOBSET_REPLICAS", 1))
    job = number(environ, "JOB_INDEX") if jobs > 1 else 0  # the index restarts in each job
    host = environ.get("MASTER_ADDR")
    if not host:
        pod, dot, domain = socket.getfqdn().partition(".")
        first, found = re.subn(r"-\d+-\d+$" if jobs > 1 else r"-\d+$", "-0-0" if jobs > 1 else "-0", pod)
        host = first + dot + domain if found else None
    return Membership(
        nnodes=nnodes,
        node_rank=job * (nnodes // jobs) + number(environ, "JOB_COMPLETION_INDEX"),
        host=host,
        port=number(environ, "MASTER_PORT", 0) or None,
        advice="give the pods a headless service as their subdomain, so that they can find the first.",
    )
