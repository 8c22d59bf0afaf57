"""torch-xla on AWS Neuron (Trainium and Inferentia), and the Neuron variables that JAX needs too.

On import, torch-xla derives the remaining Neuron variables from torchrun's.
"""

from rankrun.runtimes.base import NodeContext, RankPosition
from rankrun.runtimes.xla import TorchXlaRuntime
from rankrun_preflight.hardware import visible_cores

NEURON_PACKAGES = r"libneuronxla|neuronx-(cc|distributed)|(torch|jax)-neuronx"
# The usual port of the root communicator, which is the Neuron runtime's rendezvous.
ROOT_PORT = 62182
_EFA_DEFAULTS = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}
_LOOPBACK_PREFIXES = ("localhost:", "127.", "[::1]")


class NeuronRuntime(TorchXlaRuntime):
    communication_packages = NEURON_PACKAGES
    preferred_port = ROOT_PORT
    device_noun = "a NeuronCore"
    requires_accelerator = True
    restricts_parallel_layout = True

    def variables(self, context: NodeContext, position: RankPosition) -> dict[str, str]:
        variables = {} if "PJRT_DEVICE" in context.environ else {"PJRT_DEVICE": "NEURON"}
        if context.drives_many:
            return variables | multi_device_variables(context, position, position.port)
        # torch-xla picks each rank's NeuronCore from the mask, which must list exactly one for each rank.
        if (cores := visible_cores(context.environ)) and len(cores) > context.nproc:
            variables["NEURON_RT_VISIBLE_CORES"] = ",".join(map(str, cores[: context.nproc]))
            variables["RANKRUN_NEURON_MASK"] = context.environ["NEURON_RT_VISIBLE_CORES"]
        return variables | _common_variables(context, position, position.port)


def multi_device_variables(context: NodeContext, position: RankPosition, root_port: int) -> dict[str, str]:
    """The variables for a rank with several NeuronCores, under JAX or SPMD, neither of which derives any.

    Every host is assumed to have as many NeuronCores as this one.
    """
    variables, share = _common_variables(context, position, root_port), context.share(position.local_rank)
    if share and position.world_size > 1:
        variables["NEURON_PJRT_PROCESS_INDEX"] = str(position.rank)
        counts = ",".join([str(len(share))] * position.world_size)
        variables["NEURON_PJRT_PROCESSES_NUM_DEVICES"] = context.environ.get(
            "NEURON_PJRT_PROCESSES_NUM_DEVICES", counts
        )
    if share and context.nproc > 1:
        cores = visible_cores(context.environ) or range(context.inventory.count)
        variables["NEURON_RT_VISIBLE_CORES"] = ",".join(map(str, cores[share.start : share.stop]))
    return variables


def _common_variables(context: NodeContext, position: RankPosition, root_port: int) -> dict[str, str]:
    defaults = dict(_EFA_DEFAULTS) if context.nnodes > 1 else {}
    # The Neuron runtime and the compiler must agree on the size of a logical NeuronCore.
    if context.inventory.family in ("trn2", "trn3") and "picks-device" not in context.traits:
        size = str(context.inventory.logical_core_size)
        defaults |= {"NEURON_LOGICAL_NC_CONFIG": size, "NEURON_RT_VIRTUAL_CORE_SIZE": size}
    variables = {name: value for name, value in defaults.items() if name not in context.environ}
    root = context.environ.get("NEURON_RT_ROOT_COMM_ID")
    if not root or (context.nnodes > 1 and root.startswith(_LOOPBACK_PREFIXES)):
        variables["NEURON_RT_ROOT_COMM_ID"] = f"{position.bracketed_host}:{root_port}"
    return variables
