"""Names of `memory.settings`."""

from rankrun_preflight.memory.settings import PRESETS as PRESETS
