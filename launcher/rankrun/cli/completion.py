"""`rankrun completion`. Each shell's script asks rankrun at every Tab, so it never goes out of date."""

import os
from collections.abc import Iterable, Mapping, Sequence

import click

from rankrun.cli import dispatch
from rankrun.config.options import Option, Typed
from rankrun.config.values import Choice
from rankrun.core.plan import CHECKS
from rankrun.core.report import UsageError
from rankrun.platforms import PLATFORMS
from rankrun.runs import catalogue
from rankrun_preflight.hardware.specs import CHIPS

# With no suggestion, each falls back on the names of files.
_SCRIPTS = {
    "bash": """\
_rankrun() {
    local IFS=$'\\n'
    COMPREPLY=($("$1" completion -- words "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null))
}
complete -o default -F _rankrun rankrun""",
    "zsh": """\
_rankrun() {
    local -a found=(${(f)"$($words[1] completion -- words "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    compset -P '--*='
    compadd -a found || _files
}
compdef _rankrun rankrun""",
    "fish": """\
function __rankrun_words
    set -l current (commandline -ct)
    set -l option (string match -r -- '^--[^=]*=' "$current"; or echo)
    for word in (rankrun completion -- words (commandline -opc)[2..] "$current" 2>/dev/null)
        echo -- "$option$word"
    end
end
complete -c rankrun -a '(__rankrun_words)'""",
}
_VALUES: Mapping[str, Iterable[str]] = {
    "device": ("cpu", *CHIPS),
    "nproc-per-node": ("auto", "gpu", "tpu", "neuron", "cpu"),
    "platform": PLATFORMS,
    "skip": CHECKS,
}


def command(typed: Typed, words: Sequence[str]) -> int:
    """Print a script that completes rankrun's commands, options and values, for bash, zsh or fish."""
    match words:
        case ["words", *before, current]:
            click.echo("".join(f"{word}\n" for word in suggestions(before, current)), nl=False)
        case [shell] if shell in _SCRIPTS:
            click.echo(_SCRIPTS[shell])
        case _:
            raise UsageError(f"name one shell: {', '.join(_SCRIPTS)}")
    return 0


def suggestions(before: Sequence[str], current: str) -> list[str]:
    """After `--option=`, they are bare values. bash makes a word of the equals sign itself."""
    if current.startswith("--") and "=" in current:
        name, _, current = current.partition("=")
        before = [*before, name]
    before, current = [word for word in before if word != "="], "" if current == "=" else current
    found = sorted(word for word in _possible(before, current) if word.startswith(current))
    # A command's name must not hide a script that starts alike.
    if found and not before and not current.startswith("-"):
        found += sorted(name for name in os.listdir() if name.startswith(current) and name.endswith(".py"))
    return found


def _possible(before: Sequence[str], current: str) -> Iterable[str]:
    table, rest = dispatch.command_for(before)
    pending: Option | None = None
    for word in rest:
        if pending:
            pending = None
        elif word.startswith("-"):
            option = table.option_for(word)
            pending = option if option and option.kind != "switch" and "=" not in word else None
        elif not table.interspersed:  # the rest is the script's
            return ()
    if pending:
        return pending.parse.names if isinstance(pending.parse, Choice) else _VALUES.get(pending.name, ())
    if current.startswith("-"):
        return (f"--{name}" for name in (*table.options, "help", "version"))
    if not before:
        return dispatch.COMMANDS if current else ()
    if before[0] == "completion":
        return _SCRIPTS
    if before[0] in ("status", "explain") and (current[:1].isdecimal() or before[0] == "status"):
        return (run.card.id for run in catalogue.all_runs(os.environ, lambda note: None))
    return ()
