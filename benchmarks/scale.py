"""Large jobs: each figure beside its target, at full size and at a tenth.

python benchmarks/scale.py               the rendezvous and the diagnoses
python benchmarks/scale.py --namespaces  also the real preflight on 64 hosts; needs root

The method is in benchmarks/README.md.
"""

import argparse
import json
import os
import re
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKLOADS = Path(__file__).with_name("workloads")
TESTBED = Path(__file__).parents[1] / "tests/harness/testbed.sh"
AGENTS, AGENTS_PER_PROCESS, RENDEZVOUS_SECONDS = 1024, 256, 10
RANKS, RANKS_PER_HOST, VERDICT_SECONDS = 16384, 8, 2
SCREEN_LINES = 24
NAMESPACES = 64
# The two sizes alternate, so that drift in the machine's speed affects both. Short runs are repeated more.
ROUNDS, SHORT_RUNS = 4, 4
# Timings of a tenth of the size are short, and so they are noisy.
NOISE = 0.25


def workload(name, *words, **options):
    argv = [sys.executable, WORKLOADS / f"{name}.py", *map(str, words)]
    return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)


def result_of(process):
    output, _ = process.communicate()
    if process.returncode:
        sys.exit(f"{process.args[1].name} failed")
    return json.loads(output.splitlines()[-1])


def rendezvous(count):
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port = sock.getsockname()[1]
    shares = [
        (first, min(first + AGENTS_PER_PROCESS, count)) for first in range(1, count, AGENTS_PER_PROCESS)
    ]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "job.py").write_text("import json\n")
        crowds = [workload("crowd", port, count, *share, cwd=directory) for share in [(0, 1), *shares]]
        for crowd in crowds:
            crowd.stdout.readline()
        began = time.monotonic()
        for crowd in crowds:
            print(file=crowd.stdin, flush=True)
        coordinator, *others = map(result_of, crowds)
    assert coordinator["named"] == [f"gpu{count // 2:04}"], coordinator
    return {
        "wall time, s": coordinator["ended"] - began,
        "coordinator's CPU time, s": coordinator["cpu"],
        "agents' CPU time, s": sum(other["cpu"] for other in others),
        "coordinator's added memory, MiB": coordinator["memory"] / 2**20,
        "coordinator's traffic, MiB": sum(each["sent"] for each in (coordinator, *others)) / 2**20,
    }


def verdict(case, ranks):
    return result_of(workload("snapshots", case, ranks // RANKS_PER_HOST, RANKS_PER_HOST))


def crash(ranks):
    return result_of(workload("crash", ranks // RANKS_PER_HOST, RANKS_PER_HOST))


def preflight(count):
    prefix = "scale" + "".join(chr(ord("a") + int(digit)) for digit in str(os.getpid()))
    with tempfile.TemporaryDirectory() as directory:
        variables = {
            "TESTBED_PREFIX": prefix,
            "TESTBED_HOSTS": str(count - 1),
            "TESTBED_DIR": f"{directory}/bed",
        }
        options = {"env": {**os.environ, **variables}, "cwd": directory}
        Path(directory, "job.py").write_text("import json\n")
        words = f"-m rankrun check --nnodes {count} --master-addr {prefix}0 --report {directory}/report.json"
        try:
            subprocess.run([TESTBED, "up"], check=True, **options)
            began, cpu = time.monotonic(), children_cpu()
            launchers = [
                subprocess.Popen(
                    [
                        TESTBED,
                        "exec",
                        f"{prefix}{n}",
                        sys.executable,
                        *words.split(),
                        f"--node-rank={n}",
                        "job.py",
                    ],
                    stderr=subprocess.DEVNULL if n else subprocess.PIPE,
                    text=True,
                    **options,
                )
                for n in range(count)
            ]
            said = launchers[0].communicate()[1]
            if {launcher.wait() for launcher in launchers} != {0}:
                sys.exit(said)
            wall, cpu = time.monotonic() - began, children_cpu() - cpu
        finally:
            subprocess.run([TESTBED, "down"], check=True, **options)
        report = json.loads(Path(directory, "report.json").read_text())
    assert report["check_notes"]["reachability"].startswith("the hosts reach each other"), said
    for finding in report["findings"]:
        print(f"with {count} hosts, it warned that {finding['message'].splitlines()[0]}")
    return {"wall time, s": wall, "all hosts' CPU time, s": cpu, "warnings": len(report["findings"])}


def children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def means(readings):
    return {name: statistics.fmean(each[name] for each in readings) for name in readings[0]}


def show(title, measure, size, targets, unit=1, rounds=ROUNDS):
    """Returns whether every target was met. Times and sizes may grow at most linearly."""
    tenth = round(size / unit / 10) * unit
    readings = {tenth: [], size: []}
    for count in ([tenth] * SHORT_RUNS + [size]) * rounds:
        readings[count].append(measure(count))
    small, large = map(means, readings.values())
    print(f"{title:40}{tenth:>9,}{size:>9,}{'growth':>9}   target")
    verdicts = []
    for name, figure in large.items():
        scales = bool(re.search(r", (s|MiB)$", name))
        growth = figure / small[name] if scales and small[name] else 0
        goals = {f"at most {targets[name]}": figure <= targets[name]} if name in targets else {}
        if scales:
            goals[f"growth {size / tenth:.1f} x + {NOISE:.0%}"] = growth <= size / tenth * (1 + NOISE)
        verdicts += goals.values()
        said = "; ".join(f"{goal}: {'met' if met else 'MISSED'}" for goal, met in goals.items())
        digits = 2 if scales else 0
        grown = f"{growth:.1f} x" if scales else ""
        print(f"  {name:38}{small[name]:9.{digits}f}{figure:9.{digits}f}{grown:>9}   {said}", flush=True)
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--namespaces", action="store_true")
    arguments = parser.parse_args()
    met = [show("rendezvous, simulated agents", rendezvous, AGENTS, {"wall time, s": RENDEZVOUS_SECONDS})]
    goals = {"wall time, s": VERDICT_SECONDS, "lines": SCREEN_LINES}
    for case in ("skipped", "mismatch", "cycle", "delay", "strides", "ring", "pipeline"):
        met += [
            show(f"verdict ({case}), ranks", lambda n, c=case: verdict(c, n), RANKS, goals, RANKS_PER_HOST)
        ]
    met += [show("verdict (crash), ranks", crash, RANKS, goals, RANKS_PER_HOST)]
    if arguments.namespaces:
        met += [show("real preflight, namespace hosts", preflight, NAMESPACES, {}, rounds=1)]
    print("all targets met" if all(met) else "some targets MISSED")
