"""Times a two-rank torch test under the pytest plug-in, and what the plug-in costs a suite that has none.

python benchmarks/plugin.py [ROUNDS]
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MORE_TESTS, PAIRS = 10, 16
ALL_REDUCE = """
import os, pytest, torch, torch.distributed as dist

def all_reduce(rank, method=None):
    dist.init_process_group("gloo", method, rank=rank, world_size=2)
    dist.all_reduce(total := torch.ones(1))
    dist.destroy_process_group()
    assert total.item() == 2

@pytest.mark.parametrize("repeat", range(int(os.environ["TESTS"])))
"""
SUITES = {
    "ranks": f"""{ALL_REDUCE}@pytest.mark.ranks(2)
def test(repeat): all_reduce(int(os.environ["RANK"]))
""",
    "spawn": f"""{ALL_REDUCE}def test(repeat, tmp_path):
    torch.multiprocessing.spawn(all_reduce, (f"file://{{tmp_path}}/store",), 2)
""",
    "plain": "import pytest\n@pytest.mark.parametrize('repeat', range(1000))\ndef test(repeat): pass\n",
}


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def session(suite, tests=0, options=()):
    """The wall time of one pytest run, and the CPU time of all its processes."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "test_it.py").write_text(SUITES[suite])
        environ = {**os.environ, "TESTS": str(tests), "GLOO_SOCKET_IFNAME": "lo"}
        began, cpu = time.perf_counter(), cpu_seconds()
        argv = [sys.executable, "-m", "pytest", "-q", *options]
        done = subprocess.run(argv, cwd=directory, env=environ, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return time.perf_counter() - began, cpu_seconds() - cpu


def each_further_test(suite, first, more):
    return [(total - one) / more for total, one in zip(session(suite, 1 + more), first, strict=True)]


def one_round():
    first = session("ranks", 1)
    return {
        "a session with one two-rank test": first,
        "each further test (target 1 s)": each_further_test("ranks", first, MORE_TESTS),
        "each further test with mp.spawn": each_further_test("spawn", session("spawn", 1), 2),
    }


def cost_when_unused():
    """The ratios of CPU time with and without the plug-in, in pairs whose order alternates."""
    for pair in range(PAIRS):
        order = [(), ("-p", "no:rankrun")][:: 1 if pair % 2 else -1]
        seconds = {bool(options): session("plain", options=options)[1] for options in order}
        yield seconds[False] / seconds[True]


def main(rounds="3"):
    results = [one_round() for _ in range(int(rounds))]
    for name in results[0]:
        wall, cpu = map(statistics.median, zip(*(each[name] for each in results), strict=True))
        print(f"{name:<36}{wall:6.2f} s, {cpu:6.2f} s of CPU")
    low, median, high = statistics.quantiles(cost_when_unused())
    print(f"1,000 plain tests, against -p no:rankrun: {median:.2f} (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
