"""The entry point of `rankrun`. It tunes the garbage collector for a quick start, then imports the rest."""

import atexit
import gc
from typing import NoReturn

OBJECTS_BETWEEN_COLLECTIONS = 20_000


def main() -> NoReturn:
    # Imports create little garbage, and none is worth collecting at exit.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    from rankrun.cli.dispatch import dispatch

    dispatch()
