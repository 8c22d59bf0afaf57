"""The quantities that all estimates share: a job's sizes, the terms of memory, and the cost of a pass."""

from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

from rankrun_preflight.hardware import DeviceKind
from rankrun_preflight.memory.models.shape import ceil_div
from rankrun_preflight.memory.settings import Preset, Settings

FP32, HALF = 4, 2
QUANTISED_BYTES = {"fp8": 1, "int8": 1, "int4": 0.5}
# Optimizer moments per parameter. Adafactor's row and column statistics are too small to count.
MOMENTS = {
    **dict.fromkeys(("adam", "adamw", "adam-8bit"), 2),
    **dict.fromkeys(("lion", "muon", "sgd-momentum"), 1),
    **dict.fromkeys(("adafactor", "sgd"), 0),
}


@dataclass(frozen=True)
class Setup:
    """A job's settings, resolved into bytes per value, tokens per rank and shard counts."""

    settings: Settings
    framework: Preset
    kind: DeviceKind
    packed_bytes: float = 0  # per quantised weight with its scales, if the checkpoint shows it

    @cached_property
    def engine(self) -> str:
        """The library that holds the training state, with "auto" resolved."""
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
    def uses_lora(self) -> bool:
        """Whether LoRA adapters are trained, with the model's own weights frozen."""
        return self.trains and self.settings.lora_rank > 0

    @cached_property
    def mixed(self) -> bool:
        return self.trains and self.settings.precision.endswith("-mixed")

    @cached_property
    def fsdp(self) -> bool:
        return self.engine.startswith("fsdp")

    @cached_property
    def fused(self) -> bool:
        """Whether norms and activations run as fused kernels."""
        compiled = self.settings.compile and not self.framework.compiler
        return self.framework.fused_kernels or compiled

    @cached_property
    def compute_bytes(self) -> int:
        return FP32 if self.settings.precision == "fp32" else HALF

    @cached_property
    def weight_bytes(self) -> int:
        """Bytes per trained weight.

        DeepSpeed and Megatron keep their fp32 copy with the optimizer instead.
        """
        return FP32 if self.mixed and self.engine not in ("deepspeed", "megatron") else self.compute_bytes

    @cached_property
    def autocasts(self) -> bool:
        """Whether each matmul casts its fp32 weight and input under autocast, and saves both casts."""
        return self.mixed and self.engine == "ddp" and not self.uses_lora

    @cached_property
    def stream_bytes(self) -> int:
        """Bytes per value of the residual stream."""
        return FP32 if self.autocasts else self.compute_bytes

    @cached_property
    def frozen_matrix_bytes(self) -> float:
        return self.packed_bytes or QUANTISED_BYTES.get(self.settings.quantization, self.compute_bytes)

    @cached_property
    def gradient_bytes(self) -> int:
        if self.engine == "ddp" or self.settings.gradient_precision == "auto":
            return FP32 if self.mixed and self.engine == "megatron" else self.weight_bytes
        if self.fsdp:
            return self.weight_bytes  # under FSDP the setting is only the dtype of the reduction
        return FP32 if self.settings.gradient_precision == "fp32" else self.compute_bytes

    @cached_property
    def master_bytes(self) -> int:
        """Bytes per master weight. DeepSpeed keeps an fp32 copy at any precision."""
        wanted = self.mixed or self.engine == "deepspeed"
        return FP32 if wanted and self.weight_bytes < FP32 else 0

    @cached_property
    def moment_bytes(self) -> int:
        """Bytes of all the optimizer's moments for one parameter."""
        each = 1 if self.settings.optimizer == "adam-8bit" else self.master_bytes or self.weight_bytes
        return MOMENTS[self.settings.optimizer] * each

    @cached_property
    def micro_batches(self) -> int:
        return self.settings.grad_accum or (1 if self.settings.pp == 1 else 2 * self.settings.pp)

    @cached_property
    def gradients_persist(self) -> bool:
        """Whether gradients already exist when a forward pass begins, so that new ones add to them."""
        whole_step = self.engine == "megatron" or self.framework.compiler == "neuron"
        preallocated = self.engine == "deepspeed" and self.settings.zero == 3
        return whole_step or preallocated or self.micro_batches > 1

    @cached_property
    def tokens(self) -> int:
        """Tokens in one forward pass on one rank."""
        settings = self.settings
        tokens = ceil_div(settings.micro_batch * settings.seq_len, settings.cp)
        return tokens if self.trains else min(tokens, settings.prefill_tokens or tokens)

    @cached_property
    def stream_tokens(self) -> int:
        """Tokens of the residual stream on one rank, which sequence parallelism splits."""
        return ceil_div(self.tokens, self.settings.tp if self.settings.sequence_parallel else 1)

    @cached_property
    def vocabulary_ways(self) -> int:
        return self.settings.tp if self.framework.splits_vocabulary else 1

    def shards(self, from_stage: int, experts: bool = False) -> int:
        """How many ranks shard the state that ZeRO shards from `from_stage` on.

        The optimizer state is sharded from stage 1, gradients from 2 and weights from 3. FSDP shards all
        three between passes.
        """
        settings = self.settings
        if settings.zero < from_stage and not self.fsdp:
            return 1
        if experts:
            return max(1, min(settings.shards, settings.replicas // settings.expert_ways))
        return settings.shards


class Terms(NamedTuple):
    """The bytes of live tensors at one moment, by kind. The field names are JSON keys.

    `plus` and `times` stand in for the operators, which mean something else on a tuple.
    """

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    logits: int = 0
    kv_cache: int = 0
    buffers: int = 0  # gathered weights, gradients being reduced, casts, and optimizer temporaries

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    def plus(self, other: "Terms") -> "Terms":
        return Terms(*map(add, self, other))

    def times(self, factor: float) -> "Terms":
        return Terms(*[int(size * factor) for size in self])


def fullest(*moments: Terms) -> Terms:
    return max(moments, key=sum)


NOTHING = Terms()


class Cost(NamedTuple):
    """The memory of a segment of the forward pass and of its backward pass.

    Each field counts from what was allocated before the segment's forward pass began.
    """

    saved: Terms = NOTHING  # saved for the backward pass
    forward: Terms = NOTHING  # the peak of its forward pass
    backward: Terms = NOTHING  # the peak of its backward pass, including what is still saved
    remaining: Terms = NOTHING  # what remains after its backward pass: new gradients
    working: Terms = NOTHING  # the peak of a forward pass that saves nothing, as under no_grad

    def then(self, later: "Cost") -> "Cost":
        """This segment followed by another."""
        return Cost(
            saved=self.saved.plus(later.saved),
            forward=fullest(self.forward, self.saved.plus(later.forward)),
            backward=fullest(self.saved.plus(later.backward), later.remaining.plus(self.backward)),
            remaining=self.remaining.plus(later.remaining),
            working=fullest(self.working, later.working),
        )

    def plus(self, other: "Cost") -> "Cost":
        """Two parts of one segment, which peak together."""
        return Cost(*map(Terms.plus, self, other))

    def repeated(self, times: int) -> "Cost":
        """The segment several times over. Each repeat adds the same, so the peak is in the first or last."""
        if times == 0:
            return Cost()
        saved, remaining = self.saved.times(times - 1), self.remaining.times(times - 1)
        return Cost(
            saved=saved.plus(self.saved),
            forward=saved.plus(self.forward),
            backward=fullest(saved, remaining).plus(self.backward),
            remaining=remaining.plus(self.remaining),
            working=self.working,
        )

    def beside(self, forward: Terms = NOTHING, backward: Terms = NOTHING) -> "Cost":
        """The segment with other tensors alive throughout each pass."""
        return self._replace(
            forward=self.forward.plus(forward),
            backward=self.backward.plus(backward),
            working=self.working.plus(forward),
        )


def chain(*segments: Cost) -> Cost:
    return reduce(Cost.then, segments)


def operation(saved: float = 0, working: float = 0, backward: float = 0) -> Cost:
    """The cost of an operation without weights.

    `working` counts its inputs and outputs, and `backward` comes on top of what is `saved`.
    """
    return Cost(
        saved=Terms(activations=int(saved)),
        forward=Terms(activations=int(max(saved, working))),
        backward=Terms(activations=int(saved + backward)),
        working=Terms(activations=int(working)),
    )
