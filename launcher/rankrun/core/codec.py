"""Converts dataclasses to JSON and back, and checks every decoded value against its annotation."""

import collections.abc
import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeVar

_T = TypeVar("_T")
_Decoder = Callable[[Any], Any]
_PLAIN = (str, int, bool, types.NoneType)


def to_json(value: Any) -> str:
    return json.dumps(value, default=_as_mapping, separators=(",", ":"))


def decode(kind: type[_T], value: Any) -> _T:
    """Builds a `kind` from parsed JSON. Raises ValueError if it does not fit. Unknown keys are ignored."""
    annotation: Any = kind
    return typing.cast(_T, _decoder(annotation)(value))


def _as_mapping(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    """The decoder for an annotation. It is built once, since a large job sends millions of values."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _any_of(kind)
    if origin is Literal:
        return lambda value: value if value in arguments else _refuse(kind, value)
    if origin in (tuple, collections.abc.Sequence):
        return _tuple_of(arguments[0])
    if origin is dict:
        return _dict_of(arguments[1])
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return functools.partial(_instance, kind)
    if kind is float:
        return _number
    if kind is object:  # the body of an envelope, which its receiver decodes
        return lambda value: value
    return lambda value: value if type(value) is kind else _refuse(kind, value)


def _any_of(union: Any) -> _Decoder:
    options = [_decoder(option) for option in typing.get_args(union)]
    takes_none = types.NoneType in typing.get_args(union)

    def decode_any(value: Any) -> Any:
        if value is None and takes_none:
            return None
        for option in options:
            try:
                return option(value)
            except ValueError:
                continue
        _refuse(union, value)

    return decode_any


def _tuple_of(kind: Any) -> _Decoder:
    item, plain = _decoder(kind), {kind} if kind in _PLAIN else set()

    def decode_tuple(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list):
            _refuse(list, value)
        return tuple(value if plain and plain.issuperset(map(type, value)) else map(item, value))

    return decode_tuple


def _dict_of(kind: Any) -> _Decoder:
    item = _decoder(kind)
    return lambda value: (
        {key: item(each) for key, each in value.items()} if isinstance(value, dict) else _refuse(dict, value)
    )


def _instance(kind: type, value: Any) -> Any:
    if not isinstance(value, dict):
        _refuse(kind, value)
    fields = {
        name: each if type(each := value[name]) is plain else decoder(each)
        for name, plain, decoder in _fields(kind)
        if name in value
    }
    try:
        return kind(**fields)
    except TypeError as error:
        raise ValueError(str(error)) from error


@functools.cache
def _fields(kind: type) -> list[tuple[str, Any, _Decoder]]:
    hints = typing.get_type_hints(kind)
    return [(name, hint if hint in _PLAIN else None, _decoder(hint)) for name, hint in hints.items()]


def _number(value: Any) -> Any:
    return value if type(value) in (int, float) and abs(value) < math.inf else _refuse(float, value)


def _refuse(kind: Any, value: Any) -> NoReturn:
    raise ValueError(f"expected {kind}, not {type(value).__name__}")
