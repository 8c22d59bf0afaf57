"""How far a job has come, and how long it usually takes between collectives."""

from dataclasses import dataclass
from typing import Literal

StallTimeout = float | Literal["auto"]


@dataclass(frozen=True)
class Rhythm:
    """The longest times, in seconds, for which a job made no collective and then went on.

    `longest_pause` leaves out the start of the job. During `longest_stillness`, no rank worked in any other
    way either.
    """

    longest_pause: float = 0.0
    longest_stillness: float = 0.0


@dataclass(frozen=True)
class TrainingProgress:
    """What the watch has seen of one attempt. Times are Unix times on the coordinator's clock.

    `first_at` and `last_at` are when it first and last saw collectives finish. `waits` holds, by rank, the
    seconds spent waiting for other ranks.
    """

    collectives: int = 0
    first_at: float | None = None
    last_at: float | None = None
    waits: tuple[float, ...] = ()
    rhythm: Rhythm = Rhythm()
