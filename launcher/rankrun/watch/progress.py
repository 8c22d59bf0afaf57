"""Follows an attempt's progress: its collectives, who waits for whom, and how long it pauses."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from rankrun.core.progress import Rhythm, StallTimeout, TrainingProgress
from rankrun.watch.poller import Poller

# A stall is a pause in which the ranks have stood still for this long at least, and for that many times as
# long as ever before. The whole pause must also be that many times as long as any other.
WARNING_SECONDS, _WARNING_FACTORS = 30.0, (3, 2)
AUTO_SECONDS, _AUTO_FACTORS = 90.0, (5, 3)
# With no collective yet and no earlier run to learn from, a job may be waiting for data or for a service.
AUTO_STARTUP_SECONDS = 300.0
_SAMPLE_SECONDS = 2.0
_FASTEST_SAMPLE_SECONDS = 0.4
_SAMPLES_PER_LIMIT = 100


class StallTimer:
    """Times the pauses between collectives, and decides when one is a stall. Times are monotonic.

    `pause` is the time since any rank issued a collective, and `stillness` the part of it since any rank
    worked. `number` counts the pauses.
    """

    def __init__(self, timeout: StallTimeout | None, earlier: Sequence[Rhythm], now: float) -> None:
        self.rhythm = Rhythm()
        self.number = 0
        self.pause = self.stillness = 0.0
        self.has_collectives = False
        self._timeout, self._earlier = timeout, [each for each in earlier if each != Rhythm()]
        self._paused_at = self._still_at = now
        self._calls = 0

    @property
    def usual(self) -> Rhythm:
        """The longest times of this attempt, the earlier ones and the last good run."""
        known = [self.rhythm, *self._earlier]
        return Rhythm(max(r.longest_pause for r in known), max(r.longest_stillness for r in known))

    @property
    def sample_seconds(self) -> float:
        """How often the agents are to look for work, or 0 while collectives show that there is some."""
        interval = _SAMPLE_SECONDS
        if isinstance(self._timeout, float | int):
            interval = min(interval, max(_FASTEST_SAMPLE_SECONDS, self._timeout / _SAMPLES_PER_LIMIT))
        return interval if self.pause >= interval else 0.0

    def record_calls(self, now: float, calls: int, last_at: float, has_collectives: bool) -> None:
        """Takes the number of calls that all ranks have issued, and the time of the last."""
        if calls != self._calls:
            # The last call may be a poll later than the one that ended the pause, so only `pause` is certain.
            self._learn(self.pause if self.has_collectives else 0.0)
            self._calls, self.number = calls, self.number + 1
            self._paused_at = self._still_at = max(self._paused_at, min(now, last_at))
            self.stillness = 0.0
        self.has_collectives |= has_collectives
        self.pause = now - self._paused_at

    def record_work(self, sampled_at: float, worked_at: float) -> None:
        """Takes the time up to which all nodes have been sampled, and the last time that any worked."""
        if worked_at > self._still_at:
            self._learn(0.0)
            self._still_at = worked_at
        self.stillness = max(0.0, sampled_at - self._still_at)

    def restart(self, now: float) -> None:
        """Forgets the present pause, since the job was suspended or could not be seen."""
        self._paused_at = self._still_at = now
        self.pause = self.stillness = 0.0

    def finish(self) -> None:
        """Learns from the last pause, which has ended with the job's success."""
        self._learn(self.pause if self.has_collectives else 0.0)

    def deserves_warning(self, allowance: float = 0.0) -> bool:
        is_covered = self.has_collectives or self._timeout is not None
        return is_covered and self.stillness >= self._limit(WARNING_SECONDS + allowance, _WARNING_FACTORS)

    def has_timed_out(self, allowance: float = 0.0) -> bool:
        return self._still_at + self.stillness >= self.times_out_at(allowance)

    def times_out_at(self, allowance: float = 0.0) -> float:
        """Returns the time at which the limit runs out if the ranks stay still."""
        if self._timeout is None:
            return math.inf
        if self._timeout != "auto":
            return self._still_at + self._timeout + allowance
        least = AUTO_SECONDS if self.has_collectives or self._earlier else AUTO_STARTUP_SECONDS
        return self._still_at + self._limit(least + allowance, _AUTO_FACTORS)

    def describe(self, is_fatal: bool) -> tuple[str, str]:
        """Returns the start of a stall's headline, and a note on the job's rhythm and on the limit."""
        usual = self.usual.longest_pause
        if not self.has_collectives:
            rhythm = "The job has finished no collective yet."
        elif usual < 1:
            rhythm = "The job has never paused for as long as a second before."
        else:
            rhythm = f"The job's longest pause before was {usual:.0f} s."
        if self._timeout is None:
            limit = "It goes on waiting; --stall-timeout would stop it."
        else:
            option = "--stall-timeout " + ("auto" if self._timeout == "auto" else f"{self._timeout:g}")
            limit = f"The limit of {option} has run out." if is_fatal else f"It will be stopped by {option}."
        return f"no rank has made progress for {self.stillness:.0f} s", f"{rhythm} {limit}"

    def _limit(self, least: float, factors: tuple[int, int]) -> float:
        """Returns the stillness that makes the present pause a stall."""
        usual, worked = self.usual, self._still_at - self._paused_at
        return max(least, factors[0] * usual.longest_stillness, factors[1] * usual.longest_pause - worked)

    def _learn(self, pause: float) -> None:
        known = self.rhythm
        self.rhythm = Rhythm(max(known.longest_pause, pause), max(known.longest_stillness, self.stillness))


def measure_progress(earlier: TrainingProgress, poller: Poller, rhythm: Rhythm) -> TrainingProgress:
    """Returns an attempt's progress as of the latest poll."""
    progress = replace(earlier, waits=tuple(round(each, 3) for each in poller.lags.waits), rhythm=rhythm)
    count, first_at, last_at = poller.finished_calls()
    if count <= earlier.collectives:
        return progress
    to_unix_time = time.time() - time.monotonic()
    return replace(
        progress,
        collectives=count,
        first_at=earlier.first_at or first_at + to_unix_time,
        last_at=max(earlier.last_at or 0.0, last_at + to_unix_time),
    )
