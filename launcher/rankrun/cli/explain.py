"""`rankrun explain`."""

import os
from collections.abc import Sequence

from rankrun.cli.status import output_path, respond, warn
from rankrun.config.options import ExplainOptions, RawOptions
from rankrun.core.report import UsageError
from rankrun.runs import catalogue
from rankrun.runs import status as answers
from rankrun.runs.status import Answer


def explain(raw: RawOptions, words: Sequence[str]) -> int:
    options = ExplainOptions(raw)
    return respond(_explain, options, words, output_path(options, ExplainOptions.report, words))


def _explain(words: Sequence[str]) -> Answer:
    if not words:
        runs = catalogue.all_runs(os.environ, warn)
        if run := catalogue.last_ended(runs):
            return answers.explain_run(run)
        hint = "rankrun status shows one that is still running" if runs else "name the logs to read"
        raise UsageError(f"no run in {catalogue.where(os.environ)} has ended; {hint}")
    if len(words) == 1 and words[0] != "-":
        if run := catalogue.find_run(words[0], os.environ):
            return answers.explain_run(run)
        if catalogue.is_report(words[0]):
            return answers.explain_report(words[0])
    elif report := next(filter(catalogue.is_report, words), None):
        raise UsageError(f"{report} is a report; explain takes one run, or any number of logs")
    from rankrun.logs import LogError, explain_logs  # compiling its patterns is slow

    try:
        return answers.explain_findings(explain_logs(words), words)
    except LogError as error:
        raise UsageError(str(error)) from error
