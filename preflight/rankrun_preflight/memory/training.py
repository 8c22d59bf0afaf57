"""How the model is trained: the options, their valid values, and what each value costs."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

from ..spelling import did_you_mean

MAX_COUNT = 1 << 31


class Precision(NamedTuple):
    working_bytes: int  # of a weight and of an activation
    state_bytes: int  # of a gradient, a moment and, if wider than a weight, a master weight


class Optimizer(NamedTuple):
    moments: int
    moment_bytes: int | None = None  # None: as the precision says


PRECISION_COSTS = {
    "fp32": Precision(4, 4),
    "bf16-mixed": Precision(2, 4),
    "fp16-mixed": Precision(2, 4),
    "bf16": Precision(2, 2),
    "fp16": Precision(2, 2),
}
OPTIMIZER_COSTS = {
    "adam": Optimizer(2),
    "adamw": Optimizer(2),
    "adam-8bit": Optimizer(2, moment_bytes=1),
    "adafactor": Optimizer(0),  # its row and column statistics are too small to count
    "sgd-momentum": Optimizer(1),
    "sgd": Optimizer(0),
}
PRECISIONS = tuple(PRECISION_COSTS)
OPTIMIZERS = tuple(OPTIMIZER_COSTS)
ACTIVATION_CHECKPOINTING = ("none", "selective", "full", "offload")

_CHOICES = {
    "zero": (0, 1, 2, 3),
    "precision": PRECISIONS,
    "optimizer": OPTIMIZERS,
    "activation_checkpointing": ACTIVATION_CHECKPOINTING,
}


class LayoutError(ValueError):
    """The options describe no possible job."""


@dataclass(frozen=True)
class Training:
    """The options as the user gave them; None is one that they did not give."""

    world_size: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    micro_batch: int | None = None
    seq_len: int | None = None
    zero: int | None = None
    precision: str | None = None
    optimizer: str | None = None
    activation_checkpointing: str | None = None

    def validate(self, layers: int | None) -> None:
        for field, value in asdict(self).items():
            if value is not None:
                _validate_option(field, value)
        replica = self.tp * self.pp * self.cp
        if self.world_size % replica:
            raise LayoutError(
                f"--tp {self.tp} x --pp {self.pp} x --cp {self.cp} takes {replica} cores for one copy of the "
                f"model, so the world size must be a multiple of {replica}, not {self.world_size}"
            )
        # The embedding and the loss may each have a stage to themselves.
        if layers is not None and self.pp > layers + 2:
            raise LayoutError(f"--pp {self.pp} is more stages than the model's {layers} layers can fill")


@dataclass(frozen=True)
class Settings:
    """A Training with every gap filled."""

    world_size: int
    tp: int
    pp: int
    cp: int
    micro_batch: int = 1
    seq_len: int = 2048
    zero: int = 0
    precision: str = "bf16-mixed"
    optimizer: str = "adam"
    activation_checkpointing: str = "none"

    @classmethod
    def of(cls, training: Training, **assumed: int | str) -> "Settings":
        given = {field: value for field, value in asdict(training).items() if value is not None}
        return cls(**{**assumed, **given})

    @property
    def replicas(self) -> int:
        """Ranks that would hold the same weights, among which ZeRO shards."""
        return self.world_size // (self.tp * self.pp)


def option(field: str) -> str:
    return "--" + field.replace("_", "-")


def _validate_option(field: str, value: int | str) -> None:
    if choices := _CHOICES.get(field):
        if value not in choices:
            names = [str(choice) for choice in choices]
            hint = did_you_mean(str(value), names)
            raise LayoutError(f"{option(field)} must be one of {', '.join(names)}, not {value}{hint}")
    elif not isinstance(value, int) or not 0 < value < MAX_COUNT:
        raise LayoutError(f"{option(field)} must be from 1 to {MAX_COUNT - 1}, not {value}")
