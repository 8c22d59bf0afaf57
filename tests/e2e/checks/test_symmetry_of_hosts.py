"""Launchers started by hand, on hosts that differ in one thing."""

import signal
import sys

import pytest

from harness import eventually
from harness.launching import free_port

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
    """Three nodes, each in its own directory. Node 1 gets the changes, in which None removes a file."""
    rendezvous = f"--nnodes 3 --master-port {free_port()} {options}"
    nodes = []
    for node, letter in enumerate("abc"):
        own_files, own_env, own = (files or {}, env or {}, odd_options) if node == 1 else ({}, {}, "")
        for name, text in (FILES | own_files).items():
            if text is not None:
                lab.write(f"{letter}/{name}", text)
        words = f"{rendezvous} --node-rank {node} {own} {target} --config=run.yaml"
        nodes.append(lab.start(words, env=ENV | own_env, cwd=lab.folder / letter))
    return nodes


def markers(directory):
    return list(directory.rglob(".rankrun-*"))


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
def test_a_node_that_differs_is_refused(lab, change, code, shown):
    for node in start(lab, **change):
        assert (node.ends(78).cause["code"], node.cause["ranks"]) == (code, [1])
        assert shown in node.err
        assert f"--skip {code}" in node.cause["fix"]
        assert SECRET not in f"{node.err}{node.report}"
    assert not (lab.folder / "ran").exists()


def test_harmless_differences_pass(lab):
    files = {"helper.py": "rate = 1\r\n", "notes.py": "", "lib/pip-1.0.dist-info/RECORD": ""}
    env = {
        "XLA_FLAGS": f"--xla_b={SECRET} --xla_dump_to=/tmp/x --xla_a=true",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_DEBUG": "INFO",
        "WANDB_API_KEY": "only-here",
    }
    for node in start(lab, files, env, "--strict --shared-dir ../new/ckpt --output-dir out/logs"):
        assert (node.ends().report["checks"]["symmetry"], node.report["findings"]) == ("pass", [])
        assert "../new/ckpt has" in node.report["check_notes"]["symmetry"]
    assert markers(lab.folder) == []
    assert not (lab.folder / "new").exists()


def test_another_role_runs_other_code_and_a_code_can_be_skipped(lab):
    files, env = {"helper.py": "", "run.yaml": ""}, {"NCCL_ALGO": "Tree"}
    for node in start(lab, files, env, odd_options="--role judge --skip variable-differs"):
        assert node.ends().report["findings"] == []


def test_an_internal_error_leaves_the_check_unchecked(lab):
    lab.script("")
    broken = (
        "from rankrun_preflight.symmetry import files; files.read_files = None; "
        "import runpy; runpy.run_module('rankrun', run_name='__main__')"
    )
    for node in lab.nodes("job.py", "job.py", command=(sys.executable, "-c", broken)):
        assert node.ends().report["checks"]["symmetry"] == "unchecked"


@pytest.mark.parametrize("option", ["--shared-dir", "--output-dir"])
def test_one_node_checks_its_directories(lab, option):
    lab.script("")
    job = lab.run(f"{option} . {option} job.py/out job.py", exits=78)
    assert job.cause["code"] == "folder-unwritable"
    assert markers(lab.folder) == []


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_markers_are_removed_when_the_job_ends_during_the_search(lab, signum):
    nodes = start(lab, options="--shared-dir .")
    eventually(lambda: len(markers(lab.folder)) == 3 or nodes[0].process.poll() is not None)
    nodes[1].signal(signum)
    assert all(node.code for node in nodes)
    assert {path.parent.name for path in markers(lab.folder)} <= (
        {"b"} if signum == signal.SIGKILL else set()
    )
