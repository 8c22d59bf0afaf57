"""The template's side of a warm start (see process/warm/).

The template is started with a rank's own command, and halts in `sitecustomize`. Each rank is a fork that
returns from there, so Python itself goes on to run the script as `__main__`.
"""

import _signal  # type: ignore[import-not-found]

# Holds the template's orders, and is padded: a rank's own variables take its place in /proc/self/environ.
ORDERS = "RANKRUN_TEMPLATE"
ROOM_FOR_VARIABLES = 16 << 10
LONGEST_MESSAGE = 1 << 17
# A scheduler may send these to every process of the job. The template blocks them.
JOB_SIGNALS = [getattr(_signal, f"SIG{name}") for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2")]
