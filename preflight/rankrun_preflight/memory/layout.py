"""Which settings describe a possible job."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from rankrun_preflight.memory.settings import CHOICES, LORA_TARGETS, MAX_COUNT, Settings

from ..spelling import did_you_mean
from .models.shape import Shape


class LayoutError(ValueError):
    """The options describe no possible job."""


def option(field: str) -> str:
    return "--" + field.replace("_", "-")


def validate_values(given: Mapping[str, Any]) -> None:
    names = [field.name for field in fields(Settings)]
    for field, value in given.items():
        if field not in names:
            raise LayoutError(f"there is no setting {field}{did_you_mean(field, names)}")
        if wanted := _wanted(field, value):
            raise LayoutError(f"{option(field)} must be {wanted}")


def validate_layout(settings: Settings, shape: Shape | None, pads_heads: bool) -> None:
    tp, pp, cp, ep = settings.tp, settings.pp, settings.cp, settings.ep
    if settings.world_size % (replica := tp * pp * cp):
        raise LayoutError(
            f"--tp {tp} x --pp {pp} x --cp {cp} takes {replica} cores for one copy of the "
            f"model, so the world size must be a multiple of {replica}, not {settings.world_size}"
        )
    if settings.replicas % settings.shards:
        raise LayoutError(
            f"--shard-size {settings.shards} must divide the {settings.replicas} ranks with the same weights"
        )
    if (settings.world_size // pp) % ep:
        raise LayoutError(f"--ep {ep} must divide the {settings.world_size // pp} ranks of a pipeline stage")
    if settings.workload == "training" and settings.quantization.startswith("int") and not settings.lora_rank:
        raise LayoutError("quantised weights cannot be trained; give --lora-rank, or --workload inference")
    if shape is not None:
        _validate_against(shape, settings, pads_heads)


def _validate_against(shape: Shape, settings: Settings, pads_heads: bool) -> None:
    if settings.offload == "components":
        raise LayoutError("--offload components is for a diffusers pipeline, and this is one model")
    # The embedding and the loss may each have a stage to themselves.
    if settings.pp * settings.virtual_stages > shape.layers + 2:
        virtual = f" x --virtual-stages {settings.virtual_stages}" * (settings.virtual_stages > 1)
        raise LayoutError(
            f"--pp {settings.pp}{virtual} is more stages than the model's {shape.layers} layers can fill"
        )
    if settings.ep > 1 and shape.experts is None:
        raise LayoutError(f"--ep {settings.ep} spreads experts, and this model has none")
    if shape.experts and shape.experts.count % settings.ep:
        raise LayoutError(f"--ep {settings.ep} must divide the model's {shape.experts.count} experts")
    heads = shape.attention.heads
    if heads % settings.tp and not pads_heads:
        even = [str(tp) for tp in range(1, min(heads, 128) + 1) if heads % tp == 0]
        raise LayoutError(
            f"--tp {settings.tp} does not divide the model's {heads} attention heads; "
            f"these do: {', '.join(even)}"
        )


def _wanted(field: str, value: Any) -> str:
    """Empty if the value is valid."""
    default = getattr(Settings, field)
    if choices := CHOICES.get(field):
        names = [str(choice) for choice in choices]
        valid = value in choices and type(value) is type(default)
        return "" if valid else f"one of {', '.join(names)}, not {value}{did_you_mean(str(value), names)}"
    if field == "lora_targets":
        valid = isinstance(value, tuple) and bool(value) and all(target in LORA_TARGETS for target in value)
        return "" if valid else f"some of {', '.join(LORA_TARGETS)}, not {value}"
    if isinstance(default, bool):
        return "" if isinstance(value, bool) else f"true or false, not {value}"
    if isinstance(default, float):
        return "" if type(value) in (int, float) and 0 < value <= 1 else f"above 0 and at most 1, not {value}"
    lowest = min(default, 1)
    valid = type(value) is int and lowest <= value < MAX_COUNT
    return "" if valid else f"from {lowest} to {MAX_COUNT - 1}, not {value}"
