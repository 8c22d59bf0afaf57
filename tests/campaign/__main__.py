"""python -m campaign KIND [COUNT], with tests/ on PYTHONPATH. `faults` and `recovery` need root."""

import argparse
import contextlib
import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from campaign import fuzzing, healthy, recovery
from campaign.faults import Fault
from campaign.faulty_run import FaultyRun
from harness.hosts import Hosts
from harness.launching import Lab


@contextlib.contextmanager
def scratch_lab():
    with (
        tempfile.TemporaryDirectory(prefix="campaign-") as directory,
        contextlib.closing(Lab(Path(directory))) as lab,
    ):
        yield lab


def faulty_run(seed):
    fault = Fault.drawn(seed)
    with scratch_lab() as lab, Hosts(lab.folder / "bed", *fault.services) as hosts:
        attempt = FaultyRun(fault, lab, hosts)
        wrong = attempt.run()
        counted = (
            f"{fault.action} {fault.target}: exit {attempt.outcome}"
            if attempt.is_injected
            else "came too late"
        )
        return [counted, *(kind.upper() for kind in wrong)], f"{fault} {wrong}\n{attempt}" if wrong else ""


@functools.cache
def undisturbed_weights():
    with scratch_lab() as lab:
        return recovery.undisturbed_weights(lab)


def recovery_run(seed):
    scenario, weights = recovery.Scenario.drawn(seed), undisturbed_weights()
    with scratch_lab() as lab, Hosts(lab.folder / "bed", *scenario.services, workers=recovery.HOSTS) as hosts:
        launch, wrong = recovery.run(scenario, lab, hosts, weights)
        counted = [scenario.fault, f"{scenario.layout} job by {scenario.starter}", *map(str.upper, wrong)]
        return counted, f"{scenario} {wrong}\n{launch}" if wrong else ""


def irregular_run(seed):
    return healthy_run(seed, healthy.run_irregular)


def healthy_run(seed, run=healthy.run):
    with scratch_lab() as lab:
        name, launch = run(seed, lab)
        counted = [
            f"exit {launch.code}",
            *(f"warned of {each['code']}" for each in launch.report["findings"]),
        ]
        return counted, f"{seed}: {name} {launch}" if launch.code else ""


def fuzzing_run(seed):
    failures = [fuzzing.failure(parser, seed) for parser in fuzzing.PARSERS]
    return list(fuzzing.PARSERS), "\n".join(filter(None, failures))


@contextlib.contextmanager
def loaded_cpus():
    spinners = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count() // 2)
    ]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()


def main():
    runs = {
        "faults": faulty_run,
        "recovery": recovery_run,
        "healthy": healthy_run,
        "irregular": irregular_run,
        "fuzz": fuzzing_run,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=runs)
    parser.add_argument("count", type=int, nargs="?", default=200)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=5)
    asked = parser.parse_args()
    counts, failures = Counter(), 0
    run = runs[asked.kind]
    with (
        multiprocessing.Pool(asked.at_once) as pool,
        loaded_cpus() if run in (healthy_run, irregular_run) else contextlib.nullcontext(),
    ):
        for counted, failure in pool.imap_unordered(run, range(asked.first, asked.first + asked.count)):
            counts.update(counted)
            if failure:
                failures += 1
                print(f"\n{failure}", flush=True)
            elif run is not fuzzing_run:
                print(".", end="", flush=True)
    print("", *(f"{count:6}  {what}" for what, count in sorted(counts.items())), sep="\n")
    print(f"{asked.count} runs, of which {failures} went wrong")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
