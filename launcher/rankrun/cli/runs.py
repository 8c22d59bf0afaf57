"""`rankrun runs`."""

import json
import os
from collections.abc import Sequence

from rankrun.cli.output import show
from rankrun.cli.status import warn
from rankrun.config.options import RawOptions, RunsOptions
from rankrun.core.report import SCHEMA, UsageError
from rankrun.runs import catalogue
from rankrun.runs.layout import RunError
from rankrun.runs.listing import ListedRun, run_table
from rankrun.runs.text import count


def runs(raw: RawOptions, words: Sequence[str]) -> int:
    options = RunsOptions(raw)
    limit = options.limit
    if words:
        raise UsageError("runs takes no arguments; rankrun explain RUN shows one run")
    try:
        stored, unreadable = catalogue.read_runs(os.environ)
    except RunError as error:
        raise UsageError(str(error)) from error
    # A job that has been running for days must not be hidden by the short ones since.
    listed = [ListedRun.read(run) for n, run in enumerate(stored) if n < limit or run.state == "live"]
    if options.json:
        document = {"schema": SCHEMA, "runs": [run.to_json() for run in listed], "total": len(stored)}
        show(json.dumps({**document, "unreadable": list(unreadable)}, indent=2))
    elif listed:
        show("\n".join(run_table(listed)))
        if older := len(stored) - len(listed):
            warn(f"not shown: {count(older, 'older run')}; --limit {len(stored)} lists all")
    else:
        show(f"{catalogue.where(os.environ)} has no record of a run.")
    if unreadable:
        warn(f"skipping {count(len(unreadable), 'unreadable run')}: {next(iter(unreadable.values()))}")
    return 0
