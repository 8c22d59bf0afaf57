"""What a real launch leaves for the next morning, and when `runs` names the command."""

import json

import pytest

from rankrun.cli.dispatch import command_for

FAILS_ONCE = "sys.exit(3 if (rank, os.environ['TORCHELASTIC_RESTART_COUNT']) == (1, '0') else 0)"


def test_a_restarted_job_is_summed_up_once_and_found_by_its_slurm_id(lab):
    lab.script(FAILS_ONCE)
    lab.write("runs/events.out.tfevents", "")
    slurm = {"SLURM_JOB_ID": "127", "SLURM_ARRAY_JOB_ID": "123", "SLURM_ARRAY_TASK_ID": "4"}
    nodes = lab.nodes("--html live.html job.py", "job.py", options="--max-restarts 1", env=[slurm] * 2)
    assert [node.ends().err.count("1 incident; time lost") for node in nodes] == [1, 0]
    (listed,) = json.loads(lab.run("runs --json").out)["runs"]
    assert (listed["outcome"], listed["restarts"], listed["slurm_job_id"]) == ("ok", 1, "123_4")
    assert "1 incident; time lost" in lab.run("explain 123_4 --html stored.html").out
    for page in ("live.html", "stored.html"):
        assert "1 incident; time lost" in (lab.folder / page).read_text()


@pytest.mark.parametrize(
    ("file", "variable", "command"),
    [
        ("runs", "", "rankrun"),
        ("runs/__main__.py", "", "rankrun"),
        ("runs/__main__.py", "PET_MODULE", "rankrun"),
        ("runs.py", "PET_MODULE", "rankrun"),
        ("runs.py", "", "rankrun runs"),
        ("runs/events", "", "rankrun runs"),
        ("runs/events", "PET_MODULE", "rankrun runs"),
    ],
)
def test_only_what_can_be_launched_hides_the_command(lab, monkeypatch, file, variable, command):
    lab.write(file, "")
    monkeypatch.chdir(lab.folder)
    monkeypatch.setattr("sys.path", [])
    monkeypatch.setattr("sys.path_importer_cache", {})
    if variable:
        monkeypatch.setenv(variable, "1")
    assert command_for(["runs"])[0].name == command
