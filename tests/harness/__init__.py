"""What the tests share: real launches, test hosts, and the rule for skipping."""

import os
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests/cases"
# Only a broken test waits this long; a busy machine must not fail a sound one.
PATIENCE = 120


def require(condition, reason):
    """Skips on a laptop that lacks something. CI must lack nothing."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def eventually(condition, describe=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain\n{describe()}"
        time.sleep(0.02)
    return result


def marked_line(path, mark="# cause"):
    return next(number for number, line in enumerate(Path(path).read_text().splitlines(), 1) if mark in line)
