"""Reads a test's `ranks` marker."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pytest

from rankrun._spawn.options import check_timeout
from rankrun_preflight.spelling import nearest

# The options of a launch that make sense for a test. The others write files, tell someone or add hosts.
OPTIONS = (
    "cold_start",
    "env",
    "fail_on",
    "flag",
    "gate",
    "hang_timeout",
    "no_watch",
    "runtime",
    "shutdown_timeout",
    "skip",
    "stall_timeout",
)


@dataclass(frozen=True)
class Marker:
    nproc: int
    timeout: float | None
    options: Mapping[str, Any]


def read_marker(item: pytest.Function) -> Marker:
    """Raises `ValueError` for bad arguments. The marker of a `pytest.param` outranks that of its function."""
    of_parameters = item.callspec.marks if hasattr(item, "callspec") else ()
    mark = next(mark for mark in (*of_parameters, *item.iter_markers()) if mark.name == "ranks")
    if len(mark.args) != 1:
        raise ValueError("it takes the number of ranks as its one positional argument, as in ranks(2)")
    nproc, options = mark.args[0], dict(mark.kwargs)
    if isinstance(nproc, bool) or not isinstance(nproc, int) or nproc < 1:
        raise ValueError(f"the number of ranks must be a whole number from 1, not {nproc!r}")
    check_timeout(timeout := options.pop("timeout", None))
    for name in options.keys() - OPTIONS:
        known = ("timeout", *OPTIONS)
        hint = f"did you mean {match}?" if (match := nearest(name, known)) else f"it has {', '.join(known)}"
        raise ValueError(f"it has no argument {name}; {hint}")
    return Marker(nproc, timeout, options)


def default_timeout(config: pytest.Config) -> float | None:
    text = str(config.getini("ranks_timeout")).strip()
    try:
        check_timeout(seconds := float(text or 0) or None)
    except ValueError:
        raise pytest.UsageError(f"ranks_timeout must be a number of seconds, not {text!r}") from None
    return seconds
