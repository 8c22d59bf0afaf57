"""Runs the jobs in cases/trainers, which other launchers start, alone and under `rankrun wrap`."""

import json
import re
import shutil
from pathlib import Path

from harness import marked_line
from harness.launching import free_port

TRAINERS = Path(__file__).parents[1] / "cases/trainers"


def copy_jobs(lab):
    shutil.copytree(TRAINERS, lab.folder, dirs_exist_ok=True)


def results(job):
    return sorted(map(json.loads, re.findall(r"RESULT (.*)", job.out)))


def assert_same_results_and_true_blame(lab, command):
    """The wrapped job prints its results before rank 1 makes its wrong call, so one run shows both."""

    def start(words, **environment):
        port = str(free_port())
        return lab.start(words.replace("PORT", port), command=["env"], env={"PORT": port, **environment})

    alone = start(command).ends()
    wrapped = start(f"{lab.python} -m rankrun wrap {command}", ODD="1")
    assert [result[:2] for result in results(alone)] == [[0, 2], [1, 2]]
    assert results(wrapped.ends(70)) == results(alone)
    cause = wrapped.cause
    assert (cause["code"], cause["ranks"]) == ("collective-mismatch", [1]), wrapped
    place = cause["locations"][0]
    assert (Path(place["file"]).name, place["line"]) == ("planting.py", marked_line(TRAINERS / "planting.py"))
    assert wrapped.err.count("[collective-mismatch]") == 1
    assert "Traceback" not in wrapped.err
    return wrapped
