"""What a call of one of the project's functions does, as its callers need to know."""

from dataclasses import dataclass
from typing import NamedTuple

from rankrun_preflight.scan.events import Event
from rankrun_preflight.scan.values import Value


@dataclass(slots=True)
class Effects:
    """What code has been seen to do besides its collectives. A frame gathers them for its summary."""

    is_blind: bool = False  # it runs code that the scan cannot see
    may_exit: bool = False
    has_left_world: bool = False  # it has destroyed the process group
    # With either of these, what it is given may make it do more.
    uses_arguments: bool = False
    reads_environment: bool = False


class Summary(NamedTuple):
    events: tuple[Event, ...]
    result: Value
    effects: Effects
    always_exits: bool = False
