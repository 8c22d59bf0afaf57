"""Names of `memory.description`."""

from rankrun_preflight.memory.description import LayoutError as LayoutError
from rankrun_preflight.memory.description import validate_layout as validate_layout
