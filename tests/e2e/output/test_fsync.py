"""A rank may call fsync on its output, which under torchrun is a file."""

import os
import pickle

import pytest

SYNC = "print('step'); os.fsync(sys.stdout); os.fdatasync(2); os.fsync(os.dup(1)); print('synced')"


@pytest.mark.parametrize(
    ("options", "imports"), [("", ""), ("--no-watch", ""), ("--no-preflight", "import torch")]
)
def test_in_a_rank(lab, options, imports):
    lab.script(f"{imports}\n{SYNC}")
    assert lab.run(f"{options} job.py").out == "step\nsynced\n"


def test_with_redirects_and_behind_a_shell(lab):
    lab.script(SYNC)
    lab.run(f"--redirects 3 --log-dir logs --no-python sh -c '{lab.python} job.py; true'")
    (log,) = lab.folder.glob("logs/*/attempt_0/0/stdout.log")
    assert log.read_text() == "step\nsynced\n"


@pytest.mark.ranks(1)
def test_other_uses_are_unchanged(tmp_path):
    class Log:
        sync = os.fsync

    with open(tmp_path / "file", "w") as file:
        Log().sync(file.fileno())
    os.fsync(1)  # the ranks have the wrapper, since this is a pipe
    assert pickle.loads(pickle.dumps(os.fsync)) is os.fsync
    for descriptor, error in ((os.pipe()[1], "Invalid argument"), (999, "Bad file descriptor")):
        with pytest.raises(OSError, match=error):
            os.fsync(descriptor)


def test_reopening_a_stream_loses_nothing(lab):
    job = lab.run("--no-python sh -c 'for n in 1 2 3; do echo $n > /dev/stdout; done'")
    assert job.out == "1\n2\n3\n"
