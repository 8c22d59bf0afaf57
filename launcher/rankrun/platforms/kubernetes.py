"""Pods of a PyTorchJob, a JAXJob, Kubeflow's JAX runtime, a LeaderWorkerSet, an indexed Job or a JobSet.

Kubeflow's torch runtime needs nothing here, since it sets torchrun's own PET_* variables.
"""

import re
import socket
from collections.abc import Mapping

from rankrun.core.membership import Membership, PlatformValue, number

_LEADER_ADVICE = "the leader and every worker must start rankrun; to use this pod alone, add --standalone."
# On the network of its node, a pod has that name, which in AWS is made of an address.
_NAME_OF_A_NODE = re.compile(r"ip(-[0-9]+){4}")


def find(environ: Mapping[str, str], told: PlatformValue) -> Membership | None:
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
    if environ.keys() >= {"NUM_PROCESSES", "PROCESS_ID", "COORDINATOR_ADDRESS"}:  # its port is the script's
        pods, first = number(environ, "NUM_PROCESSES"), environ["COORDINATOR_ADDRESS"].partition(":")[0]
        return Membership(pods, number(environ, "PROCESS_ID"), first)
    if environ.keys() >= {"LWS_GROUP_SIZE", "LWS_WORKER_INDEX", "LWS_LEADER_ADDRESS"}:
        pods, index = number(environ, "LWS_GROUP_SIZE"), number(environ, "LWS_WORKER_INDEX")
        return Membership(pods, index, environ["LWS_LEADER_ADDRESS"], advice=_LEADER_ADVICE)
    return None


def _indexed(environ: Mapping[str, str], nnodes: int) -> Membership:
    """Pods are called <job>-<index>, and a JobSet's jobs <set>-<replicated job>-<job index>."""
    jobs = max(1, number(environ, "JOBSET_REPLICAS", 1))
    job = number(environ, "JOB_INDEX") if jobs > 1 else 0  # the index restarts in each job
    index, host = number(environ, "JOB_COMPLETION_INDEX"), environ.get("MASTER_ADDR")
    if not host:
        pod, dot, domain = socket.getfqdn().partition(".")
        own, first = (f"-{job}-{index}", "-0-0") if jobs > 1 else (f"-{index}", "-0")
        if pod.endswith(own) and not _NAME_OF_A_NODE.fullmatch(pod):
            host = pod.removesuffix(own) + first + dot + domain
    return Membership(
        nnodes=nnodes,
        node_rank=job * (nnodes // jobs) + index,
        host=host,
        port=number(environ, "MASTER_PORT", 0) or None,
        advice="give the pods a headless service as their subdomain, so that they can find the first.",
    )
