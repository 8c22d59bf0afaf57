"""A job as the estimates see it: what its settings come to in bytes, tokens and shards."""

from dataclasses import dataclass
from functools import cached_property

from rankrun_preflight.memory.presets import Preset
from rankrun_preflight.memory.settings import Settings

from ..device import Kind
from ..models.shape import share

FP32, HALF = 4, 2
QUANTISED_BYTES = {"fp8": 1, "int8": 1, "int4": 0.5}
# Moments for each parameter. Adafactor's row and column statistics are too small to count.
MOMENTS = {
    **dict.fromkeys(("adam", "adamw", "adam-8bit"), 2),
    **dict.fromkeys(("lion", "muon", "sgd-momentum"), 1),
    **dict.fromkeys(("adafactor", "sgd"), 0),
}


@dataclass(frozen=True)
class Setup:
    settings: Settings
    framework: Preset
    kind: Kind
    packed_bytes: float = 0  # of a quantised weight with its scales, where the checkpoint tells

    @cached_property
    def engine(self) -> str:
        settings = self.settings
        if settings.engine.startswith("fsdp") and settings.zero < 2:
            return "ddp"
        if settings.engine not in ("auto", "ddp"):
            return settings.engine
        if settings.zero >= 2:
            return "fsdp2"
        return "megatron" if settings.engine == "auto" and settings.tp * settings.pp > 1 else "ddp"

    @cached_property
    def trains(self) -> bool:
        return self.settings.workload == "training"

    @cached_property
    def adapts(self) -> bool:
        """The model's own weights are frozen, and adapters are trained."""
        return self.trains and self.settings.lora_rank > 0

    @cached_property
    def mixed(self) -> bool:
        return self.trains and self.settings.precision.endswith("-mixed")

    @cached_property
    def fsdp(self) -> bool:
        return self.engine.startswith("fsdp")

    @cached_property
    def fused(self) -> bool:
        compiled = self.settings.compile and not self.framework.compiler
        return self.framework.fused_kernels or compiled

    @cached_property
    def compute_bytes(self) -> int:
        return FP32 if self.settings.precision == "fp32" else HALF

    @cached_property
    def weight_bytes(self) -> int:
        """Of a trained weight. DeepSpeed and Megatron keep their fp32 copy with the optimizer instead."""
        return FP32 if self.mixed and self.engine not in ("deepspeed", "megatron") else self.compute_bytes

    @cached_property
    def autocasts(self) -> bool:
        """Every product casts its fp32 weight and input for itself, and keeps both casts."""
        return self.mixed and self.engine == "ddp" and not self.adapts

    @cached_property
    def stream_bytes(self) -> int:
        """Of the hidden state between blocks."""
        return FP32 if self.autocasts else self.compute_bytes

    @cached_property
    def frozen_matrix_bytes(self) -> float:
        return self.packed_bytes or QUANTISED_BYTES.get(self.settings.quantization, self.compute_bytes)

    @cached_property
    def gradient_bytes(self) -> int:
        if self.engine == "ddp" or self.settings.gradient_precision == "auto":
            return FP32 if self.mixed and self.engine == "megatron" else self.weight_bytes
        if self.fsdp:
            return self.weight_bytes  # the setting is that of the reduction
        return FP32 if self.settings.gradient_precision == "fp32" else self.compute_bytes

    @cached_property
    def master_bytes(self) -> int:
        """DeepSpeed has an fp32 copy whatever the weights are."""
        wanted = self.mixed or self.engine == "deepspeed"
        return FP32 if wanted and self.weight_bytes < FP32 else 0

    @cached_property
    def moment_bytes(self) -> int:
        """Of all the moments of one parameter."""
        each = 1 if self.settings.optimizer == "adam-8bit" else self.master_bytes or self.weight_bytes
        return MOMENTS[self.settings.optimizer] * each

    @cached_property
    def micro_batches(self) -> int:
        return self.settings.grad_accum or (1 if self.settings.pp == 1 else 2 * self.settings.pp)

    @cached_property
    def gradients_stay(self) -> bool:
        """They are there when a forward pass begins, so that new ones are added to them."""
        whole_step = self.engine == "megatron" or self.framework.compiler == "neuron"
        preallocated = self.engine == "deepspeed" and self.settings.zero == 3
        return whole_step or preallocated or self.micro_batches > 1

    @cached_property
    def tokens(self) -> int:
        """In one forward pass on one rank."""
        settings = self.settings
        tokens = share(settings.micro_batch * settings.seq_len, settings.cp)
        return tokens if self.trains else min(tokens, settings.prefill_tokens or tokens)

    @cached_property
    def stream_tokens(self) -> int:
        """Of those, the ones whose hidden state this rank holds between blocks."""
        return share(self.tokens, self.settings.tp if self.settings.sequence_parallel else 1)

    @cached_property
    def vocabulary_ways(self) -> int:
        return self.settings.tp if self.framework.splits_vocabulary else 1

    def shards(self, from_stage: int, experts: bool = False) -> int:
        """Ranks that share state which ZeRO shards from that stage on. FSDP shards all of it at rest."""
        settings = self.settings
        if settings.zero < from_stage and not self.fsdp:
            return 1
        if experts:
            return max(1, min(settings.shards, settings.replicas // settings.expert_ways))
        return settings.shards
