"""The watch and `rankrun status` for a job that was started on other hosts over ssh."""

import json

import pytest

from harness import CASES, eventually
from harness.cases import Case


@pytest.mark.parametrize("name", ["mixed_dtypes", "jax_has_one_more_batch"])
def test_a_faulty_job_is_explained_across_hosts(lab, ssh, name):
    case = Case(CASES / f"faulty/{name}.py")
    words = f"--no-preflight {ssh.all} --html page.html {case.path}"
    job = ssh.start(lab, 0, words, "JAX_PLATFORMS=cpu").ends(70)
    case.assert_explained(job)
    assert job.cause["hosts"] == [ssh.names[rank + 1] for rank in case.odd]
    assert job.err.count(f"[{job.cause['code']}]") == 1
    assert "<table" in (lab.folder / "page.html").read_text()
    assert ssh.leftovers() == []


def test_status_of_a_job_on_other_hosts(lab, ssh):
    def running_lanes():
        status_view = json.loads(lab.run("status --json").out)["scene"]
        lanes = status_view["lanes"] if status_view else []
        return any("running" in lane["doing"] for lane in lanes) and lanes

    lab.script("idle()  # cause")
    state = f"RANKRUN_STATE_DIR={lab.environ['RANKRUN_STATE_DIR']}"
    ssh.start(lab, 0, f"--no-preflight {ssh.all} job.py", state)
    lab.wait_until_idle(3)
    lanes = eventually(running_lanes)
    assert [lane["ranks"] for lane in lanes] == ["0-2"]
    assert lanes[0]["stack"][0]["text"] == "idle()"
