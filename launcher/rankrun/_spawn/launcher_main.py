"""The launcher of one phase, in a process of its own: the caller keeps its signals and limits."""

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
from rankrun.cli.parsing import TableCommand
from rankrun.cli.run import carry_out
from rankrun.config.options import LAUNCH, Typed
from rankrun.config.planning import make_plan
from rankrun.config.settings import Settings
from rankrun.core.report import UsageError, write_json
from rankrun_preflight.hardware.inventory import take_inventory

_CALLER_POLL_SECONDS = 0.2


def main(caller: str, folder: str) -> None:
    source, words = os.path.join(folder, "outline.py"), json.loads(Path(folder, "options").read_text())

    def run(typed: Typed, script: Sequence[str]) -> int:
        if "nproc_per_node" not in typed:
            typed = {**typed, "nproc_per_node": [str(take_inventory(os.environ).count or 1)]}
        settings = Settings(typed, os.environ)
        plan = make_plan(settings, script, check_only=False)
        report = carry_out(
            settings, replace(plan, report_mode="start", command=replace(plan.command, source=source))
        )
        write_json(report.to_json(), os.path.join(folder, "report"))
        return report.ending.exit_code

    threading.Thread(target=_follow, args=(int(caller),), daemon=True).start()
    try:
        command = TableCommand("rankrun", LAUNCH, run, "")
        command.main(["--standalone", *words, rank_main.__file__, folder], standalone_mode=False)
    except (UsageError, click.ClickException) as error:
        Path(folder, "usage").write_text(str(error).replace(" on the command line", ""))
    finally:
        if os.getppid() != int(caller):
            shutil.rmtree(folder, ignore_errors=True)


def _follow(caller: int) -> None:
    """Ends the phase if its caller dies."""
    while os.getppid() == caller:
        time.sleep(_CALLER_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
