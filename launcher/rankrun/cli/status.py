"""`rankrun status`, and the output that it shares with `rankrun explain`."""

import json
import os
from collections.abc import Callable, Sequence

from rankrun.cli.output import say, show
from rankrun.config.options import Option, RawOptions, StatusOptions
from rankrun.core.report import UsageError, write_json
from rankrun.runs import catalogue
from rankrun.runs import status as answers
from rankrun.runs.layout import RunError
from rankrun.runs.page import write_page
from rankrun.runs.status import Answer
from rankrun.runs.text import printable

_LOG_SUFFIXES = (".log", ".out", ".err")


def status(raw: RawOptions, words: Sequence[str]) -> int:
    return respond(_status, StatusOptions(raw), words)


def _status(words: Sequence[str]) -> Answer:
    if len(words) > 1:
        raise UsageError(f"status takes one run, not {len(words)}")
    if words:
        if not (run := catalogue.find_run(words[0], os.environ)):
            raise UsageError(f"{words[0]} is not a run directory; rankrun explain reads reports and logs")
        return answers.status(run, (), was_named=True)
    runs = catalogue.all_runs(os.environ, warn)
    live = catalogue.preferring_this_directory(run for run in runs if run.state == "live")
    if run := live[0] if live else catalogue.last_ended(runs):
        return answers.status(run, live[1:], was_named=False)
    return answers.status_without_runs(catalogue.where(os.environ))


def respond(
    find_answer: Callable[[Sequence[str]], Answer],
    options: StatusOptions,
    words: Sequence[str],
    report: str | None = None,
) -> int:
    """Prints the answer of `status` or `explain`, and writes it to the `report` and to the HTML page."""
    page = output_path(options, StatusOptions.html, words)
    try:
        answer = find_answer(words)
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
    show(json.dumps(answer.document, indent=2) if options.json else text)
    return 0


def output_path(options: StatusOptions, option: Option[str | None], inputs: Sequence[str]) -> str | None:
    """Returns the file that an option names. It refuses to overwrite an input or a log."""
    if (path := options.value_of(option)) is None:
        return None
    if not os.path.basename(path) or os.path.isdir(path):
        raise UsageError(f"--{option.name}: {path!r} is not a file's name")
    if os.path.isfile(path) and (
        path.endswith(_LOG_SUFFIXES)  # as in `explain --html job.log`
        or any(os.path.exists(each) and os.path.samefile(each, path) for each in inputs)
    ):
        raise UsageError(f"--{option.name} would overwrite {path}; give it a file of its own to write")
    return path


def warn(text: str) -> None:
    """Prints a message that may quote a run's files, and so may hold control characters."""
    say(printable(text))
