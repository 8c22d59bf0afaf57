"""One rank of the benchmark. It exchanges JSON lines with the agent over its standard input, a socket."""

import importlib
import json
import os
import time
from collections.abc import Callable, Collection
from functools import partial

from rankrun.core.codec import decode, to_json
from rankrun.ranks.benchmark import Backend, Group, Outcome, Task
from rankrun.ranks.probes import GPU_CHOICE_ERRORS, CannotProbeError
from rankrun.ranks.probes.server_main import ignore_job_signals, one_line, set_variables
from rankrun_preflight.benchmark import AllReduce, Matmul
from rankrun_preflight.guard import Guard

_CHANNEL = 0
# A measurement is repeated for this long, and at least this often.
_SECONDS, _REPEATS = 0.4, 3
_MOST_ALL_REDUCES = 20
# Messages grow from this size until an all-reduce takes this long, so that a slow link is measured quickly.
_FIRST_MESSAGE, _GROWTH, _LONG_ENOUGH_SECONDS = 1 << 20, 4, 0.05


def main(module: str) -> None:
    ignore_job_signals()
    with open(_CHANNEL, "rb", closefd=False) as lines:
        setup = json.loads(next(lines))
        set_variables(setup["variables"])
        rank = _Rank(int(os.environ["RANK"]), setup["traits"])
        rank.answer(partial(rank.load, module))
        for line in lines:
            rank.answer(partial(rank.run, decode(Task, json.loads(line))))


class _Rank:
    _backend_class: type[Backend]
    _backend: Backend

    def __init__(self, rank: int, traits: Collection[str]) -> None:
        self._rank, self._traits = rank, traits

    def answer(self, work: Callable[[], Outcome]) -> None:
        with Guard("the benchmark") as guard:
            outcome = work()
        if isinstance(guard.error, CannotProbeError | ImportError):
            outcome = Outcome(self._rank, error=one_line(guard.error), broken=True)
        elif isinstance(guard.error, RuntimeError | OSError):
            is_in_use = any(text.lower() in str(guard.error).lower() for text in GPU_CHOICE_ERRORS)
            outcome = Outcome(self._rank, error=one_line(guard.error), broken=is_in_use)
        elif guard.error:  # most likely a version of the framework that we do not know
            outcome = Outcome(self._rank, error=guard.note, broken=True)
        os.write(_CHANNEL, to_json(outcome).encode() + b"\n")

    def load(self, module: str) -> Outcome:
        self._backend_class = importlib.import_module(module).Backend
        return Outcome(self._rank)

    def run(self, task: Task) -> Outcome:
        match task.action:
            case "open":
                self._backend = self._backend_class(self._traits)
                return Outcome(self._rank, self._backend.name, tuple(self._backend.devices))
            case "matmul":
                indexes = range(len(self._backend.devices))
                return Outcome(self._rank, matmuls=tuple(self._matmul(index, task.size) for index in indexes))
            case "all-reduce":
                group = self._backend.connect(task.group, f"benchmark/{task.number}/{task.group[0]}")
                size, seconds = time_all_reduce(group, task.size)
                wrong_ranks = () if group.verify() else (self._rank,)
                return Outcome(self._rank, all_reduce=AllReduce(group.devices, size, seconds, wrong_ranks))
            case "disconnect":
                self._backend.disconnect()
            case "release":
                self._backend.release()
        return Outcome(self._rank)

    def _matmul(self, index: int, size: int) -> Matmul:
        product = self._backend.product(index, size)
        product.multiply()
        is_correct = product.verify()
        times: list[float] = []
        deadline = time.monotonic() + _SECONDS
        while len(times) < _REPEATS or time.monotonic() < deadline:
            times.append(_timed(product.multiply))
            is_correct = product.is_unchanged() and is_correct
        return Matmul(self._backend.devices[index], size, product.dtype, min(times), is_correct)


def time_all_reduce(group: Group, largest: int) -> tuple[int, float]:
    """Returns a message size, and the shortest time in which all ranks finished an all-reduce of it.

    The ranks agree on each time. That lines them up for the next, and makes them all decide alike.
    """
    size = min(_FIRST_MESSAGE, largest)
    group.allocate(size)
    times: list[float] = []
    # The first all-reduce of a size may also compile or connect, so one slow time decides nothing.
    while len(times) < _REPEATS or (sum(times[1:]) < _SECONDS and len(times) < _MOST_ALL_REDUCES):
        times.append(group.largest(_timed(group.all_reduce)))
        if times[-1] < _LONG_ENOUGH_SECONDS and size * _GROWTH <= largest:
            size, times = size * _GROWTH, []
            group.allocate(size)
    return size, min(times)


def _timed(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
