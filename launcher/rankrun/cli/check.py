"""`rankrun check`: a launch that ends after its checks."""

import os
from collections.abc import Sequence

from rankrun.cli.run import plan_and_execute
from rankrun.config.options import RawOptions
from rankrun.config.settings import Settings


def check(raw: RawOptions, words: Sequence[str]) -> int:
    return plan_and_execute(Settings(raw, os.environ), words, check_only=True)
