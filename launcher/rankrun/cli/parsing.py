"""Builds click commands from the option table, with torchrun's spellings and prefixes."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from rankrun.config.options import SECTIONS, TORCHRUN, Option, Typed
from rankrun.core.report import UsageError
from rankrun_preflight.spelling import nearest

_BUILT_IN = ("help", "version")
_TELLING_START = 4


class TableCommand(click.Command):
    """Calls `action` with the options that were given, as text, and the words from SCRIPT on.

    With `interspersed` there is no SCRIPT, and options may also follow the operands.
    """

    def __init__(
        self,
        name: str,
        options: Sequence[Option],
        action: Callable[[Typed, Sequence[str]], int],
        operands: str,
        epilog: str | None = None,
        interspersed: bool = False,
    ) -> None:
        self.options = {option.name: option for option in options}
        self._action, self._operands, self.interspersed = action, operands, interspersed
        parameters: list[click.Parameter] = [_to_click(option) for option in options]
        parameters.append(click.Argument(["words"], nargs=-1, type=click.UNPROCESSED))
        settings = {
            "allow_interspersed_args": interspersed,
            "help_option_names": ["-h", "--help"],
            "max_content_width": 110,
        }
        super().__init__(name, settings, self._run, parameters, help=action.__doc__, epilog=epilog)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, self._spell_out(args))

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", *filter(None, [self._operands])]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        listed = {option for options in SECTIONS.values() for option in map(id, options)}
        others = tuple(option for option in self.options.values() if id(option) not in listed)
        last_title = "Options" if len(others) == len(self.options) else "Report"
        for title, options in {**SECTIONS, last_title: others}.items():
            if rows := [(_synopsis(o), o.help) for o in options if self.options.get(o.name) is o]:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=34)

    def option_for(self, word: str) -> Option | None:
        """By any of its spellings."""
        if not word.startswith("--"):
            return next(
                (each for each in self.options.values() if each.short and word[1:] == each.short), None
            )
        try:
            return self.options.get(self._full_name(word.partition("=")[0]))
        except UsageError:
            return None

    def _run(self, words: Sequence[str], **given: Any) -> int:
        texts = {key: ["true"] if value is True else value for key, value in given.items() if value}
        return self._action(texts, words)

    def _spell_out(self, words: list[str]) -> list[str]:
        """Gives each option before SCRIPT its full name. What follows SCRIPT is not looked at."""
        rest, spelt = list(reversed(words)), []
        shorts = {option.short: option for option in self.options.values() if option.short}
        while rest and rest[-1] != "--" and (self.interspersed or _is_option(rest[-1])):
            word = rest.pop()
            if not _is_option(word):
                takes_next = False
            elif word.startswith("--"):
                typed, equals, value = word.partition("=")
                name = self._full_name(typed)
                word = f"--{name}{equals}{value}"
                takes_next = not equals and name in self.options and self.options[name].kind != "switch"
            elif word[1] in (*shorts, "h") and not word[2:3].isalpha():
                word = word.replace("=", "", 1) if word[2:3] == "=" else word
                takes_next = len(word) == 2 and word[1] in shorts and shorts[word[1]].kind != "switch"
            else:
                raise self._unknown(word.partition("=")[0])
            if takes_next and (not rest or rest[-1].startswith("--")):
                raise UsageError(f"{word} needs a value")
            spelt += [word, rest.pop()] if takes_next else [word]
        return spelt + rest[::-1]

    def _full_name(self, typed: str) -> str:
        name = typed[2:].replace("_", "-")
        if name in self.options or name in _BUILT_IN:
            return name
        # Only torchrun's options may be shortened, so that no option of ours makes a prefix ambiguous.
        matches = [o.name for o in TORCHRUN if o.name in self.options and o.name.startswith(name)]
        if len(matches) > 1:
            raise UsageError(
                f"{typed} is ambiguous: it could be {', '.join(f'--{match}' for match in matches)}"
            )
        if not matches:
            raise self._unknown(typed)
        return matches[0]

    def _unknown(self, typed: str) -> UsageError:
        names = [f"--{name}" for name in (*self.options, *_BUILT_IN)]
        hint = f"; did you mean {match}?" if (match := _meant(typed, names)) else ""
        return UsageError(f"unknown option {typed} on the command line{hint or f'; see {self.name} --help'}")


def _meant(typed: str, names: Sequence[str]) -> str | None:
    """One that it begins, else one that is very near, else the one with which it shares the longest start."""
    word = f"--{typed.lstrip('-').replace('_', '-')}"

    def only_one_that_starts_as(start: str) -> str | None:
        matches = [name for name in names if name.startswith(start)]
        return matches[0] if len(matches) == 1 else None

    starts = (word[:length] for length in range(len(word), len("--") + _TELLING_START - 1, -1))
    starts_alike = next(filter(None, map(only_one_that_starts_as, starts)), None)
    return only_one_that_starts_as(word) or nearest(word, names, 0.8) or starts_alike or nearest(word, names)


def _is_option(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _to_click(option: Option) -> click.Option:
    names = [f"--{option.name}", option.key, *([f"-{option.short}"] if option.short else [])]
    return (
        click.Option(names, is_flag=True) if option.kind == "switch" else click.Option(names, multiple=True)
    )


def _synopsis(option: Option) -> str:
    return f"{f'-{option.short}, ' if option.short else ''}--{option.name} {option.metavar}".rstrip()
