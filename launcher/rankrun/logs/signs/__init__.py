"""The messages that are recognised. The first that matches a line decides what the line is.

Lines are short by the time they get here, and repeats are bounded, so no pattern can run for long.
"""

from rankrun.logs.signs import c10d, launchers, memory, nccl, xla
from rankrun.logs.signs.sign import sign

_HARMLESS = sign(
    "harmless",
    "hint",
    "not a failure|nccl info|ccom info|waiting in store based|will retry|mapping failed",
    r"indicates that this is not a failure",
    r"(?:NCCL|CCOM) INFO(?!.*(?:\[rank|Watchdog))",
    r"Waiting in store based barrier",
    r"\[c10d\b.*will retry",
    r"memory mapping failed with OOM",
)
SIGNS = (_HARMLESS, *memory.SIGNS, *nccl.SIGNS, *xla.SIGNS, *c10d.SIGNS, *launchers.SIGNS)
