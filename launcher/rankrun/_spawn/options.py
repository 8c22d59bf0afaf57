"""Turns a Python caller's keyword arguments and environment into those of a launcher."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from rankrun.runtimes.environment import without_rank_variables

UNSUPPORTED_OPTIONS = (
    "nproc_per_node",
    "nnodes",
    "module",
    "no_python",
    "run_path",
    "dry_run",
    "platform",
    "hosts",
    "hostfile",
    "tpu",
)


def as_words(options: Mapping[str, Any]) -> Iterator[str]:
    """Converts keyword arguments to command-line options."""
    for key, value in options.items():
        name = f"--{key.replace('_', '-')}"
        if isinstance(value, Mapping):
            quote = key == "flag"  # so that "7" stays text
            yield from (
                f'{name}={k}="{v}"' if quote and isinstance(v, str) else f"{name}={k}={v}"
                for k, v in value.items()
            )
        elif isinstance(value, list | tuple):
            yield from (f"{name}={item}" for item in value)
        elif value is True:
            yield name
        elif value is not None and value is not False:
            yield f"{name}={value}"


def environment() -> dict[str, str]:
    """Returns the caller's environment, without variables that describe another job or would resize this."""
    return {
        name: value
        for name, value in without_rank_variables(os.environ).items()
        if not name.startswith("PET_")
        and name != "PYTHON_EXEC"
        and name.removeprefix("RANKRUN_").lower() not in UNSUPPORTED_OPTIONS
    }


def check_timeout(timeout: Any) -> None:
    is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
    if timeout is not None and not (is_number and 0 < timeout < math.inf):
        raise ValueError(f"timeout must be None or a positive number of seconds, not {timeout!r}")
