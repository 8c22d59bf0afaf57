"""Numbers that stand for values which nobody computed. They tell the journal when they decide something."""

from collections.abc import Callable
from typing import Any

from rankrun.rehearsal.worker import journal

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "pow", "mod")
_DECISIONS = ("lt", "le", "gt", "ge", "eq", "ne", "bool")


class ImaginaryFloat(float):
    __slots__ = ()
    __hash__ = float.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def imagined(value: Any) -> Any:
    """What to hand the script when it reads an imaginary value. Only a float can be followed from there."""
    if type(value) is float:
        return ImaginaryFloat(value)
    if isinstance(value, bool):
        journal.branched()
    else:
        journal.read_imaginary()
    return value


def _computing(method: Callable[..., Any]) -> Callable[..., Any]:
    def compute(*operands: Any) -> Any:
        result = method(*operands)
        return ImaginaryFloat(result) if type(result) is float else result

    return compute


def _deciding(method: Callable[..., Any]) -> Callable[..., Any]:
    def decide(*operands: Any) -> Any:
        if journal.is_the_users_turn():
            journal.branched()
        return method(*operands)

    return decide


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "neg", "abs"):
    setattr(ImaginaryFloat, f"__{_name}__", _computing(getattr(float, f"__{_name}__")))
for _name in _DECISIONS:
    setattr(ImaginaryFloat, f"__{_name}__", _deciding(getattr(float, f"__{_name}__")))
