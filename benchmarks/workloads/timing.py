"""Given `calibrate`, a workload prints the size of a 20 ms step. Given a size, it prints the mean time."""

import os
import sys
import time

_TARGET_SECONDS = 0.020


def run(make_step, first_size, steps):
    """The mean, unlike the median, includes the steps that a poll of the watch falls into."""
    if sys.argv[1] == "calibrate":
        result = max(1, round(first_size * _TARGET_SECONDS / _mean(make_step(first_size), 50)))
    else:
        result = _mean(make_step(int(sys.argv[1])), steps)
    if os.environ["RANK"] == "0":
        print(result)


def _mean(step, count):
    for _ in range(count // 10):
        step()
    began = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - began) / count
