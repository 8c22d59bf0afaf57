import os
import shlex
import subprocess
import sys

import pytest

from rankrun.cli.completion import suggestions


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("reh", ["rehearse"]),
        ("che", ["check", "check_data.py"]),
        ("doc", ["doctor"]),
        ("doctor --runtime j", ["jax"]),
        ("doctor --t", ["--timeout"]),
        ("--nproc", ["--nproc-per-node"]),
        ("--nproc g", ["gpu"]),
        ("-r 3 --standalone --runtime=j", ["jax"]),
        ("--runtime = j", ["jax"]),
        ("memory --device trn", ["trn1", "trn2", "trn3"]),
        ("scan src --sar", ["--sarif"]),
        ("scan --nproc", []),
        ("train.py --nproc", []),
        ("--log-dir c", []),
        ("--no-such-option --stand", ["--standalone"]),
    ],
)
def test_suggestions(lab, monkeypatch, line, expected):
    monkeypatch.chdir(lab.write("check_data.py", "").parent)
    *before, current = shlex.split(line)
    assert suggestions(before, current) == expected


def test_bash_completes_a_runs_id(lab):
    run = lab.run("--no-preflight --no-python true").report["run"]["id"]
    tab = 'eval "$(rankrun completion bash)"; COMP_WORDS=(rankrun status "") COMP_CWORD=2; _rankrun rankrun'
    environ = lab.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", f"{tab}; echo $COMPREPLY"], env=environ).split() == [
        run.encode()
    ]


def test_an_unknown_shell(lab):
    assert "bash, zsh, fish" in lab.run("completion csh", exits=2).err
