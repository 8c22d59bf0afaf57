"""Measures the scan's speed on real code against Python's compiler, and what it adds to a repeated launch.

    python benchmarks/scan.py

The code is that of the installed transformers, accelerate and Lightning, which the tests need anyway.
"""

import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKRUN = (sys.executable, "-m", "rankrun")
COMPILE = "import pathlib; [compile(p.read_bytes(), p, 'exec') and 0 for p in pathlib.Path().rglob('*.py')]"


def copy_lines(wanted, directory):
    lines = 0
    for package in ("accelerate", "lightning", "transformers"):
        root = Path(importlib.util.find_spec(package).origin).parent
        for path in sorted(root.rglob("*.py"), key=lambda path: (len(path.parts), path)):
            if lines >= wanted:
                return lines
            (copy := directory / path.relative_to(root.parent)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
            lines += path.read_bytes().count(b"\n")
    return lines


def measure(directory, *argv):
    """Runs a command, and returns its seconds and its peak memory in MiB."""
    began, environ = time.perf_counter(), {**os.environ, "RANKRUN_STATE_DIR": str(directory / ".state")}
    child = subprocess.Popen(
        argv, cwd=directory, env=environ, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"{argv} failed")
    return time.perf_counter() - began, usage.ru_maxrss >> 10


def sizes():
    for wanted in (100_000, 300_000, 1_000_000):
        with tempfile.TemporaryDirectory() as name:
            lines = copy_lines(wanted, directory := Path(name))
            seconds, memory = measure(directory, *RANKRUN, "scan", ".")
            ratio = seconds / measure(directory, sys.executable, "-c", COMPILE)[0]
        print(f"{lines:>9,} lines: {seconds:5.1f} s, {ratio:.1f} x compiling them, {memory} MiB", flush=True)


def launches():
    with tempfile.TemporaryDirectory() as name:
        copy_lines(100_000, directory := Path(name))
        (directory / "job.py").write_text(
            "import torch, accelerate\naccelerate.Accelerator().prepare(model)\n"
        )
        check = (*RANKRUN, "check", "--nproc=2", "--skip=reachability")
        added = [
            measure(directory, *check, "job.py")[0] - measure(directory, *check, "--skip=scan", "job.py")[0]
            for _ in range(10)
        ]
    print(f"added to a launch: {added[0]:.2f} s at first, then {statistics.median(added[1:]):.2f} s")


if __name__ == "__main__":
    sizes()
    launches()
