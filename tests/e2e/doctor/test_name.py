"""`doctor` was a possible name for a script before it was a command, and such a script still runs."""

import os

import pytest

from rankrun.cli.dispatch import command_for

SCRIPT = "#!/usr/bin/env python3\nimport sys; print('mine', *sys.argv[1:])\n"


@pytest.mark.parametrize(
    ("file", "words", "variables"),
    [
        ("doctor", "doctor", {}),
        ("doctor/__main__.py", "doctor", {}),
        ("doctor", "run doctor", {}),
        ("doctor.py", "-m doctor", {}),
        ("bin/doctor", "--no-python doctor", {}),
        ("doctor.py", "doctor", {"PET_MODULE": "1"}),
        ("bin/doctor", "doctor", {"RANKRUN_NO_PYTHON": "1"}),
    ],
)
def test_a_script_of_that_name_is_launched_with_its_arguments(lab, file, words, variables):
    lab.write(file, SCRIPT, executable=True)
    path = f"{lab.folder}/bin:{os.environ['PATH']}"
    assert lab.run(f"{words} --json", env={"PATH": path, **variables}).out == "mine --json\n"


@pytest.mark.parametrize(
    ("file", "variable"),
    [("doctor.py", "X"), ("doctor/notes.txt", "X"), ("x", "PET_MODULE"), ("x", "RANKRUN_NO_PYTHON")],
)
def test_what_would_not_launch_leaves_the_name_to_the_command(lab, monkeypatch, file, variable):
    lab.write(file, SCRIPT)
    monkeypatch.chdir(lab.folder)
    monkeypatch.setenv(variable, "1")
    assert command_for(["doctor"])[0].name == "rankrun doctor"


@pytest.mark.parametrize("words", ["train.py", "--runtime tensorflow", "--timeout 0", "--nnodes 2"])
def test_wrong_usage_is_one_line_and_exit_2(lab, words):
    run = lab.run(f"doctor {words}", exits=2)
    assert (run.out, len(run.err.splitlines())) == ("", 1)


def test_it_is_in_the_help(lab):
    assert "rankrun doctor" in lab.run("--help").out
    assert "--runtime" in lab.run("doctor --help").out
