"""Feature flags that are the same on every rank. Without the launcher, every flag has its default."""

import functools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from rankrun_preflight.spelling import nearest

__all__ = ["UnknownFlagError", "gated", "get", "here"]

_T = TypeVar("_T")
_NO_DEFAULT: Any = object()
_MISSPELLING_SIMILARITY = 0.8


class UnknownFlagError(KeyError):
    """Raised when a flag is read under a name that looks like a misspelling of a declared one."""

    def __str__(self) -> str:
        return str(self.args[0])


def get(name: str, default: Any = _NO_DEFAULT) -> Any:
    """Returns the flag's value. It is the same on all ranks, so it is safe to branch on.

    An undeclared flag gives `default`, or None. If its name is close to a declared one, that raises
    `UnknownFlagError`, or only warns when there is a default.
    """
    if flag := _find(name, strict=default is _NO_DEFAULT):
        return flag["value"]
    return None if default is _NO_DEFAULT else default


def here(name: str, default: bool = False) -> bool:
    """Returns whether the flag is on and its gate includes this rank.

    The answer differs between ranks, so use it only for local side effects, never around a collective.
    """
    flag = _find(name, strict=False)
    return bool(flag["here"]) if flag else default


@contextmanager
def gated(name: str, make_context: Callable[[], AbstractContextManager[_T]]) -> Iterator[_T | None]:
    """Runs the body on every rank, and wraps it in `make_context()` on the ranks for which `here` is true.

    Yields the context's value on those ranks, and None on the others.
    """
    if here(name):
        with make_context() as value:
            yield value
    else:
        yield None


def _find(name: str, strict: bool) -> dict[str, Any] | None:
    delivered = os.environ.get("RANKRUN_FLAGS") or "{}"
    flag, misspelling = _look_up(delivered, name)
    if misspelling and strict:
        raise UnknownFlagError(misspelling)
    if misspelling:
        _warn_once(misspelling)
    return flag


@functools.lru_cache(maxsize=1024)
def _look_up(delivered: str, name: str) -> tuple[dict[str, Any] | None, str]:
    """Returns the flag if it is declared, and a message if its name looks misspelt."""
    declared = json.loads(delivered)
    flag = declared.get(name.lower().replace("-", "_"))
    match = None if flag else nearest(name, declared, _MISSPELLING_SIMILARITY)
    if match and re.findall(r"\d+", match) != re.findall(r"\d+", name):  # use_v2 is not a typo for use_v1
        match = None
    return flag, f"no flag {name!r} is declared; did you mean {match!r}?" if match else ""


@functools.cache
def _warn_once(message: str) -> None:
    # Not `warnings.warn`, which `-W error` would turn into a crash.
    sys.stderr.write(f"rankrun: {message}\n")
