"""Launchers started by hand, on hosts that differ in one thing."""

import os
import signal
import subprocess
import sys

import pytest

from harness import eventually, require
from harness.launching import RANKRUN, free_port

SECRET = "planted-hunter22"
FILES = {
    "job.py": "import helper, fast\nopen('../ran', 'w')\n",
    "helper.py": "rate = 1\n",
    "run.yaml": "steps: 1\n",
    "lib/fast.py": "",
    "lib/fast_math-1.0.dist-info/RECORD": "fast.py,,\n",
}
ENV = {"PYTHONPATH": "lib", "HF_TOKEN": SECRET, "XLA_FLAGS": f"--xla_a=1 --xla_b={SECRET}"}


def start(lab, files=None, env=None, options="", odd_options="", target="job.py"):
    """Three nodes, each in its own folder. Node 1 gets the changes, in which None removes a file."""
    meeting = f"--nnodes 3 --master-port {free_port()} {options}"
    nodes = []
    for node, letter in enumerate("abc"):
        own_files, own_env, own = (files or {}, env or {}, odd_options) if node == 1 else ({}, {}, "")
        for name, text in (FILES | own_files).items():
            if text is not None:
                lab.write(f"{letter}/{name}", text)
        words = f"{meeting} --node-rank {node} {own} {target} --config=run.yaml"
        nodes.append(lab.start(words, env=ENV | own_env, cwd=lab.folder / letter))
    return nodes


def markers(folder):
    return list(folder.rglob(".rankrun-*"))


NEWER = {"lib/fast_math-1.0.dist-info/RECORD": None, "lib/fast_math-1.1.dist-info/RECORD": "fast.py,,\n"}


@pytest.mark.parametrize(
    ("change", "code", "shown"),
    [
        ({"files": {"helper.py": "rate = 2\n"}}, "module-differs", "the module helper differs"),
        ({"files": {"helper.py": None}, "target": "-m job"}, "module-differs", "helper is missing"),
        ({"files": {"run.yaml": "steps: 2\n"}}, "file-differs", "run.yaml (--config) differs"),
        ({"files": NEWER}, "package-differs", "the version of fast-math differs"),
        ({"env": {"XLA_FLAGS": f"--xla_a=2 --xla_b={SECRET}"}}, "compiler-flag-differs", "XLA_FLAGS --xla_a"),
        ({"env": {"NCCL_ALGO": "Tree", "NCCL_EXTRA": SECRET}}, "variable-differs", "NCCL_ALGO differs"),
    ],
)
def test_the_odd_node_is_refused(lab, change, code, shown):
    for node in start(lab, **change):
        assert (node.ends(78).cause["code"], node.cause["ranks"]) == (code, [1])
        assert shown in node.err
        assert f"--skip {code}" in node.cause["fix"]
        assert SECRET not in f"{node.err}{node.report}"
    assert not (lab.folder / "ran").exists()


def test_a_healthy_look_alike_is_left_alone(lab):
    files = {"helper.py": "rate = 1\r\n", "notes.py": "", "lib/pip-1.0.dist-info/RECORD": ""}
    env = {
        "XLA_FLAGS": f"--xla_b={SECRET} --xla_dump_to=/tmp/x --xla_a=true",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_DEBUG": "INFO",
        "WANDB_API_KEY": "only-here",
    }
    for node in start(lab, files, env, "--strict --shared-dir ../new/ckpt --output-dir out/logs"):
        assert (node.ends().report["checks"]["symmetry"], node.report["findings"]) == ("pass", [])
        assert "../new/ckpt has" in node.err
    assert markers(lab.folder) == []
    assert not (lab.folder / "new").exists()


def test_another_role_runs_other_code_and_a_code_can_be_skipped(lab):
    files, env = {"helper.py": "", "run.yaml": ""}, {"NCCL_ALGO": "Tree"}
    for node in start(lab, files, env, odd_options="--role judge --skip variable-differs"):
        assert node.ends().report["findings"] == []


def test_a_fault_of_ours_leaves_the_check_unchecked(lab):
    lab.script("")
    broken = (
        "from rankrun_preflight.symmetry import files; files.read_files = None; "
        "import runpy; runpy.run_module('rankrun', run_name='__main__')"
    )
    for node in lab.nodes("job.py", "job.py", command=(sys.executable, "-c", broken)):
        assert node.ends().report["checks"]["symmetry"] == "unchecked"


@pytest.mark.parametrize("option", ["--shared-dir", "--output-dir"])
def test_one_node_checks_its_folders(lab, option):
    lab.script("")
    job = lab.run(f"{option} . {option} job.py/out job.py", exits=78)
    assert job.cause["code"] == "folder-unwritable"
    assert markers(lab.folder) == []


def test_a_full_disk_is_refused(lab):
    require(os.geteuid() == 0, "mounting needs root")
    lab.script("")
    (lab.folder / "disk").mkdir()
    fill = 'mount -t tmpfs -o size=1m none disk; fallocate -l 1M disk/a; "$@"; s=$?; ls -A disk; exit $s'
    job = lab.run(
        "--shared-dir disk job.py", exits=78, command=("unshare", "-m", "sh", "-c", fill, "-", *RANKRUN)
    )
    assert (job.cause["code"], job.out) == ("folder-full", "a\n")


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_markers_go_when_the_job_ends_during_the_search(lab, signum):
    nodes = start(lab, options="--shared-dir .")
    eventually(lambda: len(markers(lab.folder)) == 3 or nodes[0].process.poll() is not None)
    nodes[1].signal(signum)
    assert all(node.code for node in nodes)
    assert {path.parent.name for path in markers(lab.folder)} <= (
        {"b"} if signum == signal.SIGKILL else set()
    )


def test_a_folder_that_one_real_host_does_not_share(lab, hosts):
    lab.script("")
    (lab.folder / "data").mkdir()
    for number, target in ((1, lab.folder / "data"), (2, "/dev/shm"), (3, lab.folder / "data")):
        subprocess.run(hosts.on(number, "ln", "-s", str(target), "/run/data"), check=True)
    meeting = f"--nnodes 3 --master-addr {hosts.address(1)} --shared-dir /run/data"
    nodes = [hosts.start(lab, n + 1, f"{meeting} --node-rank {n} {lab.folder}/job.py") for n in range(3)]
    for node in nodes:
        assert (node.ends(78).cause["code"], node.cause["hosts"]) == ("folder-not-shared", [hosts.names[2]])
    assert markers(lab.folder) == []
