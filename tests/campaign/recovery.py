"""Runs a job that checkpoints on four namespace hosts, injects one fault, and checks that it recovers."""

import itertools
import json
import random
import re
import shlex
import signal
import subprocess
from dataclasses import dataclass

from harness import ROOT, eventually
from harness.launching import RANKRUN

WORKLOAD = ROOT / "benchmarks/workloads/checkpointing.py"
HOSTS, STEPS = 4, 60
_OPTIONS = "--max-restarts 2 --stall-timeout 15 --shutdown-timeout 3 --report {report}"
_HOST_TIMEOUT = "RANKRUN_HOST_TIMEOUT=10"
# The workload suffers the first five by itself. The finding of each is that of the incident.
_CAUSES = {
    "crash": {"rank-killed"},
    "stop": {"job-stalled"},
    "stall-one": {"job-stalled"},
    "stall-all": {"job-stalled"},
    "bad-host": {"rank-raised"},
    "kill-launcher": {"host-lost", "host-left"},
    "cut": {"host-lost", "host-left"},
}
_FROM_OUTSIDE = ("kill-launcher", "cut")
# A batch script's driver cannot start an elastic job.
_SETUPS = [
    *itertools.product(["spare"], ("ssh", "srun", "salloc")),
    *itertools.product(["elastic"], ("ssh", "srun")),
]
# Slurm itself takes minutes to give up a node that is cut off, and srun waits for that.
_KINDS = [(fault, *setup) for fault in _CAUSES for setup in _SETUPS if fault != "cut" or setup[1] == "ssh"]
random.Random(0).shuffle(_KINDS)


@dataclass(frozen=True)
class Scenario:
    """One fault, which strikes `rank` or its host at `step`."""

    seed: int
    fault: str
    layout: str
    starter: str
    rank: int
    step: int

    @classmethod
    def drawn(cls, seed):
        """Successive seeds go through every kind. The coordinator's launcher is never the one to be lost."""
        rng, (fault, layout, starter) = random.Random(seed), _KINDS[seed % len(_KINDS)]
        rank = rng.randint(1 if fault in _FROM_OUTSIDE else 0, 2)
        return cls(seed, fault, layout, starter, rank, rng.randint(5, STEPS // 2))

    @property
    def services(self):
        return ["ssh" if self.starter == "ssh" else "slurm"]

    def __str__(self):
        return f"{self.seed}: {self.fault} of rank {self.rank}, {self.layout} job by {self.starter}"


def events_in(lab, kind):
    path = lab.folder / "events"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def undisturbed_weights(lab):
    lab.run(f"--no-preflight --nproc-per-node {HOSTS - 1} {WORKLOAD} {STEPS}")
    return events_in(lab, "end")[0]["weights"]


def run(scenario, lab, hosts, weights):
    """Returns the launch, and what went wrong. `weights` are those of an undisturbed run."""
    launch = lab.start("", _command_line(scenario, lab, hosts), command=hosts.on(0, "bash", "-c"))
    if scenario.fault in _FROM_OUTSIDE:
        eventually(lambda: len(events_in(lab, "step")) >= scenario.step or launch.process.poll() is not None)
        if scenario.fault == "cut":
            hosts.cut(scenario.rank + 1)
        else:
            launcher = "-m rankrun" if scenario.starter == "srun" else "remote_node"
            hosts.signal(scenario.rank + 1, launcher, signal.SIGKILL)
    try:
        launch.process.wait(300)
    except subprocess.TimeoutExpired:
        return launch, ["hung launcher"]
    report = json.loads((lab.folder / "report0.json").read_text())
    wrong = list(_faults_of(scenario, launch, report, events_in(lab, "end"), hosts.names, weights))
    try:
        eventually(lambda: not hosts.leftovers())
    except AssertionError:
        wrong.append("orphan")
    return launch, wrong


def _command_line(scenario, lab, hosts):
    faults = [] if scenario.fault in _FROM_OUTSIDE else [f"{scenario.step}:{scenario.fault}:{scenario.rank}"]
    size = "--spare-nodes 1" if scenario.layout == "spare" else f"--nnodes {HOSTS - 1}:{HOSTS}"
    # Each task of srun has a report of its own, and the coordinator's is judged.
    options = _OPTIONS.format(report=f"{lab.folder}/report${{SLURM_NODEID:-0}}.json")
    if scenario.starter == "ssh":
        options += f" --hosts {','.join(hosts.names[1:])}"
    elif scenario.layout == "elastic":
        options += f" --rdzv-backend c10d --rdzv-endpoint {hosts.names[1]}"
    job = shlex.join([str(WORKLOAD), str(STEPS), *faults])
    rankrun = f"exec env {_HOST_TIMEOUT} RANKRUN_STATE_DIR=state {shlex.join(RANKRUN)} {size} {options} {job}"
    starters = {
        "ssh": "",
        "srun": f"srun -N{HOSTS} --no-kill --kill-on-bad-exit=0",
        "salloc": f"salloc --quiet -N{HOSTS} --no-kill",
    }
    return f"{starters[scenario.starter]} sh -c {shlex.quote(rankrun)}"


def _faults_of(scenario, launch, report, ends, names, weights):
    # srun's own exit code is that of the launcher that was killed.
    is_code_ours = (scenario.starter, scenario.fault) != ("srun", "kill-launcher")
    if report["outcome"] != "ok" or not ends or (is_code_ours and launch.code):
        yield "no recovery"
        return
    if re.search("launcher/rankrun/(?!inrank)", launch.err):
        yield "traceback of its own"
    loses_host = scenario.fault in ("bad-host", *_FROM_OUTSIDE)
    world_size = HOSTS if scenario.layout == "elastic" and not loses_host else HOSTS - 1
    if ends[-1]["world_size"] != world_size:
        yield "wrong size"
    if scenario.layout == "spare" and ends[-1]["weights"] != weights:
        yield "wrong weights"
    causes = [incident["cause"] for incident in report.get("incidents", ())]
    victims = [names[scenario.rank + 1]]
    if len(causes) != 1 or report["run"]["restarts"] != 1:
        yield "needless restart"
    elif causes[0]["code"] not in _CAUSES[scenario.fault]:
        yield "wrong cause"
    elif scenario.fault != "stall-all" and causes[0]["hosts"] != victims:
        yield "wrong blame"
    if report.get("bad_hosts", []) != (victims if loses_host else []):
        yield "wrong bad hosts"
