"""Turns options into valid settings, and what is not valid into notes."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from rankrun_preflight.memory.settings import MAX_COUNT

from .options import Options
from .result import Reading

DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16", "torch.bfloat16"), "bf16"),
    **dict.fromkeys(("float16", "fp16", "half", "torch.float16"), "fp16"),
    **dict.fromkeys(("float32", "fp32", "float", "torch.float32"), "fp32"),
}
_TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}

T = TypeVar("T")


class Reader:
    """Each getter gives None for what is absent, "auto" or invalid. Notes never repeat a value."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        self.notes: list[str] = []

    def word(self, *names: str) -> str | None:
        value = self.options.scalar(*names)
        if value is None:
            return None
        if not isinstance(value, str | int | float) or (isinstance(value, int) and abs(value) > 1 << 63):
            return "?"  # no getter takes it, so each says what it wanted
        word = str(value).strip().lower()
        word = word.removesuffix(".0") if isinstance(value, float) else word
        return None if word == "auto" else word

    def number(self, *names: str) -> float | None:
        word = self.word(*names)
        if word is None:
            return None
        try:
            if math.isfinite(number := float(word)):
                return number
        except ValueError:
            pass
        self.note_on(names, "is not a number")
        return None

    def count(self, *names: str, least: int = 1) -> int | None:
        """0 and -1 are how these frameworks say "off" and "work it out", so they pass without a note."""
        number = self.number(*names)
        if number is None:
            return None
        if number.is_integer() and least <= number < MAX_COUNT:
            return int(number)
        if number not in (0, -1):
            self.note_on(names, "is not a usable whole number")
        return None

    def choice(self, table: Mapping[str, T], *names: str, otherwise: str = "") -> T | None:
        word = self.word(*names)
        if word is not None and word not in table:
            self.note_on(names, otherwise or "has a value that is not modelled")
        return table.get(word or "")

    def flag(self, *names: str) -> bool | None:
        return self.choice(_TRUTHS, *names, otherwise="is neither true nor false")

    def switched_off(self, *names: str) -> bool:
        """For an option that takes either a truth or something else."""
        return _TRUTHS.get(self.word(*names) or "") is False

    def switched_on(self, *names: str) -> bool:
        return _TRUTHS.get(self.word(*names) or "") is True

    def set(self, field: str, value: object, *names: str) -> None:
        """Record a value, unless it is None, as read from the first of `names` that is given."""
        if isinstance(value, int) and value >= MAX_COUNT:
            self.note_on(names, "is too large")
        elif value is not None:
            self.values[field] = value
            self.origins[field] = self.options.origin(*names)

    def take_count(self, field: str, *names: str) -> None:
        self.set(field, self.count(*names), *names)

    def take_choice(self, field: str, table: Mapping[str, object], *names: str) -> None:
        self.set(field, self.choice(table, *names), *names)

    def take_flag(self, field: str, if_true: object, if_false: object, *names: str) -> None:
        flag = self.flag(*names)
        self.set(field, None if flag is None else if_true if flag else if_false, *names)

    def note_on(self, names: tuple[str, ...] | str, clause: str) -> None:
        label = self.options.label(names) if isinstance(names, str) else self.options.label(*names)
        self.notes.append(f"{label} {clause}")

    def note_unmodelled(self, *names: str) -> None:
        for name in names:
            if self.options.has(name) and not self.switched_off(name):
                self.note_on(name, "is not modelled")

    def reading(self, **rest: Any) -> Reading:
        return Reading(self.values, self.origins, notes=tuple(dict.fromkeys(self.notes)), **rest)
