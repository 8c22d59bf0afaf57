"""What a torch-xla process needs. inside/xla_spawn.py keeps it from spawning again."""

from rankrun.runtimes import tpu
from rankrun.runtimes.setting import NodeContext, RankPosition


def variables(setting: NodeContext, seat: RankPosition) -> dict[str, str]:
    given = {}
    if setting.inventory.kind == "tpu" and "PJRT_DEVICE" not in setting.environ:
        given["PJRT_DEVICE"] = "TPU"  # else a missing libtpu means a silent fall-back to the CPU
    if setting.nproc > 1:
        given |= {
            "PJRT_LOCAL_PROCESS_RANK": str(seat.local_rank),
            "PJRT_LOCAL_PROCESS_COUNT": str(setting.nproc),
        }
    # 7x has a fourth axis, which torch-xla adds by itself but cannot read.
    if setting.inventory.family != "v7x":
        given |= tpu.variables(setting, seat.local_rank)
    return given
