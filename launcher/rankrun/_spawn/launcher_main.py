"""The launcher for one call of `spawn`. It is a separate process, so the caller's signals and limits stay."""

import json
import os
import shutil
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from rankrun._spawn import rank_main
from rankrun._spawn.time_limit import TimeLimit
from rankrun.cli.parsing import TableCommand
from rankrun.cli.run import execute
from rankrun.config.options import Options, RawOptions
from rankrun.config.planning import make_plan
from rankrun.config.settings import Settings
from rankrun.core.report import UsageError, write_json
from rankrun_preflight.hardware import take_inventory

_CALLER_POLL_SECONDS = 0.2


def main(caller: str, directory: str) -> None:
    stub = os.path.join(directory, "stub.py")
    words, timeout = json.loads(Path(directory, "options").read_text())

    def run(raw: RawOptions, script: Sequence[str]) -> int:
        if Options.nproc_per_node.key not in raw:
            raw = {**raw, Options.nproc_per_node.key: [str(take_inventory(os.environ).count or 1)]}
        settings = Settings(raw, os.environ)
        plan = make_plan(settings, script, check_only=False)
        # The checks read the stub in place of rank_main.py, and the caller reports a failure by raising it.
        plan = replace(plan, report_mode="start", command=replace(plan.command, source=stub))
        limit = TimeLimit(timeout)
        report = limit.explain(execute(settings, plan, receivers=[limit]))
        write_json(report.to_json(), os.path.join(directory, "report"))
        return report.ending.exit_code

    threading.Thread(target=_stop_with_caller, args=(int(caller),), daemon=True).start()
    try:
        command = TableCommand(None, run)
        command.main(["--standalone", *words, rank_main.__file__, directory], standalone_mode=False)
    except (UsageError, click.ClickException) as error:
        Path(directory, "usage").write_text(str(error).replace(" on the command line", ""))
    finally:
        if os.getppid() != int(caller):  # the caller is gone, and cannot clean up
            shutil.rmtree(directory, ignore_errors=True)


def _stop_with_caller(caller: int) -> None:
    """Stops the job if the calling process dies."""
    while os.getppid() == caller:
        time.sleep(_CALLER_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
