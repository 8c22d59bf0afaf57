"""Compares the world and the devices that a rank has really got with those that were planned for it."""

import sys

from . import gaps, hook
from .import_hooks import AT_START

_CODE = "job-smaller"
_is_judged = False


def compare(framework: str, processes: int, devices: "int | None" = None) -> None:
    """`devices` counts the rank's own accelerators. Only its first world is judged: later ones are phases."""
    global _is_judged
    if _is_judged or not hook.is_the_rank():
        return
    _is_judged = True
    ranks, planned = int(AT_START.get("WORLD_SIZE", 1)), int(AT_START.get("RANKRUN_DEVICE_COUNT", 0))
    if processes < ranks and "mpi4py" not in sys.modules:  # whose ranks reach each other through MPI
        text = f"{framework} formed a world of {processes}, but the job has {ranks} ranks"
        gaps.report(f"{text}\nRanks outside that world do not train with it.", code=_CODE)
    if devices is not None and devices < planned:
        found = f"{devices} of the {planned} devices" if devices else "only the CPU, and none of the devices"
        gaps.report(f"{framework} uses {found} that were planned for each rank", code=_CODE)


def excuse() -> None:
    """The script itself has chosen its world or its devices."""
    global _is_judged
    _is_judged = True
