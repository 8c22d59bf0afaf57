"""`rankrun doctor`."""

import json
import os
from collections.abc import Sequence

from rankrun.cli.output import say, show
from rankrun.config.options import DoctorOptions, RawOptions
from rankrun.core.report import UsageError, signal_name
from rankrun.doctor.runner import Interrupted, open_runner
from rankrun.doctor.steps import Doctor


def doctor(raw: RawOptions, words: Sequence[str]) -> int:
    if words:
        raise UsageError(f"doctor takes no script; to check one, run rankrun check {words[0]}")
    options = DoctorOptions(raw)
    runtime, seconds = options.runtime, options.timeout  # a bad value is reported before anything is said
    say("testing rankrun on this machine, which takes about a minute")
    try:
        with open_runner(seconds) as runner:
            table = Doctor(runner, os.environ, runtime).run(say)
    except Interrupted as interrupt:
        say(f"the doctor was stopped by {signal_name(interrupt.signum)}, and has cleaned up")
        return 128 + interrupt.signum
    show(json.dumps(table.to_json(), indent=2) if options.json else f"\n{table.text()}")
    return table.exit_code
