import shlex

import pytest

from rankrun.cli.completion import suggestions


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("reh", ["rehearse"]),
        ("che", ["check", "check_data.py"]),
        ("doc", ["doctor"]),
        ("ru", ["run", "runs"]),
        ("runs --l", ["--limit"]),
        ("doctor --runtime j", ["jax"]),
        ("doctor --t", ["--timeout"]),
        ("--nproc", ["--nproc-per-node"]),
        ("--nproc g", ["gpu"]),
        ("-r 3 --standalone --runtime=j", ["--runtime=jax"]),
        ("--config=che", ["--config=check_data.py"]),
        ("--runtime = j", ["jax"]),
        ("memory --device trn", ["trn1", "trn2", "trn3"]),
        ("scan src --sar", ["--sarif"]),
        ("scan --nproc", []),
        ("train.py --nproc", []),
        ("--log-dir c", []),
        ("--no-such-option --stand", ["--standalone"]),
    ],
)
def test_suggestions(tmp_path, monkeypatch, line, expected):
    (tmp_path / "check_data.py").touch()
    monkeypatch.chdir(tmp_path)
    *before, current = shlex.split(line)
    assert suggestions(before, current) == expected


def test_a_path_after_an_equals_sign_may_start_at_home_and_lead_into_a_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/a.toml").touch()
    assert suggestions([], "--config=~/jo") == ["--config=~/jobs/", "--config=~/jobs/a.toml"]
