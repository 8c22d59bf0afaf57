"""How the model is run: the settings and their valid values."""

from dataclasses import dataclass

CHOICES: dict[str, tuple[str | int, ...]] = {
    "workload": ("training", "inference"),
    "zero": (0, 1, 2, 3),
    "engine": ("auto", "ddp", "fsdp1", "fsdp2", "deepspeed", "megatron"),
    "precision": ("fp32", "bf16-mixed", "fp16-mixed", "bf16", "fp16"),
    "gradient_precision": ("auto", "fp32", "16-bit"),
    "quantization": ("none", "fp8", "int8", "int4"),
    "optimizer": ("adam", "adamw", "adam-8bit", "adafactor", "lion", "muon", "sgd-momentum", "sgd"),
    "optimizer_step": ("foreach", "fused", "loop", "in-backward"),
    "activation_checkpointing": ("none", "selective", "alternate", "full", "offload"),
    "attention": ("flash", "eager"),
    "loss": ("full", "kernel", "chunked", "fused"),
    "offload": ("none", "optimizer", "weights", "components"),
    "loading": ("sharded", "whole", "transformers"),
    "kv_cache": ("auto", "fp8"),
    "sampler": ("greedy", "kernel", "sorting"),
}
MAX_COUNT = 1 << 31
LORA_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")


@dataclass(frozen=True)
class Settings:
    """A job with every gap filled. The defaults are those of a plain PyTorch loop."""

    workload: str = "training"
    world_size: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    virtual_stages: int = 1  # on each pipeline rank
    sequence_parallel: bool = True  # under TP, norms and residuals are split by token too
    zero: int = 0
    engine: str = "auto"  # what holds and shards the state
    shard_size: int = 0  # ranks that share one copy of the state; 0 for all replicas
    micro_batch: int = 1  # in inference, sequences that the KV cache must hold at once
    seq_len: int = 2048
    grad_accum: int = 0  # micro-batches in a step; 0 for one, or for enough to fill a pipeline
    precision: str = "bf16-mixed"
    gradient_precision: str = "auto"
    quantization: str = "none"  # of frozen weights
    optimizer: str = "adam"
    optimizer_step: str = "foreach"
    lora_rank: int = 0
    lora_targets: tuple[str, ...] = ("q", "v")
    activation_checkpointing: str = "none"
    attention: str = "flash"
    loss: str = "full"
    loss_chunks: int = 8
    offload: str = "none"  # "weights" takes the optimizer's state along; "components" are a pipeline's
    compile: bool = False
    loading: str = "sharded"
    kv_cache: str = "auto"
    prefill_tokens: int = 0  # in one forward pass; 0 for all
    max_sequences: int = 0  # sampled in one step; 0 for the micro-batch
    sampler: str = "greedy"
    memory_fraction: float = 1.0  # of the device, that the framework allows itself

    @property
    def replicas(self) -> int:
        """Ranks that would hold the same weights, unsharded."""
        return self.world_size // (self.tp * self.pp)

    @property
    def shards(self) -> int:
        """Ranks among which ZeRO shards."""
        return self.shard_size or self.replicas

    @property
    def expert_ways(self) -> int:
        """How far EP splits the experts beyond TP. Where the two share ranks, it takes TP's place."""
        return max(1, min(self.ep, self.replicas))
