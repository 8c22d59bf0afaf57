"""torch-xla, on TPUs or the CPU. Inside a rank, `inrank.compat.xla.spawn` keeps it from spawning again."""

from collections.abc import Mapping

from rankrun.runtimes import tpu
from rankrun.runtimes.base import NodeContext, RankPosition, Runtime
from rankrun_preflight.hardware import PROCESSES_PER_CHIP, Inventory


class TorchXlaRuntime(Runtime):
    """What torch-xla does on every kind of device. The Neuron runtime builds on it too."""

    packages = ("torch", "torch-xla")
    trait = "xla-distributed"
    probe = "rankrun.ranks.probes.xla"
    uses_torch_xla = True

    def forces_cpu(self, environ: Mapping[str, str]) -> bool:
        return environ.get("PJRT_DEVICE") == "CPU"

    def wants_cpu(self, context: NodeContext) -> bool:
        return self.forces_cpu(context.environ)

    def why_not_cpu(self, context: NodeContext) -> str:
        variable = context.inventory.settings.xla_insists
        return f"{variable} rules out the CPU." if variable else ""

    def uses_accelerator(self, context: NodeContext) -> bool:
        return context.inventory.kind in ("tpu", "neuron")

    def drives_many(self, context: NodeContext) -> bool:
        traits = context.traits
        if "xla-spmd" in traits or context.environ.get("XLA_USE_SPMD") == "1":
            return True
        # A single rank on a TPU host may spawn a process for each chip by itself.
        may_spawn = "xmp-spawn" in traits or ("xla-counts-processes" in traits and context.nproc_is_default)
        return may_spawn and context.nproc == 1 and context.inventory.kind == "tpu"


class XlaRuntime(TorchXlaRuntime):
    communication_packages = tpu.LIBTPU_PACKAGES

    def variables(self, context: NodeContext, position: RankPosition) -> dict[str, str]:
        variables = {}
        if context.inventory.kind == "tpu" and "PJRT_DEVICE" not in context.environ:
            variables["PJRT_DEVICE"] = "TPU"  # otherwise a missing libtpu means a silent fallback to the CPU
        if context.nproc > 1:
            variables["PJRT_LOCAL_PROCESS_RANK"] = str(position.local_rank)
            variables["PJRT_LOCAL_PROCESS_COUNT"] = str(context.nproc)
        if _reads_tpu_topology(context.inventory):
            variables |= tpu.topology_variables(context, position.local_rank)
        return variables

    def ranks_per_device(self, inventory: Inventory) -> int:
        return PROCESSES_PER_CHIP.get(inventory.family, 1)

    def tpu_rank_counts(self, context: NodeContext) -> tuple[int, ...]:
        inventory = context.inventory
        finest = inventory.count * self.ranks_per_device(inventory)  # torch-xla makes this division by itself
        ours = tpu.divisions(context) if _reads_tpu_topology(inventory) else ()
        return tuple(sorted({1, finest, *ours}))

    def takes_tpu_lock(self, context: NodeContext) -> bool:
        return False


def _reads_tpu_topology(inventory: Inventory) -> bool:
    """TPU 7x has a fourth axis, which torch-xla adds by itself but cannot read from the environment."""
    return inventory.family != "v7x"
