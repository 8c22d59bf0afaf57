"""What Python's own functions, and the like in torch and numpy, make of a value that differs by rank.

Other calls give a value that is taken for the same everywhere: most make a rank into a device or a seed.
"""

import ast
from collections.abc import Callable

from rankrun_preflight.scan import arrays, folding, names
from rankrun_preflight.scan.arguments import Arguments
from rankrun_preflight.scan.frame import Frame
from rankrun_preflight.scan.syntax import last_name, place_of
from rankrun_preflight.scan.things import Function, Instance
from rankrun_preflight.scan.values import (
    AGREED,
    ARRAYS,
    COMPILED,
    OBJECT,
    RAGGED,
    SETTLED,
    SPANNING,
    TEXT,
    UNKNOWN,
    UNORDERED,
    WORLD_SIZE,
    Value,
    constant,
)

_MEASURES = frozenset("abs round min max any all isnan isinf isfinite mean sum".split())
_SAME_VALUE = frozenset((*_MEASURES, *"item detach cpu cuda to float numpy strip total_seconds".split()))
_SAME_LENGTH = ("size", "numel", "items", "keys", "values", "tolist")
_SAME_OBJECT = ("to", "cuda", "half", "bfloat16", "eval")
_MUTATORS = ("append", "extend", "insert", "pop", "remove", "clear")
_FEW_VALUES = ("len", "startswith", "endswith")
_MAX_LISTED = 64


def call(frame: Frame, name: str, arguments: Arguments) -> Value | None:
    if function := _FUNCTIONS.get(name):
        return function(frame, arguments)
    if name[0] != "?" and name.rpartition(".")[2] in _MEASURES:
        variations = (value.variation for value in arguments.positional if value.variation)
        why = next((each for each in variations if each.kind in ("data", "clock")), None)
        return Value(variation=why) if why else Value(marks=arguments.first.marks & AGREED)
    return None


def call_method(frame: Frame, receiver: Value, arguments: Arguments) -> Value | None:
    name = last_name(arguments.node)
    if receiver.items and name in _MUTATORS and isinstance(arguments.node.func, ast.Attribute):
        frame.variables[place_of(arguments.node.func.value)] = OBJECT
    if name in _SAME_OBJECT and receiver.things:
        return Value(receiver.things)
    if receiver.marks & ARRAYS:
        return arrays.operate(frame, receiver, arguments)
    if receiver.marks & AGREED:
        return Value(marks=AGREED | SETTLED)
    if (receiver.variation and name in _SAME_VALUE) or (receiver.marks & RAGGED and name in _SAME_LENGTH):
        return receiver._replace(things=())
    return Value(marks=UNORDERED) if receiver.marks & UNORDERED and name in ("union", "copy") else None


def _convert(_: Frame, arguments: Arguments) -> Value:
    value = arguments.first
    return (
        value._replace(things=(), items=None, marks=value.marks & ~TEXT)
        if value.variation or value.marks
        else UNKNOWN
    )


def _truth(_: Frame, arguments: Arguments) -> Value:
    return folding.negate(folding.negate(arguments.first))


def _tensor(_: Frame, arguments: Arguments) -> Value:
    """It may be changed in place."""
    value = arguments.first
    return (value.items[0] if value.items and not value.items[1:] else value).loosened()._replace(things=())


def _sequence(_: Frame, arguments: Arguments) -> Value:
    for value in arguments.positional:
        if marks := value.marks & (RAGGED | UNORDERED):
            return Value(variation=value.variation, marks=marks)
    return OBJECT


def _copy(frame: Frame, arguments: Arguments) -> Value:
    return _sequence(frame, arguments)._replace(items=arguments.first.items)


def _length(_: Frame, arguments: Arguments) -> Value:
    return (
        Value(variation=arguments.first.variation, marks=RAGGED) if arguments.first.marks & RAGGED else OBJECT
    )


def _range(_: Frame, arguments: Arguments) -> Value:
    bounds = arguments.positional
    why = next((each.variation for each in bounds if each.variation and each.variation.kind == "rank"), None)
    numbers = [each.lanes for each in bounds if each.lanes and all(type(n) is int for n in each.lanes)]
    is_known = 0 < len(numbers) == len(bounds) <= 3 and not any(0 in step for step in numbers[2:])
    if is_known and not any(each.marks & WORLD_SIZE for each in bounds):
        ranges = [range(*lane)[: 1 << 20] for lane in zip(*numbers, strict=True)]
        if len(set(map(len, ranges))) > 1:
            return Value(variation=why, marks=RAGGED)
        listed = tuple(map(constant, ranges[0][:_MAX_LISTED])) if not why else ()
        return Value(marks=SETTLED, items=listed or None)
    is_strided = len(bounds) == 3 and bounds[0].variation and not bounds[1].variation
    return Value(variation=why.doubted(), marks=RAGGED) if why and (is_strided or not bounds[1:]) else OBJECT


def _sorted(_: Frame, arguments: Arguments) -> Value:
    """A key with few values leaves the ties in the order that they came in."""
    key = next(iter(arguments.named.get("key", UNKNOWN).things), None)
    leaves_ties = key == "len"
    if isinstance(key, Function) and isinstance(key.node, ast.Lambda):
        body = key.node.body
        leaves_ties = isinstance(body, ast.IfExp | ast.Compare) or last_name(body) in _FEW_VALUES
    return Value(marks=arguments.first.marks & UNORDERED * leaves_ties | SETTLED)


def _super(frame: Frame, _: Arguments) -> Value:
    if not (frame.function and frame.function.owner):
        return UNKNOWN
    parents = frame.program.attributes.lineage(frame.function.owner)[1:2]
    return Value(tuple(f"{each}()" if isinstance(each, str) else Instance(each) for each in parents))


def _getattr(frame: Frame, arguments: Arguments) -> Value:
    if not (arguments.positional[1:] and type(name := arguments.positional[1].constant) is str):
        return UNKNOWN
    found = frame.program.attributes.read(frame, arguments.first, name, arguments.node)
    return names.guessed(frame, found, "?.", name, arguments.node)


def _partial(frame: Frame, arguments: Arguments) -> Value:
    for name in arguments.first.library_names:
        if frame.program.knowledge.look_up("roles", name) == "compiles":
            return arrays.compiled(name, arguments.named, ())
    return Value(marks=arguments.first.marks & (COMPILED | SPANNING))


_FUNCTIONS: dict[str, Callable[[Frame, Arguments], Value]] = {
    **dict.fromkeys(("int", "float"), _convert),
    **dict.fromkeys(("torch.tensor", "torch.as_tensor"), _tensor),
    **dict.fromkeys(("enumerate", "iter", "reversed", "zip", "tqdm.tqdm", "tqdm.auto.tqdm"), _sequence),
    **dict.fromkeys(("list", "tuple"), _copy),
    **dict.fromkeys(("set", "frozenset"), lambda *_: Value(marks=UNORDERED | SETTLED)),
    "bool": _truth,
    "len": _length,
    "range": _range,
    "sorted": _sorted,
    "super": _super,
    "getattr": _getattr,
    "functools.partial": _partial,
    "torch.compile": lambda _, arguments: Value(arguments.first.things),
    "typing.cast": lambda _, arguments: arguments.positional[-1] if arguments.positional else UNKNOWN,
}
