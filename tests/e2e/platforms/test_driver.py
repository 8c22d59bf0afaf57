"""A driver whose nodes are all on this host, which needs no ssh."""

import signal
import subprocess
import sys
from collections import Counter

import pytest


def test_no_line_is_torn_and_no_byte_changed(lab):
    lab.script("""
        for n in range(10_000):
            sys.stdout.buffer.write(bytes([128 + rank]) * (100_000 if n % 2500 == 0 else 30) + b"\\n")
    """)
    lines = Counter(lab.run("--hosts localhost:2,localhost job.py").raw_out.splitlines())
    assert lines == {
        bytes([128 + rank]) * size: n for rank in range(3) for size, n in ((30, 9996), (100_000, 4))
    }


def test_an_option_that_is_not_valid_on_a_host(lab):
    job = lab.run("--hosts localhost --nproc neuron --no-python true", exits=2)
    assert job.err.endswith("--nproc-per-node: this host has no NeuronCore that the ranks could use\n")


def test_a_suspended_driver_is_not_taken_for_a_lost_one(lab):
    lab.script("touch('idle0'); time.sleep(10); touch('finished')")
    job = lab.start("--hosts localhost job.py", env={"RANKRUN_HOST_TIMEOUT": "4"}, stdin=subprocess.PIPE)
    lab.wait_until_idle(1)
    job.signal(signal.SIGTSTP)
    lab.wait_for("finished")
    job.signal(signal.SIGCONT)
    job.ends()


@pytest.mark.parametrize(
    ("change", "installed"),
    [
        ("rankrun._version.__version__ = '0.0.1'", "has rankrun 0.0.1"),
        ("rankrun.__path__ = []", "has another version of rankrun"),
    ],
    ids=["another number", "another entry point"],
)
def test_a_node_with_another_version_is_refused(lab, change, installed):
    wrapper = f"""
        #!/bin/sh
        code=$2; shift 2
        exec {sys.executable} -c "import rankrun; {change}; $code" "$@"
    """
    python = lab.write("python", wrapper, executable=True)
    cause = lab.run(f"--hosts localhost --remote-python {python} --no-python true", exits=78).cause
    assert (cause["code"], installed in cause["message"]) == ("rankrun-differs", True)
