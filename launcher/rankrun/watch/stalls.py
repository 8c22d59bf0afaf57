"""The coordinator's search for a job that stands still, and for a rank that keeps slowing it down."""

import asyncio
import time
from dataclasses import dataclass

from rankrun.diagnose.lag import NOTICEABLE_SECONDS, Comparison
from rankrun.diagnose.wait_graph import WaitGraph
from rankrun.protocol.watch_messages import BUSY_DEVICE_SECONDS
from rankrun.watch.poller import REPLY_SECONDS, Poller
from rankrun.watch.progress import StallTimer
from rankrun_preflight.findings import Finding

# A round that comes this late shows that the launcher, and perhaps the whole job, was suspended.
_SUSPENDED_SECONDS = 3.0
# How long a stall may go unreported after `ranks-waiting` has named the line, if no cause can be added.
_ALREADY_TOLD_SECONDS = 60.0


@dataclass
class Pause:
    """What is known and has been said of one pause between collectives. The allowances are in seconds."""

    number: int = -1
    device_allowance: float = 0.0
    warning_allowance: float = 0.0
    wait_is_reported: bool = False
    stall_is_reported: bool = False


class StallWatch:
    """Times the pauses of one attempt, which is polled every `interval` seconds, and explains a stall."""

    def __init__(self, poller: Poller, timer: StallTimer, interval: float) -> None:
        self.pause = Pause()
        self._poller, self._timer, self._interval = poller, timer, interval
        self._idle_clock = time.monotonic() - time.process_time()  # our own work is no suspension

    def time_the_pause(self) -> None:
        """Gives the timer the latest replies, and tells the agents whether to look for work."""
        poller, timer, now = self._poller, self._timer, time.monotonic()
        idle_before, self._idle_clock = self._idle_clock, now - time.process_time()
        if self._idle_clock - idle_before > self._interval + _SUSPENDED_SECONDS:
            timer.restart(now)
        has_collectives = timer.has_collectives or poller.finished_calls()[0] > 0
        timer.record_calls(now, *poller.issued_calls(), has_collectives)
        if timer.number != self.pause.number:
            self.pause, poller.sample_seconds = Pause(timer.number), 0.0
            return
        if work := poller.work():
            timer.record_work(work.sampled_at, work.worked_at)
            if work.is_held:
                timer.restart(now)
        poller.sample_seconds = poller.sample_seconds or timer.sample_seconds

    async def check(self, may_stop: bool) -> tuple[WaitGraph, Finding] | None:
        """Returns a stall's warning, or its error if it has outlasted --stall-timeout and we `may_stop`.

        If that limit runs out before the next round, this waits for the very moment.
        """
        timer = self._timer
        seconds_left = timer.times_out_at(self.pause.device_allowance) - time.monotonic()
        is_about_to_stop = may_stop and timer.stillness > 0 and seconds_left < self._interval
        if not (is_about_to_stop or self._deserves_warning()):
            return None
        from rankrun.diagnose.stall import explain_stall, find_stall

        if is_about_to_stop:
            await asyncio.sleep(timer.times_out_at(self.pause.device_allowance) - time.monotonic())
        if not await self._poller.poll(True, REPLY_SECONDS, "stall"):
            return None
        self.time_the_pause()
        wait_graph, pause = self._poller.wait_graph(), self.pause
        stall = find_stall(wait_graph)
        pause.device_allowance = BUSY_DEVICE_SECONDS if stall.on_devices else 0.0
        if pause.wait_is_reported and not stall.is_specific:
            pause.warning_allowance = _ALREADY_TOLD_SECONDS
        is_fatal = may_stop and timer.has_timed_out(pause.device_allowance)
        if not (is_fatal or self._deserves_warning()):
            return None
        pause.stall_is_reported = True
        headline, note = timer.describe(is_fatal)
        return wait_graph, explain_stall(wait_graph, stall, headline, note, is_fatal, pause.wait_is_reported)

    def _deserves_warning(self) -> bool:
        pause = self.pause
        allowance = max(pause.device_allowance, pause.warning_allowance)
        return not pause.stall_is_reported and self._timer.deserves_warning(allowance)


class LagWatch:
    """Profiles a suspected straggler of one attempt."""

    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._comparison: Comparison | None = None
        self._named: set[int] = set()

    def check(self) -> Finding | None:
        """Returns one warning for each straggler, once it has proved persistent."""
        poller = self._poller
        lag = poller.lags.suspect()
        if lag is None or self._named.intersection(lag.ranks):
            self._comparison, poller.profiled = None, ()
            return None
        if self._comparison is None or self._comparison.rank not in lag.ranks:
            self._comparison = Comparison(lag.ranks[0], poller.lags.waiter)
        poller.profiled = (self._comparison.rank, self._comparison.peer)
        self._comparison.add(poller.profiles)
        delay = poller.digests.typical_delay(lag.ranks)
        if not (lag.is_persistent and delay >= NOTICEABLE_SECONDS):
            return None
        if finding := self._comparison.explain(lag, delay, poller.hosts):
            self._named.update(lag.ranks)
        return finding
