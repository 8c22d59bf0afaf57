"""When a pause is a stall, what counts as work, and who is a persistent straggler."""

import ast
import json
import random
import textwrap
from pathlib import Path

import pytest

from rankrun.core.files import keyed_path, write_keyed
from rankrun.core.progress import Rhythm
from rankrun.core.snapshots import RankProfile
from rankrun.diagnose.lag import Comparison, GroupCounts, Lag, LagTracker
from rankrun.runs import last_good
from rankrun.watch.loops import PollingLoop, as_polling_loop
from rankrun.watch.procfs import Usage
from rankrun.watch.progress import StallTimer
from rankrun.watch.source import SourceCache
from rankrun.watch.work import ThreadActivity, find_polling_loop


class Job:
    """Feeds a timer as the watch does, once a second."""

    def __init__(self, timeout=None, earlier=()):
        self.timer, self.now, self.calls, self.last_at = StallTimer(timeout, earlier, 0.0), 0.0, 0, 0.0

    def step(self):
        self.calls, self.last_at = self.calls + 1, self.now
        self.timer.record_calls(self.now, self.calls, self.last_at, True)
        return self

    def pause(self, seconds, works=False):
        """Returns the seconds after which the warning and the timeout were first due, or None for each."""
        warned = stopped = None
        for second in range(1, seconds + 1):
            self.now += 1
            self.timer.record_calls(self.now, self.calls, self.last_at, self.calls > 0)
            self.timer.record_work(self.now, self.now if works else 0.0)
            warned = warned or (second if self.timer.deserves_warning() else None)
            stopped = stopped or (second if self.timer.has_timed_out() else None)
        return warned, stopped


@pytest.mark.parametrize(
    ("timeout", "before", "after"),
    [(None, (None, None), (30, None)), (45.0, (30, 45), (30, 45)), ("auto", (30, 300), (30, 90))],
)
def test_the_limits_before_and_after_the_first_collective(timeout, before, after):
    assert Job(timeout).pause(400) == before
    assert Job(timeout).step().pause(400) == after


@pytest.mark.parametrize("timeout", [None, 5.0, "auto"])
def test_a_job_that_works_is_never_stalled(timeout):
    assert Job(timeout).step().pause(5000, works=True) == (None, None)


def test_the_limits_grow_with_the_pauses_that_ended():
    job = Job("auto").step()
    job.pause(40)
    assert job.step().timer.rhythm == Rhythm(40, 40)
    assert job.pause(400) == (120, 200)
    assert Job("auto", [Rhythm(40, 40)]).step().pause(400) == (120, 200)
    assert Job(50.0, [Rhythm(400, 400)]).step().pause(400) == (None, 50)


@pytest.mark.parametrize(("timeout", "at"), [(None, float("inf")), (7.5, 17.5), ("auto", 150)])
def test_the_moment_of_the_timeout_is_known_in_advance(timeout, at):
    job = Job(timeout, [Rhythm(50, 1)]).step()
    job.pause(10, works=True)
    job.pause(2)
    assert job.timer.times_out_at() == at


def test_a_slow_start_does_not_raise_the_limits():
    job = Job("auto")
    job.pause(600, works=True)
    assert job.step().pause(100) == (30, 90)


def test_a_suspension_is_neither_a_stall_nor_learned():
    job = Job(20.0).step()
    job.now += 3600
    job.timer.restart(job.now)
    assert job.pause(10) == (None, None)
    assert job.step().timer.rhythm == Rhythm(10, 10)


def test_the_rhythm_of_a_last_good_run_may_be_missing_or_damaged(tmp_path):
    environ = {"RANKRUN_STATE_DIR": str(tmp_path)}
    assert last_good.load_rhythm("job", environ) is None
    for rhythm, expected in [({"longest_pause": 7}, Rhythm(7)), ({"longest_pause": "7"}, None), (None, None)]:
        write_keyed(path := keyed_path(environ, "last-good", "job"), json.dumps({"rhythm": rhythm}))
        assert last_good.load_rhythm("job", environ) == expected
    Path(path).write_text('{"format": 2}')
    assert last_good.load_rhythm("job", environ) is None


@pytest.mark.parametrize(
    ("activity", "is_work"),
    [
        (ThreadActivity(1, Usage(0.9, 0, 10)), True),
        (ThreadActivity(1, Usage(0.03, 0.95, 10)), True),  # busy, on a host with 30 threads for each CPU
        (ThreadActivity(1, Usage(0.004, 0.7, 100)), False),  # a watchdog that ticks on that host
        (ThreadActivity(1, Usage(0.001, 0, 5), bytes_moved=10**6), True),
        (ThreadActivity(1, Usage(0.001, 0, 5), bytes_moved=80), False),  # a heartbeat
        (ThreadActivity(1, Usage(0.001, 0, 5), leads=True), True),
        (ThreadActivity(1, Usage(0.001, 0, 5), leads=True, loop=PollingLoop("")), False),
        (ThreadActivity(1, Usage(0.001, 0, 5), 80, leads=True, loop=PollingLoop("")), True),
        (ThreadActivity(1, Usage(1, 0, 5), leads=True, loop=PollingLoop("")), True),
        (ThreadActivity(1, Usage(1, 0, 5), leads=True, loop=PollingLoop("", only_waits=True)), False),
    ],
)
def test_what_counts_as_work(activity, is_work):
    assert activity.is_work == is_work


@pytest.mark.parametrize(
    ("source", "polls"),
    [
        ("while not os.path.exists(path): time.sleep(1)", True),
        ("for step in steps:\n  while True:\n    if ready(): break\n    time.sleep(1)", True),
        ("while True:\n  for batch in batches: time.sleep(1)", False),
        ("while step < total: step += 1; time.sleep(1)", False),
        ("while time.time() < end: time.sleep(1)", False),
        ("while chunk := source.recv(9): parts.append(chunk); time.sleep(1)", False),
        ("while not done():\n  def step(): time.sleep(1)", False),
        ("while todo: todo = todo[1:]; time.sleep(1)", False),
        ("while True:\n  n = n + 1\n  if n > 9: break\n  time.sleep(1)", False),
        ("while True:\n  if time.time() > end: break\n  time.sleep(1)", False),
        ("while spent < 9: spent = time.time() - began; time.sleep(1)", False),
        ("while step < total:\n  with lock: open(log); step += 1; time.sleep(1)", False),
        ("while not ready():\n  if time.time() > end: raise TimeoutError\n  time.sleep(1)", True),
        ("while not work.is_completed(): n += 1; print(n); time.sleep(1)", True),
        ("while not ready(): delay = min(delay * 2, 9); time.sleep(delay)", True),
        ("while self.state != 'done': self.state = self.ask(); time.sleep(1)", True),
        ("while not ready(): n += 1; print(f'waiting for {n} s'); time.sleep(1)", True),
        ("while True:\n  try: return load()\n  except OSError: n += 1\n  time.sleep(n)", True),
    ],
)
def test_which_loops_only_poll(tmp_path, source, polls):
    (path := tmp_path / "job.py").write_text(textwrap.dedent(source))
    loop, _ = find_polling_loop([[str(path), source.count("\n") + 1, "f"]], SourceCache(str))
    assert (loop is not None) == polls


@pytest.mark.parametrize(("handler", "is_work"), [("print(error)", False), ("pass", True)])
def test_output_is_progress_unless_the_retry_loop_itself_prints(handler, is_work):
    source = f"while True:\n  try: load(); break\n  except OSError as error: {handler}\n  time.sleep(1)"
    loop = as_polling_loop("job.py", ast.parse(source).body[0])
    assert ThreadActivity(1, Usage(0.001, 0, 5), 80, leads=True, loop=loop).is_work == is_work


def follow(step_times, steps, is_pipeline=False):
    """Samples a job whose ranks take `step_times(step)` to reach a barrier. Returns the lags found."""
    chance, tracker, lags = random.Random(0), LagTracker(len(step_times(0))), []
    began, at = 0.0, 0.0
    for step in range(steps):
        times = step_times(step)
        while at < began + max(times):
            counts = {rank: step + 1 if began + own <= at else step for rank, own in enumerate(times)}
            tracker.record(at, 0.125, [GroupCounts("world", counts, is_pipeline)])
            at += chance.uniform(0.05, 0.2)
        began += max(times)
        if (lag := tracker.suspect()) and lag.is_persistent:
            lags.append(lag)
    return lags, tracker


def test_a_straggler_is_found_with_its_cost():
    lags, tracker = follow(lambda _: [0.1, 0.4, 0.1, 0.1], 100)
    assert {lag.ranks for lag in lags} == {(1,)}
    assert lags[0].seconds < 10
    assert lags[-1].lost / lags[-1].seconds == pytest.approx(0.75, abs=0.1)
    assert tracker.waits == pytest.approx([30, 0, 30, 30], abs=4)


def test_the_ranks_of_a_slow_host_are_named_together():
    assert follow(lambda _: [0.1, 0.1, 0.1, 0.1, 0.5, 0.5], 50)[0][0].ranks == (4, 5)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_equal_ranks_with_uneven_steps_have_no_straggler(ranks):
    chance = random.Random(ranks)
    assert follow(lambda _: [chance.uniform(0.05, 1) for _ in range(ranks)], 3000)[0] == []


def test_logging_checkpoints_and_pipelines_are_no_stragglers():
    assert follow(lambda _: [0.45, 0.4, 0.4], 1000)[0] == []
    assert follow(lambda step: [0.41, 20 if step == 50 else 0.42, 0.4], 300)[0] == []
    assert follow(lambda _: [0.1, 0.4], 100, is_pipeline=True)[0] == []


@pytest.mark.parametrize(("cpu", "queued", "is_named"), [(0.9, 0, True), (0.01, 0, True), (0.3, 0.6, False)])
def test_a_rank_that_only_lacks_a_cpu_is_not_named(cpu, queued, is_named):
    comparison = Comparison(1, 0)
    for at in range(8):
        own = RankProfile(1, at, cpu * at, queued * at, ("/src/train.py:7:step",), "augment(batch)")
        comparison.add([own, RankProfile(0, at, 0.3 * at, 0)])
    finding = comparison.explain(Lag((1,), 5, 10, True), 0.3, {0: "a", 1: "b"})
    assert (finding is not None) == is_named
    assert not finding or (finding.code, finding.locations[0].line) == ("rank-slow", 7)
