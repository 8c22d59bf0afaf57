"""The environment that a rank starts with: the variables that it gets, and the stale ones that it loses."""

from collections.abc import Mapping

from rankrun_preflight.ranksets import Node

# rankrun sets these for every rank, whatever values it inherited.
REPLACED = frozenset(
    "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_NAME ROLE_RANK "
    "ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
)
_SIZES = frozenset(
    "WORLD_SIZE LOCAL_WORLD_SIZE NEURON_PJRT_WORLD_SIZE NEURON_PJRT_PROCESSES_NUM_DEVICES "
    "PJRT_LOCAL_PROCESS_COUNT JAX_NUM_PROCESSES".split()
)
_IDENTITIES = frozenset(
    "RANK LOCAL_RANK NEURON_PJRT_PROCESS_INDEX PJRT_LOCAL_PROCESS_RANK JAX_PROCESS_ID".split()
)
# Users also set these on purpose, so they count as stale only together with a wrong size.
_COMPANIONS = frozenset(
    "NEURON_RT_ROOT_COMM_ID NEURONCORE_NUM_DEVICES TPU_NUM_DEVICES XRT_TPU_CONFIG "
    "JAX_COORDINATOR_ADDRESS".split()
)
# In a container image that has PyTorch, pyxis copies these from SLURM's variables.
_COPIED_FROM_SLURM = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID"}
# These describe one process too, but are never judged to be stale.
_PER_PROCESS = frozenset(
    "CLOUD_TPU_TASK_ID TPU_PROCESS_PORT TPU_PROCESS_ADDRESSES NODE_RANK NNODES JAX_COORDINATOR_IP "
    "JAX_COORDINATOR_PORT JAX_LOCAL_DEVICE_IDS".split()
)


def stale_variables(environ: Mapping[str, str], node: Node, world_size: int, nnodes: int) -> set[str]:
    """The rank variables that an earlier job left in the environment, and that contradict this job.

    A wrong size would make a rendezvous wait for ranks that do not exist. A value that fits this job is
    taken to be intended.
    """

    def fits(name: str) -> bool:
        value, is_local = environ[name].strip(), "LOCAL" in name
        if name == "NEURON_PJRT_PROCESSES_NUM_DEVICES":
            return len(value.split(",")) == world_size
        if name == "WORLD_SIZE" and value == str(nnodes):  # an older PyTorchJob counts pods
            return True
        if name in _SIZES:
            return value == str(node.nproc if is_local else world_size)
        if value == environ.get(_COPIED_FROM_SLURM.get(name, "")):
            return True
        if name == "RANK":  # a PyTorchJob sets it to the pod's index
            return value == str(node.node_rank)
        return node.nproc == 1 and value == str(0 if is_local else node.first_rank)

    stale = {name for name in environ.keys() & (_SIZES | _IDENTITIES) if not fits(name)}
    if stale & _SIZES:
        stale |= environ.keys() & (_COMPANIONS | _IDENTITIES)
    return stale


def scrubbed(environ: Mapping[str, str]) -> dict[str, str]:
    """A copy of the environment without any variable that gives a process its position in a job."""
    names = REPLACED | _SIZES | _IDENTITIES | _COMPANIONS | _PER_PROCESS
    return {n: v for n, v in environ.items() if n not in names and not n.startswith("TORCHELASTIC_")}
