"""Names of `memory.estimates.setup`."""

from rankrun_preflight.memory.estimates.setup import Terms as Terms
