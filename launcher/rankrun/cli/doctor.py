"""`rankrun doctor`."""

import json
import os
from collections.abc import Sequence
from typing import Any

from rankrun.config import values
from rankrun.config.options import Option, Typed
from rankrun.config.reporting import say, show
from rankrun.core.flags import parse_switch
from rankrun.core.report import UsageError, signal_name
from rankrun.doctor.runner import Interrupted, open_runner
from rankrun.doctor.setup import FRAMEWORKS
from rankrun.doctor.steps import Doctor

# These come from the command line alone: RANKRUN_* variables are meant for the user's own jobs.
_RUNTIME = Option(
    "runtime",
    "NAME",
    values.Choice(tuple(FRAMEWORKS)),
    f"The framework to test with, detected by default: {', '.join(FRAMEWORKS)}.",
)
_TIMEOUT = Option(
    "timeout", "SECONDS", values.integer(1, 86400), "Deadline for each launch (default 120).", 120
)
_JSON = Option("json", "", parse_switch, "Print the results as JSON in place of the table.", False, "switch")
OPTIONS = (_RUNTIME, _TIMEOUT, _JSON)


def command(typed: Typed, words: Sequence[str]) -> int:
    """Test rankrun itself on this machine's devices, in about a minute. Exits with 1 if a test fails.

    It launches a few small jobs, healthy and faulty, and prints a table that you can paste into a bug report.
    NVIDIA GPUs that others are using are left alone.
    """
    if words:
        raise UsageError(f"doctor takes no script; to check one, run rankrun check {words[0]}")
    runtime, seconds = _value(_RUNTIME, typed), _value(_TIMEOUT, typed)
    say("testing rankrun on this machine, which takes about a minute")
    try:
        with open_runner(seconds) as runner:
            table = Doctor(runner, os.environ, runtime).examine(say)
    except Interrupted as interrupt:
        say(f"the doctor was stopped by {signal_name(interrupt.signum)}, and has cleaned up")
        return 128 + interrupt.signum
    show(json.dumps(table.to_json(), indent=2) if typed.get("json") else f"\n{table.text()}")
    return table.exit_code


def _value(option: Option, typed: Typed) -> Any:
    try:
        return option.parse(typed[option.key][-1]) if option.key in typed else option.default
    except ValueError as error:
        raise UsageError(f"--{option.name}: {error}") from error
