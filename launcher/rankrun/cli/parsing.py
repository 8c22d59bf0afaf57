"""Builds a click command from the tables of commands and options, accepting all of torchrun's spellings."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import click

from rankrun.cli.commands import COMMANDS
from rankrun.config.options import TORCHRUN, Option, RawOptions
from rankrun.core.report import UsageError
from rankrun_preflight.spelling import nearest

Action = Callable[[RawOptions, Sequence[str]], int]
BUILT_IN_OPTIONS = ("help", "version")
# A misspelt option must share this many leading characters with another for that to be suggested.
_SHORTEST_COMMON_PREFIX = 4


class TableCommand(click.Command):
    """One of rankrun's commands. click only splits its words; `Settings` parses the options' values.

    `name` is None if the user named no command, which means `run`. An `action` replaces the command's own.
    """

    def __init__(self, name: str | None, action: Action | None = None) -> None:
        self._name, self._action = name, action
        self._words: Sequence[str] = ()
        spec = COMMANDS[name or "run"]
        options = (*spec.options, *spec.refused)
        self.options = {option.name: option for option in options}
        self.takes_script = spec.takes_script
        self._by_short = {option.short: option for option in options if option.short}
        parameters: list[click.Parameter] = [_to_click(option) for option in options]
        parameters.append(click.Argument(["words"], nargs=-1, type=click.UNPROCESSED))
        settings = {
            "allow_interspersed_args": not spec.takes_script,
            "help_option_names": ["-h", "--help"],
            "max_content_width": 110,
        }
        super().__init__(f"rankrun {name}" if name else "rankrun", settings, self._run, parameters)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        self._words = tuple(args)
        return super().parse_args(ctx, self._normalize(args))

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from rankrun.cli.help import write_command_help, write_overview

        if self._name:
            write_command_help(formatter, self._name)
        else:
            write_overview(formatter)

    def option_for(self, word: str) -> Option[Any] | None:
        """Returns the option that a word names in any of its spellings, if there is one."""
        if not word.startswith("--"):
            return self._by_short.get(word[1:])
        names = self._matching_names(word.partition("=")[0])
        return self.options.get(names[0]) if len(names) == 1 else None

    def _run(self, words: Sequence[str], **given: Any) -> int:
        raw = {key: ["true"] if value is True else value for key, value in given.items() if value}
        name = self._name or "run"
        action: Action = self._action or getattr(import_module(f"rankrun.cli.{name}"), name)
        return action(raw, words)

    def _normalize(self, words: list[str]) -> list[str]:
        """Rewrites the options into the spellings that click knows. The script's own words are untouched."""
        rest, normalized = list(words), []
        while rest and rest[0] != "--" and (_is_option(rest[0]) or not self.takes_script):
            word, needs_value = self._normalize_word(rest.pop(0))
            normalized.append(word)
            if needs_value:
                if not rest or rest[0].startswith("--"):
                    raise UsageError(f"{word} needs a value")
                normalized.append(rest.pop(0))
        return normalized + rest

    def _normalize_word(self, word: str) -> tuple[str, bool]:
        """Returns the word as click knows it, and whether the next word is its value."""
        if not _is_option(word):
            return word, False
        spelling, equals, value = word.partition("=")
        if word.startswith("--"):
            name = self._full_name(spelling)
            return f"--{name}{equals}{value}", not equals and _takes_value(self.options.get(name))
        if word[1] not in (*self._by_short, "h") or word[2:3].isalpha():
            raise self._unknown(spelling)
        if len(spelling) == 2:  # argparse takes -r=3 for -r3
            word = spelling + value
        return word, len(word) == 2 and _takes_value(self._by_short.get(word[1]))

    def _matching_names(self, spelling: str) -> list[str]:
        name = spelling[2:].replace("_", "-")
        if name in self.options or name in BUILT_IN_OPTIONS:
            return [name]
        # Only torchrun's options may be abbreviated, so that adding one of ours cannot break an abbreviation.
        return [each.name for each in TORCHRUN if each.name in self.options and each.name.startswith(name)]

    def _full_name(self, spelling: str) -> str:
        names = self._matching_names(spelling)
        if not names:
            raise self._unknown(spelling)
        if len(names) > 1:
            candidates = ", ".join(f"--{name}" for name in names)
            raise UsageError(f"{spelling} is ambiguous: it could be {candidates}")
        return names[0]

    def _unknown(self, spelling: str) -> UsageError:
        match = _suggestion(spelling, [f"--{name}" for name in (*self.options, *BUILT_IN_OPTIONS)])
        hint = f"did you mean {match}?" if match else f"see {self.name} --help"
        if self.takes_script:
            from rankrun.cli.other_launchers import advice

            hint = advice(str(self.name), self._words, self.option_for, self.options) or hint
        return UsageError(f"unknown option {spelling} on the command line; {hint}")


def _suggestion(spelling: str, names: Sequence[str]) -> str | None:
    """Returns the option that the user most likely meant.

    In order of preference, that is the only one that starts with the spelling, a very similar one, the one
    with the longest prefix in common, or a somewhat similar one.
    """
    word = f"--{spelling.lstrip('-').replace('_', '-')}"

    def only_one_with(prefix: str) -> str | None:
        matches = [name for name in names if name.startswith(prefix)]
        return matches[0] if len(matches) == 1 else None

    if match := only_one_with(word) or nearest(word, names, 0.8):
        return match
    for length in reversed(range(len("--") + _SHORTEST_COMMON_PREFIX, len(word))):
        if match := only_one_with(word[:length]):
            return match
    return nearest(word, names)


def _is_option(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _takes_value(option: Option[Any] | None) -> bool:
    return option is not None and option.kind != "switch"


def _to_click(option: Option[Any]) -> click.Option:
    names = [f"--{option.name}", option.key]
    if option.short:
        names.append(f"-{option.short}")
    if option.kind == "switch":
        return click.Option(names, is_flag=True)
    return click.Option(names, multiple=True)
