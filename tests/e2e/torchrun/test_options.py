"""Compares the options with torchrun's own parser, so that a test fails when torchrun gains one."""

import pytest
from torch.distributed.run import get_args_parser

from harness.launching import free_port
from rankrun.cli.dispatch import command_for
from rankrun.config.options import TORCHRUN, Options

ACTIONS = [action for action in get_args_parser()._actions if action.option_strings and action.dest != "help"]


def parsed(*words):
    command, rest = command_for([*words, "job.py"])
    return {key: value for key, value in command.make_context("rankrun", list(rest)).params.items() if value}


def test_the_options_are_the_same():
    assert {action.dest for action in ACTIONS} == {option.key for option in TORCHRUN}


@pytest.mark.parametrize("action", ACTIONS, ids=lambda action: action.dest)
def test_every_spelling_and_prefix_that_torchrun_takes(action):
    others = [name for other in ACTIONS if other is not action for name in other.option_strings]
    prefixes = {name[:end] for name in action.option_strings for end in range(3, len(name))}
    unique = {
        prefix for prefix in prefixes if not any(name.startswith(prefix) for name in [*others, "--help"])
    }
    is_switch = Options.by_key(action.dest).kind == "switch"
    for spelling in (unique - {f"--{option.name}" for option in Options.all()}) | set(action.option_strings):
        for words in [[spelling]] if is_switch else [[spelling, "1"], [f"{spelling}=1"]]:
            assert parsed(*words) == {action.dest: True if is_switch else ("1",), "words": ("job.py",)}


def test_rendezvous_settings_in_literal_quotes_as_torchs_own_tests_pass_them(lab):
    words = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:{free_port()}"
    job = lab.run(words, "--rdzv-conf='join_timeout=1,timeout=5'", "--no-python", "true", exits=75)
    assert "within 1 s" in job.cause["message"]
