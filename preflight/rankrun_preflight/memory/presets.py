"""The presets: each framework's defaults, and the habits of its code that no option describes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, eq=False)
class Preset:
    name: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Defaults that differ between its releases or its own recipes, and so support no refusal.
    unsettled: tuple[str, ...] = ()
    compiler: Literal["", "xla", "neuron"] = ""  # of the whole step
    fused_kernels: bool = False  # norms and gated activations keep only their inputs
    expands_kv: bool = False  # copies KV heads up to the number of query heads ahead of attention
    # What "selective" checkpointing keeps.
    selective: Literal["products", "every-other-product", "all-but-scores"] = "products"
    splits_vocabulary: bool = True  # under TP, in the embedding and the loss
    # How a full loss treats the logits: it widens them to fp32, and may also copy them to shift them by a
    # token, or work on one fp32 copy in place.
    logits: Literal["widened", "shifted", "in-place"] = "widened"
    communicators: int = 1  # for a tensor-parallel group
    highest_zero: int = 3
    # How far a real run's activations, logits and buffers have been seen to lie from the estimate.
    spread: float = 0.2


_MEGATRON_STYLE = {"engine": "megatron", "precision": "bf16-mixed", "optimizer_step": "fused", "loss": "full"}

PLAIN = Preset()
PRESETS = {
    framework.name: framework
    for framework in (
        Preset(
            "torchtitan",
            {
                "engine": "fsdp2",
                "zero": 3,
                "precision": "bf16-mixed",
                "optimizer_step": "fused",
                "activation_checkpointing": "selective",
                "loss": "full",
                "loading": "sharded",
            },
            unsettled=("activation_checkpointing", "loss"),
            fused_kernels=True,
            expands_kv=True,
            selective="every-other-product",
            spread=0.06,
        ),
        Preset(
            "megatron",
            {
                **_MEGATRON_STYLE,
                "zero": 1,
                "gradient_precision": "fp32",
                "activation_checkpointing": "none",
                "loading": "sharded",
            },
            unsettled=("loss",),
            fused_kernels=True,
            logits="in-place",
            spread=0.08,
            selective="all-but-scores",
            highest_zero=1,
        ),
        Preset(
            "hf-trainer",
            {
                "micro_batch": 8,
                "optimizer_step": "fused",
                "activation_checkpointing": "none",
                "loss": "full",
                "sequence_parallel": False,
                "loading": "transformers",
            },
            unsettled=("micro_batch", "activation_checkpointing", "loss"),
            splits_vocabulary=False,
            logits="shifted",
            spread=0.15,
        ),
        Preset(
            "torchtune",
            {
                "engine": "fsdp2",
                "zero": 3,
                "precision": "bf16",
                "optimizer_step": "fused",
                "activation_checkpointing": "full",
                "loss": "chunked",
                "loading": "sharded",
            },
            unsettled=("activation_checkpointing", "loss", "optimizer_step"),
            expands_kv=True,
            spread=0.15,
        ),
        Preset(
            "maxtext",
            {
                "zero": 3,
                "micro_batch": 12,
                "precision": "bf16-mixed",
                "activation_checkpointing": "full",
                "loss": "full",
                "loading": "sharded",
            },
            unsettled=("micro_batch",),
            compiler="xla",
            spread=0.1,
        ),
        Preset(
            "optimum-neuron",
            {
                **_MEGATRON_STYLE,
                "zero": 1,
                "activation_checkpointing": "none",
                "loading": "sharded",
            },
            unsettled=("precision", "activation_checkpointing"),
            compiler="neuron",
            spread=0.15,
            selective="all-but-scores",
            highest_zero=1,
        ),
        Preset(
            "neuronx-distributed",
            {**_MEGATRON_STYLE, "zero": 1, "activation_checkpointing": "selective", "loading": "sharded"},
            unsettled=("precision", "activation_checkpointing"),
            compiler="neuron",
            spread=0.15,
            selective="all-but-scores",
            highest_zero=1,
        ),
        Preset(
            "vllm",
            {
                "workload": "inference",
                "memory_fraction": 0.9,
                "sequence_parallel": False,
                "prefill_tokens": 8192,
                "max_sequences": 256,
                "kv_cache": "auto",
                "sampler": "kernel",
                "loading": "sharded",
            },
            unsettled=("prefill_tokens", "max_sequences", "memory_fraction"),
            fused_kernels=True,
            communicators=3,  # PyTorch's, its own through NCCL, and its custom all-reduce
            highest_zero=0,
            spread=0.08,
        ),
    )
}
# What runs on such a device when no preset is named.
USUAL_ON = {
    "tpu": Preset(defaults={"loading": "sharded"}, compiler="xla"),
    "neuron": Preset(
        defaults={"engine": "megatron", "optimizer_step": "fused"},
        compiler="neuron",
        selective="all-but-scores",
        highest_zero=1,
    ),
    "cpu": Preset(defaults={"optimizer_step": "loop", "precision": "fp32"}),
}
