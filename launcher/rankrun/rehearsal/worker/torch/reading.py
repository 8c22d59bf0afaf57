"""Tells the journal when the script takes an imaginary value out of a tensor."""

from typing import Any

import torch

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.imaginary import imagined
from rankrun.rehearsal.worker.torch.storages import facts_within


def adapt() -> None:
    # Not __float__, which must return a plain float. It is the same on every rank, and so parts none.
    for name in ("item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__index__"):
        _follow(name)


def _follow(name: str) -> None:
    original = getattr(torch.Tensor, name)

    def read(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        value = original(tensor, *args, **kwargs)
        if facts_within(tensor).imaginary and journal.is_the_users_turn():
            return imagined(value)
        return value

    read.__name__, read.__qualname__ = name, f"Tensor.{name}"
    setattr(torch.Tensor, name, read)
