"""Names of `memory.budget`."""

from rankrun_preflight.memory.budget import bars as bars
from rankrun_preflight.memory.budget import gib as gib
from rankrun_preflight.memory.budget import phase_table as phase_table
