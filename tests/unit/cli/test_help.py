import re

import pytest

from rankrun.cli.commands import COMMANDS
from rankrun.cli.parsing import TableCommand
from rankrun.config.options import LAUNCH, MEMORY


def help_of(name, columns=80):
    command = TableCommand(name)
    return command.make_context("rankrun", [], terminal_width=columns - 2).get_help()


def letters(text):
    """Without the spaces, since a line may also break at a dash."""
    return "".join(text.split())


@pytest.mark.parametrize("columns", [80, 100])
def test_the_overview_fits_two_screens_and_lists_the_commands_first(columns):
    text = help_of(None, columns)
    assert len(text.splitlines()) <= 90
    assert max(map(len, text.splitlines())) <= columns
    assert all(text.index(f"rankrun {name} ") < text.index("--nnodes") for name in COMMANDS)


def test_the_overview_names_every_option_but_those_of_the_memory_check():
    named = set(re.findall(r"--([\w-]+)", help_of(None)))
    assert {option.name for option in LAUNCH if option not in MEMORY} <= named


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_described(name):
    text = help_of(name)
    if name in ("run", "check", "wrap"):
        assert letters("rankrun memory --help") in letters(text)
        text += help_of("memory")
    for option in COMMANDS[name].options:
        assert letters(f"--{option.name} {option.metavar} {option.help}") in letters(text)
