"""Rebuilds dataclasses from JSON, checking every value against its annotation."""

import dataclasses
import functools
import math
import types
import typing
from typing import Any, Literal, TypeVar

_T = TypeVar("_T")
_hints = functools.cache(typing.get_type_hints)


def decode(kind: type[_T], value: Any) -> _T:
    """Raises ValueError for anything that does not fit. Unknown keys are passed over."""
    return typing.cast(_T, _decode(kind, value))


def _decode(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        for option in arguments:
            try:
                return _decode(option, value)
            except ValueError:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is tuple:
        if isinstance(value, list):
            return tuple(_decode(arguments[0], item) for item in value)
    elif origin is dict:
        if isinstance(value, dict):
            return {key: _decode(arguments[1], item) for key, item in value.items()}
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
        if isinstance(value, dict):
            return _decode_fields(kind, value)
    elif kind is float:
        if type(value) in (int, float) and abs(value) < math.inf:
            return value
    elif type(value) is kind:
        return value
    raise ValueError(f"expected {kind}, not {type(value).__name__}")


def _decode_fields(kind: type, value: dict[str, Any]) -> Any:
    fields = {name: _decode(hint, value[name]) for name, hint in _hints(kind).items() if name in value}
    try:
        return kind(**fields)
    except TypeError as error:
        raise ValueError(str(error)) from error
