"""The healthy cases, with every check and the watch on."""

import random
import re

from harness import CASES

_CASES = sorted((CASES / "healthy").glob("*.py"))


def run(seed, lab):
    """Returns the case's name, and its launch, which has ended."""
    case, rng = _CASES[seed % len(_CASES)], random.Random(seed)
    ranks = int(re.search(r"ranks=(\d+)", case.read_text())[1])
    options = "--cold-start" if rng.random() < 0.1 else ""
    launch = lab.start(f"{options} --nproc-per-node {ranks}", case)
    launch.process.wait(600)
    return case.stem, launch
