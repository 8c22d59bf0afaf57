"""What a process on AWS Neuron needs. torch-xla derives the rest from torchrun's variables, on import."""

from rankrun.runtimes.setting import NodeContext, RankPosition
from rankrun_preflight.hardware.neuron import visible_cores

ROOT_PORT = 62182
_EFA = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}
_LOOPBACK = ("localhost:", "127.", "[::1]")


def variables(setting: NodeContext, seat: RankPosition) -> dict[str, str]:
    given = {} if "PJRT_DEVICE" in setting.environ else {"PJRT_DEVICE": "NEURON"}
    if setting.drives_many:
        return given | variables_for_many_cores(setting, seat, seat.port)
    # torch-xla picks each rank's core from the mask, which must list one for each rank and no more.
    if (cores := visible_cores(setting.environ)) and len(cores) > setting.nproc:
        given["NEURON_RT_VISIBLE_CORES"] = ",".join(map(str, cores[: setting.nproc]))
        given["RANKRUN_NEURON_MASK"] = setting.environ["NEURON_RT_VISIBLE_CORES"]
    return given | _for_any_framework(setting, seat, seat.port)


def variables_for_many_cores(setting: NodeContext, seat: RankPosition, root_port: int) -> dict[str, str]:
    """For JAX and SPMD, which derive nothing. Every host is taken to have as many cores as this one."""
    given, share = _for_any_framework(setting, seat, root_port), setting.share(seat.local_rank)
    if share and seat.world_size > 1:
        given["NEURON_PJRT_PROCESS_INDEX"] = str(seat.rank)
        counts = ",".join([str(len(share))] * seat.world_size)
        given["NEURON_PJRT_PROCESSES_NUM_DEVICES"] = setting.environ.get(
            "NEURON_PJRT_PROCESSES_NUM_DEVICES", counts
        )
    if share and setting.nproc > 1:
        cores = visible_cores(setting.environ) or range(setting.inventory.count)
        given["NEURON_RT_VISIBLE_CORES"] = ",".join(map(str, cores[share.start : share.stop]))
    return given


def _for_any_framework(setting: NodeContext, seat: RankPosition, root_port: int) -> dict[str, str]:
    defaults = dict(_EFA) if setting.nnodes > 1 else {}
    # The runtime must agree with the compiler.
    if setting.inventory.family in ("trn2", "trn3") and "picks-device" not in setting.traits:
        size = str(setting.inventory.logical_core_size)
        defaults |= {"NEURON_LOGICAL_NC_CONFIG": size, "NEURON_RT_VIRTUAL_CORE_SIZE": size}
    given = {name: value for name, value in defaults.items() if name not in setting.environ}
    root = setting.environ.get("NEURON_RT_ROOT_COMM_ID")
    if not root or (setting.nnodes > 1 and root.startswith(_LOOPBACK)):
        given["NEURON_RT_ROOT_COMM_ID"] = f"{seat.bracketed_host}:{root_port}"
    return given
