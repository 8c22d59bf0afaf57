"""A full disk and a memory cgroup, both of which need root to set up."""

import os
from pathlib import Path

import pytest

from harness import require
from harness.launching import RANKRUN


def test_a_full_log_disk_is_reported_and_ends_nothing(lab):
    require(os.geteuid() == 0, "mounting a small disk needs root")
    lab.script("for n in range(5000): print(n, 'x' * 100)")
    mount = 'mkdir logs && mount -t tmpfs -o size=64k tmpfs logs && exec "$@"'
    job = lab.run(
        "--nproc 2 --tee 3 --log-dir logs job.py", command=("unshare", "-m", "sh", "-c", mount, "-", *RANKRUN)
    )
    assert job.err.count("No space left on device") == 1
    assert len(job.out.splitlines()) == 10_000


@pytest.fixture
def small_cgroup():
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    root, limit = (
        ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")
        if "memory" in own
        else ("/sys/fs/cgroup", "memory.max")
    )
    parent = Path(root + own.get("memory", ""))
    group = (parent if parent.exists() else Path(root)) / f"rankrun-test-{os.getpid()}"
    require(os.access(group.parent, os.W_OK), "a memory cgroup needs root")
    group.mkdir()
    try:
        (group / limit).write_text(str(300 << 20))
        yield group
    finally:
        group.rmdir()


def test_an_oom_kill_is_named_and_another_jobs_sigkill_is_not(small_cgroup, lab):
    lab.script("touch('began'); wait_for('go'); os.kill(os.getpid(), signal.SIGKILL)", "neighbour.py")
    neighbour = lab.start("neighbour.py")
    lab.wait_for("began")
    lab.script("hoard = [b'x' * (20 << 20) for _ in range(200 * rank)]; idle()")
    enter = ("sh", "-c", f'echo $$ > {small_cgroup}/cgroup.procs; exec "$@"', "-", *RANKRUN)
    job = lab.run("--nproc 2 job.py", command=enter, exits=137)
    assert (job.cause["code"], job.cause["ranks"]) == ("rank-out-of-memory", [1])
    lab.write("go", "")
    assert neighbour.ends(137).cause["code"] == "rank-killed"
