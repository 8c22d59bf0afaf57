"""Kubernetes: a PyTorchJob, a JAXJob, Kubeflow's JAX runtime, a LeaderWorkerSet, an indexed Job or a JobSet.

Kubeflow's torch runtime needs nothing here, since it sets torchrun's own PET_* environment variables.
"""

import re
import socket
from collections.abc import Mapping

from rankrun.core.membership import DetectionHints, Membership, int_variable

_LEADER_ADVICE = "the leader and every worker must start rankrun. To use this pod alone, add --standalone."
# With hostNetwork a pod has its node's name. On AWS that is made from an address, and ends in no index.
_AWS_NODE_NAME = re.compile(r"ip(-[0-9]+){4}")


def detect(environ: Mapping[str, str], hints: DetectionHints) -> Membership | None:
    if "JOB_COMPLETION_INDEX" in environ and hints.nnodes:
        return _indexed_job(environ, hints.nnodes)
    if not hints.is_selected and ("KUBERNETES_SERVICE_HOST" not in environ or "LOCAL_RANK" in environ):
        return None
    if environ.keys() >= {"JAX_NUM_PROCESSES", "JAX_PROCESS_ID", "JAX_COORDINATOR_ADDRESS"}:
        pods, index = int_variable(environ, "JAX_NUM_PROCESSES"), int_variable(environ, "JAX_PROCESS_ID")
        host = environ["JAX_COORDINATOR_ADDRESS"].rpartition(":")[0].strip("[]")
        return Membership(pods, index, host or None)
    if environ.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR"}:  # here RANK numbers the pods
        pods = hints.nnodes or int_variable(environ, "WORLD_SIZE")
        port = int_variable(environ, "MASTER_PORT", 0)
        return Membership(pods, int_variable(environ, "RANK"), environ["MASTER_ADDR"], port or None)
    if environ.keys() >= {"NUM_PROCESSES", "PROCESS_ID", "COORDINATOR_ADDRESS"}:
        pods, index = int_variable(environ, "NUM_PROCESSES"), int_variable(environ, "PROCESS_ID")
        host = environ["COORDINATOR_ADDRESS"].partition(":")[0]  # the script itself will use the port
        return Membership(pods, index, host)
    if environ.keys() >= {"LWS_GROUP_SIZE", "LWS_WORKER_INDEX", "LWS_LEADER_ADDRESS"}:
        pods, index = int_variable(environ, "LWS_GROUP_SIZE"), int_variable(environ, "LWS_WORKER_INDEX")
        return Membership(pods, index, environ["LWS_LEADER_ADDRESS"], advice=_LEADER_ADVICE)
    return None


def _indexed_job(environ: Mapping[str, str], nnodes: int) -> Membership:
    """A pod of an indexed Job, or of a JobSet, in each of whose Jobs the index starts from 0."""
    jobs = max(1, int_variable(environ, "JOBSET_REPLICAS", 1))
    job = int_variable(environ, "JOB_INDEX") if jobs > 1 else 0
    index = int_variable(environ, "JOB_COMPLETION_INDEX")
    host = environ.get("MASTER_ADDR")
    if not host:
        # A pod is called <job>-<index>, and a JobSet's Job is called <set>-<replicated job>-<job index>.
        own_suffix, first_suffix = (f"-{job}-{index}", "-0-0") if jobs > 1 else (f"-{index}", "-0")
        pod, dot, domain = socket.getfqdn().partition(".")
        if pod.endswith(own_suffix) and not _AWS_NODE_NAME.fullmatch(pod):
            host = pod.removesuffix(own_suffix) + first_suffix + dot + domain
    return Membership(
        nnodes=nnodes,
        node_rank=job * (nnodes // jobs) + index,
        host=host,
        port=int_variable(environ, "MASTER_PORT", 0) or None,
        advice="give the pods a headless service as their subdomain, so that they can resolve pod 0's name.",
    )
