"""`rankrun status` and `rankrun explain`. Each takes the options as typed, and returns the exit code."""

import json
import os
from collections.abc import Callable, Sequence

from rankrun.config.options import JSON, Option, Typed
from rankrun.config.reporting import say, show
from rankrun.core.report import UsageError, write_json
from rankrun.runs import catalogue
from rankrun.runs import status as answers
from rankrun.runs.layout import RunError
from rankrun.runs.page import write_page
from rankrun.runs.status import Answer
from rankrun.runs.text import printable

# These come from the command line alone: RANKRUN_REPORT names a launch's report, which must not be replaced.
_HTML = Option("html", "FILE", str, "Write one self-contained page with the timeline and the stacks.")
_REPORT = Option("report", "FILE", str, "Write the outcome and findings as JSON.")
STATUS_OPTIONS = (JSON, _HTML)
EXPLAIN_OPTIONS = (JSON, _REPORT, _HTML)
_LOG_SUFFIXES = (".log", ".out", ".err")


def status(typed: Typed, words: Sequence[str]) -> int:
    """Show where each rank of a live job is, and which is persistently slowest.

    RUN is a run's id, the start or end of one, or its folder. By default it is the newest live run.
    """
    return _respond(_status, typed, words)


def explain(typed: Typed, words: Sequence[str]) -> int:
    """Say why a run ended, or what went wrong in the logs of any distributed job.

    RUN is a run's id, the start or end of one, its folder, or a file written by --report. By default it is
    the run that ended last. A LOG is a file, a folder, or - for standard input.
    """
    return _respond(_explain, typed, words)


def _status(words: Sequence[str]) -> Answer:
    if len(words) > 1:
        raise UsageError(f"status takes one run, not {len(words)}")
    if words:
        if not (run := catalogue.find_run(words[0], os.environ)):
            raise UsageError(f"{words[0]} is not a run folder; rankrun explain reads reports and logs")
        return answers.status(run, (), was_named=True)
    runs = catalogue.all_runs(os.environ, _say)
    live = catalogue.preferring_this_folder(run for run in runs if run.state == "live")
    if run := live[0] if live else catalogue.last_ended(runs):
        return answers.status(run, live[1:], was_named=False)
    return answers.status_without_runs(catalogue.where(os.environ))


def _explain(words: Sequence[str]) -> Answer:
    if not words:
        runs = catalogue.all_runs(os.environ, _say)
        if run := catalogue.last_ended(runs):
            return answers.explain_run(run)
        hint = "rankrun status shows a live one" if runs else "name the logs to read"
        raise UsageError(f"no run in {catalogue.where(os.environ)} has ended; {hint}")
    if len(words) == 1 and words[0] != "-":
        if run := catalogue.find_run(words[0], os.environ):
            return answers.explain_run(run)
        if catalogue.is_report(words[0]):
            return answers.explain_report(words[0])
    elif report := next(filter(catalogue.is_report, words), None):
        raise UsageError(f"{report} is a report; explain takes one run, or any number of logs")
    from rankrun.logs import LogError, explain_logs  # only logs pay for its patterns

    try:
        return answers.explain_findings(explain_logs(words), words)
    except LogError as error:
        raise UsageError(str(error)) from error


def _respond(question: Callable[[Sequence[str]], Answer], typed: Typed, words: Sequence[str]) -> int:
    report, page = _target("report", typed, words), _target("html", typed, words)
    try:
        answer = question(words)
    except (RunError, UsageError) as error:
        raise UsageError(printable(str(error))) from error
    try:
        if path := report:
            write_json(answer.document, path)
        if path := page:
            write_page(path, answer.document, answer.status_view, answer.title)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    text = printable("\n\n".join(filter(None, answer.paragraphs)))
    show(json.dumps(answer.document, indent=2) if typed.get("json") else text)
    return 0


def _target(key: str, typed: Typed, words: Sequence[str]) -> str:
    if key not in typed:
        return ""
    path = typed[key][-1]
    if not os.path.basename(path) or os.path.isdir(path):
        raise UsageError(f"--{key}: {path!r} is not a file's name")
    if os.path.isfile(path) and (
        path.endswith(_LOG_SUFFIXES)  # as in `explain --html job.log`
        or any(os.path.exists(word) and os.path.samefile(word, path) for word in words)
    ):
        raise UsageError(f"--{key} would overwrite {path}; give it a file of its own to write")
    return path


def _say(text: str) -> None:
    say(printable(text))
