"""Typed values from a Hugging Face config."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .errors import ModelError, UncountableError

MAX_SIZE = (1 << 31) - 1
MAX_LAYERS = 1024


@dataclass(frozen=True)
class Config:
    file: str
    values: Mapping[str, Any]
    prefix: str = ""  # where in the file these values lie, such as "text_config."
    # From Llama's name for a value to the keys that hold it here, the first that is present; "" for none.
    names: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for a key that is absent, not for a null

    def get(self, name: str) -> Any:
        return self.values.get(self._key(name), self.defaults.get(name))

    def assuming(self, **defaults: Any) -> "Config":
        return replace(self, defaults={**self.defaults, **defaults})

    def size(self, name: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.get(name)
        if value is None:
            if default is None:
                raise UncountableError(f"{self.file} gives no {self.prefix}{self._key(name)}")
            return default
        if isinstance(value, list):
            raise UncountableError(
                f"{self.prefix}{self._key(name)} in {self.file} differs from layer to layer"
            )
        if isinstance(value, str) and re.fullmatch(r"\s*\d{1,10}\s*", value):
            value = int(value)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self._wrong(name, f"a whole number from {least} to {most}")
        return int(value)

    def count(self, name: str, default: int = 0) -> int:
        """A size that may be 0."""
        return self.size(name, default, least=0)

    def depth(self, name: str, default: int | None = None) -> int:
        return self.size(name, default, most=MAX_LAYERS)

    def number(self, name: str) -> float:
        value = self.get(name) or 0
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError):
            raise self._wrong(name, "a number") from None

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name)
        if value not in (None, True, False):
            raise self._wrong(name, "true or false")
        return default if value is None else bool(value)

    def text(self, name: str) -> str:
        value = self.get(name)
        if not isinstance(value, str | None):
            raise self._wrong(name, "a string")
        return (value or "").strip()

    def items(self, name: str) -> list[Any]:
        value = self.get(name)
        if not isinstance(value, list | None) or len(value or ()) > MAX_LAYERS:
            raise self._wrong(name, f"a list of at most {MAX_LAYERS} items")
        return value or []

    def sizes(self, name: str) -> list[int]:
        return [replace(self, values={self._key(name): item or 0}).size(name) for item in self.items(name)]

    def section(self, name: str) -> "Config | None":
        value = self.get(name)
        if not isinstance(value, dict | None):
            raise self._wrong(name, "an object")
        return Config(self.file, value, f"{self.prefix}{name}.") if value else None

    @property
    def model_type(self) -> str:
        return self.text("model_type").lower()

    @property
    def is_pipeline(self) -> bool:
        return self.text("_class_name").endswith("Pipeline")

    def _key(self, name: str) -> str:
        keys = self.names.get(name, name).split() or [""]
        return next((key for key in keys if key in self.values), keys[-1])

    def _wrong(self, name: str, wanted: str) -> ModelError:
        value = self.get(name)
        shown = f"a {type(value).__name__}" if isinstance(value, dict | list) else json.dumps(value)[:40]
        return ModelError(f"{self.file}: {self.prefix}{self._key(name)} must be {wanted}, not {shown}")
