"""RANKRUN_DEBUG=1."""

import re

import pytest

DEBUG = {"RANKRUN_DEBUG": "1"}
NOISY = "import os, sys; print('noise', os.environ['API_TOKEN'], file=sys.stderr)"


def logged(job):
    return "\n".join(re.findall(r"^rankrun debug \S+ \[\S+\] (.*)", job.err, re.MULTILINE))


def test_it_has_the_steps_and_each_caught_traceback(lab, quick_torch, breaking, secret):
    lab.script("import torch; print('ran')")
    job = lab.run("job.py --password hunter22", command=breaking("runs.last_good.take_snapshot"), env=DEBUG)
    for text in ("runtime torch", "symmetry: pass", "the ranks start warm", "the outcome is ok", "in fail"):
        assert text in logged(job)
    assert "the probe server: " in logged(job)
    assert job.out == "ran\n"
    assert not re.search(f"{secret}|hunter22|has no effect", job.err)


def test_it_has_the_error_output_of_each_child(lab, quick_torch, secret):
    lab.write("site-packages/sitecustomize.py", NOISY)
    lab.script("import torch")
    log = logged(lab.run("--nproc 2 job.py", env=DEBUG))
    for child in ("the inspection", "the scan", "the probe server", "the forkserver"):
        assert f"{child}: noise <secret " in log
    assert secret not in log


@pytest.mark.parametrize("env", [{}, {"RANKRUN_DEBUG": "0"}])
def test_it_is_off_by_default(lab, quick_torch, breaking, env):
    lab.script("import torch")
    job = lab.run("job.py", command=breaking("runs.last_good.take_snapshot"), env=env)
    assert not re.search("rankrun debug|Traceback", job.err)
