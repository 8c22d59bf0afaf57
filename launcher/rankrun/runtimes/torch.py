"""PyTorch with torch.distributed, on gloo or NCCL. Its ranks need only torchrun's environment variables."""

from rankrun.runtimes.base import CollectiveLibrary, NodeContext, Runtime

NCCL_PACKAGES = r"nvidia-nccl-cu\d+"


class TorchRuntime(Runtime):
    packages = ("torch",)
    communication_packages = NCCL_PACKAGES
    trait = "torch-distributed"
    probe = "rankrun.ranks.probes.torch"
    benchmark = "rankrun.ranks.benchmark.torch"
    device_noun = "a GPU"
    uses_process_groups = True
    supports_gpus = True
    can_rehearse = True

    def why_not_cpu(self, context: NodeContext) -> str:
        return "The script's backend does not run on the CPU."

    def uses_accelerator(self, context: NodeContext) -> bool:
        return context.inventory.has_gpus and "nccl" in context.traits

    def collective_library(self, context: NodeContext) -> CollectiveLibrary:
        inventory, traits = context.inventory, context.traits
        if inventory.has_gpus and ("nccl" in traits or "gloo" not in traits):
            return "nccl"
        return "gloo" if inventory.kind == "cpu" or "gloo" in traits else "unknown"
