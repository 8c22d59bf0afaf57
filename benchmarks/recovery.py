"""Recovery from faults, beside torchrun and NVIDIA's ft_launcher. It needs root.

    PYTHONPATH=tests python benchmarks/recovery.py [--ft-python PYTHON] [LAUNCHER...]

A job that checkpoints runs on three namespace hosts and a spare. `--ft-python` is an interpreter that has
nvidia-resiliency-ext. The method is in benchmarks/README.md.
"""

import argparse
import contextlib
import json
import shlex
import sys
import tempfile
import time
from pathlib import Path

from harness.hosts import Hosts
from harness.launching import Lab

WORKLOAD = Path(__file__).with_name("workloads") / "checkpointing.py"
NODES, STEPS, TIMEOUT, RESTARTS = 3, 600, 10, 10
# Every launcher is built to recover from the faults before this step.
COMMON_STEPS = 400
FAULTS = ("90:crash:1", "210:stall-one:2", "330:crash:0", "450:stall-all:0", "530:bad-host:1")
TARGETS = {"crash": 3, "stall-one": TIMEOUT + 3, "stall-all": TIMEOUT + 3, "bad-host": 15}
# After this long without a step, someone restarts the job by hand, on the good hosts.
PATIENCE = 60


def start_rankrun(lab, hosts, numbers, job, _):
    names = ",".join(hosts.names[number] for number in numbers)
    options = f"--spare-nodes {len(numbers) - NODES} --max-restarts {RESTARTS} --stall-timeout {TIMEOUT}"
    return [hosts.start(lab, 0, f"--hosts {names} {options} {job}")]


def start_elastic_agents(lab, hosts, numbers, words, command):
    """Starts an agent on every host. One too many waits at the rendezvous, as a spare."""
    meeting = f"--rdzv-backend c10d --rdzv-endpoint {hosts.names[numbers[0]]} --rdzv-id job"
    launches = []
    for number in numbers:
        if len(launches) == NODES:
            time.sleep(TIMEOUT)
        options = f"--nnodes {NODES} {meeting} --max-restarts {RESTARTS}"
        launches.append(lab.start(f"{options} {words}", command=hosts.on(number, *command)))
    return launches


def start_torchrun(lab, hosts, numbers, job, _):
    # With the store shared, a restarted gloo job reads the addresses of the ranks that have died.
    variables = (f"GROUP_TIMEOUT={TIMEOUT}", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1")
    # It gets the spare only at a restart by hand: after a failure, a fourth agent displaces one of the
    # others, whose return restarts the job, again and again.
    return start_elastic_agents(lab, hosts, numbers[:NODES], job, (*variables, *lab.torchrun))


def start_ft_launcher(lab, hosts, numbers, job, python):
    options = f"--ft-rank-heartbeat-timeout {TIMEOUT} --ft-initial-rank-heartbeat-timeout {3 * TIMEOUT}"
    options += " --ft-workload-check-interval 0.5 --monitor-interval 0.1 --ft-enable-nic-monitor false"
    # It names its sockets by process id, and the hosts share /tmp.
    command = ("HEARTBEATS=1", "TMPDIR=/run", python, "-m", "nvidia_resiliency_ext.fault_tolerance.launcher")
    return start_elastic_agents(lab, hosts, numbers, f"{options} {job}", command)


LAUNCHERS = {"rankrun": start_rankrun, "torchrun": start_torchrun, "ft_launcher": start_ft_launcher}


def events_in(lab, kind=None):
    path = lab.folder / "events"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if kind in (None, event["event"])]


def run_until_stuck(lab, start, job, python):
    """Returns whether the job finished."""
    with (
        tempfile.TemporaryDirectory() as bed,
        Hosts(Path(bed), "ssh", workers=NODES + 1) as hosts,
    ):
        good = [n for n in range(1, NODES + 2) if not (lab.folder / f"bad-{hosts.names[n]}").exists()]
        began, launches = time.time(), start(lab, hosts, good, job, python)
        while not events_in(lab, "end"):
            time.sleep(0.5)
            if time.time() - max([began, *(event["at"] for event in events_in(lab)[-1:])]) > PATIENCE:
                if not any(step["at"] > began for step in events_in(lab, "step")):
                    sys.exit(f"the job did not start: {launches[0]}")
                return False
        return True


def train(start, faults, python):
    """Returns the job's events, with one for each restart by hand."""
    job = shlex.join([str(WORKLOAD), str(STEPS), *faults])
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(Lab(Path(directory))) as lab:
        while not run_until_stuck(lab, start, job, python):
            with open(lab.folder / "events", "a") as events:
                print(json.dumps({"event": "by hand", "at": time.time()}), file=events)
        return events_in(lab)


def recoveries(events):
    """Yields each fault's kind, and the seconds until a restarted job's first step, or None if by hand."""
    for number, fault in enumerate(events):
        if fault["event"] == "fault":
            then = next(e for e in events[number:] if e["event"] == "by hand" or e.get("is_first"))
            yield fault["fault"], then["at"] - fault["at"] if then["event"] == "step" else None


def seconds_to_train(events, steps):
    times = {event["step"]: event["at"] for event in reversed(events) if event["event"] == "step"}
    return times[steps - 1] - times[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("launchers", nargs="*", metavar="LAUNCHER", help=", ".join(LAUNCHERS))
    parser.add_argument("--ft-python")
    asked = parser.parse_args()
    names = asked.launchers or [name for name in LAUNCHERS if name != "ft_launcher" or asked.ft_python]
    undisturbed = train(start_torchrun, (), None)
    for name in names:
        events = train(LAUNCHERS[name], FAULTS, asked.ft_python)
        is_same = events[-1]["weights"] == undisturbed[-1]["weights"]
        print(f"{name}: the weights {'equal' if is_same else 'DIFFER FROM'} those of an undisturbed run")
        for fault, seconds in recoveries(events):
            result = f"{seconds:.1f} s" if seconds else f"no recovery in {PATIENCE} s"
            print(f"  {fault:10} {result}" + (f" (target {TARGETS[fault]})" if name == "rankrun" else ""))
        for steps in (COMMON_STEPS, STEPS):
            goodput = seconds_to_train(undisturbed, steps) / seconds_to_train(events, steps)
            print(f"  goodput over {steps} steps: {goodput:.0%}", flush=True)


if __name__ == "__main__":
    main()
