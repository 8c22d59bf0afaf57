"""What an operator would return, from its meta kernel. Layers repeat, so the answers are remembered."""

from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_map

_MAX_REMEMBERED = 50_000
_META = torch.device("meta")
_PLAIN = (int, bool, str, type(None), torch.dtype, torch.layout, torch.memory_format)


class Output(NamedTuple):
    """`source` is the input that it is, or that it is a view of."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: Any
    size: int  # of its storage
    source: int | None
    is_source: bool


class Outline(NamedTuple):
    outputs: list[Any]  # each an Output, or a value that is no tensor
    structure: Any
    largest_float: int
    largest_other: int


_remembered: dict[Any, Outline | None] = {}


def outline_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> Outline | None:
    """None if the shapes depend on values, or if there is no meta kernel."""
    key = (operator, _signature(args, operator), _signature(tuple(kwargs.items()), operator))
    if key not in _remembered:
        if len(_remembered) > _MAX_REMEMBERED:
            _remembered.clear()
        try:
            _remembered[key] = _outline(operator, args, kwargs)
        except Exception:  # the real kernel says what is wrong, if anything is
            _remembered[key] = None
    return _remembered[key]


def _signature(value: Any, operator: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    kind = type(value)
    if kind is list or kind is tuple:
        return tuple([_signature(each, operator) for each in value])
    if kind in _PLAIN:
        return kind, value
    # Only a factory's shape can depend on a float, and a step size is new at every step.
    return value if isinstance(value, float) and "range" in operator.__name__ else kind


def _outline(operator: Any, args: Any, kwargs: dict[str, Any]) -> Outline:
    doubles: list[Any] = []

    def double(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None if isinstance(value, torch.Generator) else value
        doubles.append(torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META))
        return doubles[-1]

    args, kwargs = tree_map(double, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in operator._schema.arguments):
        kwargs["device"] = _META
    results, structure = tree_flatten(operator(*args, **kwargs))
    storages = [each.untyped_storage() for each in doubles]
    outputs, largest = [], {True: 0, False: 0}
    for result in results:
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            source = next((index for index, other in enumerate(storages) if other is storage), None)
            is_source = source is not None and result is doubles[source]
            shape, is_float = tuple(result.shape), result.dtype.is_floating_point or result.dtype.is_complex
            largest[is_float] = max(largest[is_float], result.numel())
            result = Output(
                shape,
                result.stride(),
                result.storage_offset(),
                result.dtype,
                storage.nbytes(),
                source,
                is_source,
            )
        outputs.append(result)
    return Outline(outputs, structure, largest[True], largest[False])
