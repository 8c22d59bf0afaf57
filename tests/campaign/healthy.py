"""Healthy jobs, with every check and the watch on."""

import random
import re
from pathlib import Path

from harness import CASES

_CASES = sorted((CASES / "healthy").glob("*.py"))
_IRREGULAR_JOB = Path(__file__).with_name("irregular_job.py")
_PHASES = (
    "compile_in_python compile_in_native_code compile_in_a_child compile_in_a_thread download evaluate "
    "checkpoint"
).split()
# A phase with work in it outlasts the least limit of `auto`, which is 90 s. A silent wait cannot be told
# from a stall, so it stays below that.
_LONG_SECONDS, _SHORT_SECONDS, _WAIT_SECONDS = (100, 130), (2, 15), (10, 60)


def run(seed, lab):
    """Returns the case's name, and its launch, which has ended."""
    case, rng = _CASES[seed % len(_CASES)], random.Random(seed)
    ranks = int(re.search(r"ranks=(\d+)", case.read_text())[1])
    options = "--cold-start" if rng.random() < 0.1 else ""
    launch = lab.start(f"{options} --nproc-per-node {ranks}", case)
    launch.process.wait(600)
    return case.stem, launch


def run_irregular(seed, lab):
    """Returns the job's phases, and its launch under --stall-timeout auto, which has ended."""
    rng = random.Random(seed)
    long = _PHASES[seed % len(_PHASES)], _LONG_SECONDS
    other = ("wait", _WAIT_SECONDS) if rng.random() < 1 / 3 else (rng.choice(_PHASES), _SHORT_SECONDS)
    phases = " ".join(
        f"{kind}:{rng.randint(*seconds)}:{rng.choice(['all', 0, 1])}"
        for kind, seconds in rng.sample([long, other], 2)
    )
    launch = lab.start(f"--stall-timeout auto --nproc-per-node 2 {_IRREGULAR_JOB} {phases}")
    launch.process.wait(1200)
    return phases, launch
