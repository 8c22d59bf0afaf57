"""`rankrun status`, and the output that it shares with `rankrun explain`."""

import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from rankrun.cli.output import say, show
from rankrun.config.options import Option, PageOptions, RawOptions, StatusOptions
from rankrun.core.report import UsageError, write_json
from rankrun.runs import catalogue
from rankrun.runs import status as answers
from rankrun.runs.catalogue import Match
from rankrun.runs.follow import follow
from rankrun.runs.layout import RunError
from rankrun.runs.page import write_page
from rankrun.runs.status import Answer
from rankrun.runs.text import count, format_time, printable

_LOG_SUFFIXES = (".log", ".out", ".err")
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def status(raw: RawOptions, words: Sequence[str]) -> int:
    options = StatusOptions(raw)
    return _watch(options, words) if options.watch else respond(_status, options, words)


def _status(words: Sequence[str]) -> Answer:
    if len(words) > 1:
        raise UsageError(f"status takes one run, not {len(words)}")
    if words:
        match = catalogue.find_run(words[0], os.environ) or _slurm_job_named_like_a_file(words[0])
        return answers.status(match.run, (), was_named=True).with_slurm_job(words[0], match.others)
    runs = catalogue.all_runs(os.environ, warn)
    if live := catalogue.preferring_this_directory(run for run in runs if run.state == "live"):
        return answers.status(live[0], live[1:], was_named=False)
    if run := catalogue.last_ended(runs):
        return answers.status(run, (), was_named=False).with_newer_runs(catalogue.newer_elsewhere(run, runs))
    return answers.status_without_runs(catalogue.where(os.environ))


def _slurm_job_named_like_a_file(name: str) -> Match:
    """Finds the run behind a name that is also a file. Output directories are often named after the job."""
    if not (runs := catalogue.runs_of_slurm_job(name, os.environ)):
        raise UsageError(f"{name} is not a run directory; rankrun explain reads reports and logs")
    return Match(runs[0], tuple(runs[1:]))


def _watch(options: StatusOptions, words: Sequence[str]) -> int:
    """Redraws the answer on a terminal, and appends it anywhere else. JSON has one line for each answer."""
    page = output_path(options, PageOptions.html, words)
    is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    shown = ""
    with _as_usage_errors():
        for answer, is_last in follow(lambda: _status(words), "".join(words), os.environ):
            _write_files(answer, page, report=None)
            text = _text(answer)
            if options.json:
                show(json.dumps(answer.document))
            elif is_last and not shown:  # there was nothing to watch
                show(text)
            elif is_terminal:
                show(_CLEAR_SCREEN + (text if is_last else _one_screen(text)))
            elif text != shown:
                show(f"--- {format_time(time.time())}\n{text}\n")
            shown = text
    return 0


def _one_screen(text: str) -> str:
    """Drops the lines that would scroll the top, with the ranks at fault, off the terminal."""
    columns, rows = shutil.get_terminal_size()
    lines, used = text.splitlines(), 0
    for number, line in enumerate(lines):
        used += 1 + max(0, len(line) - 1) // columns
        if used > rows - 2:  # one row is for the note, and one for the cursor
            return "\n".join([*lines[:number], f"... and {count(len(lines) - number, 'more line')}"])
    return text


def respond(
    find_answer: Callable[[Sequence[str]], Answer],
    options: PageOptions,
    words: Sequence[str],
    report: str | None = None,
) -> int:
    """Prints the answer of `status` or `explain`, and writes it to the `report` and to the HTML page."""
    page = output_path(options, PageOptions.html, words)
    with _as_usage_errors():
        answer = find_answer(words)
    _write_files(answer, page, report)
    show(json.dumps(answer.document, indent=2) if options.json else _text(answer))
    return 0


@contextlib.contextmanager
def _as_usage_errors() -> Iterator[None]:
    try:
        yield
    except (RunError, UsageError) as error:
        raise UsageError(printable(str(error))) from error


def _write_files(answer: Answer, page: str | None, report: str | None) -> None:
    try:
        if path := report:
            write_json(answer.document, path)
        if path := page:
            until = answer.run.until if answer.run else None
            write_page(path, answer.document, answer.status_view, answer.title, until)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _text(answer: Answer) -> str:
    return printable("\n\n".join(filter(None, answer.paragraphs)))


def output_path(options: PageOptions, option: Option[str | None], inputs: Sequence[str]) -> str | None:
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
