"""Reading SLURM's answers, and deciding from them whether a job is requeued."""

import asyncio
import signal
import socket
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.core.rank_state import RankState
from rankrun.core.report import JobResult, Report, RunInfo
from rankrun.job.requeue import Requeuer
from rankrun.job.requeue_policy import Evidence, decide
from rankrun.job.unhandled_signals import UnhandledSignals
from rankrun.platforms import slurm_control
from rankrun.platforms.slurm_control import (
    Component,
    SlurmError,
    SlurmJob,
    SlurmNode,
    WarningSignal,
    job_reference,
    parse_job,
    requested_warning,
)
from rankrun.ranks import signals
from rankrun_preflight.findings import Finding

SHOWN = """JobId=12 {ids}JobName={name}
   JobState={state} Reason={reason} Dependency=(null)
   Requeue=1 Restarts=2 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=00:00:10 TimeLimit=1-00:01:00 TimeMin=N/A
   StartTime=1000 EndTime=5000 Deadline=N/A
   Partition=main AllocNode:Sid=login:7
   ReqNodeList=(null) ExcNodeList=n[8-9]
   NodeList=n[1-2]
   NumNodes=2 NumCPUs=2 NumTasks=2 CPUs/Task=1 ReqB:S:C:T=0:0:*:*
   Comment=Restarts=7
"""
LIMIT = 100_000
PART = Component("12", "main", 2, ("n1", "n2"), excluded=("n8", "n9"))
JOB = SlurmJob("12", True, LIMIT, 0, (PART,))
NODES = [SlurmNode(f"n{number}", (f"gpu{number}.example", f"10.0.0.{number}")) for number in (1, 2, 3, 8, 9)]
OK, FAILED = JobResult("ok", 0), JobResult("failed", 1, (Finding("rank-exited", "error", "exited"),))
STOPPED = JobResult.interrupted(signal.SIGTERM, "n1")
WARNED = [(signal.SIGUSR1, LIMIT - 310)]
EARLY = [(signal.SIGUSR1, LIMIT - 5000)]


def shown(ids="", name="train", state="RUNNING", reason="None"):
    return SHOWN.format(ids=ids, name=name, state=state, reason=reason)


def decision(ending, signals=(), left=200, nodes=NODES, job=JOB, restarts_at_start=None, **fields):
    fields.setdefault("is_hosts_fault", "bad_hosts" in fields)
    report = Report(ending, (), RunInfo("1", 0, None, 2, 2, "n[1-2]"), **fields)
    restarts = job.restarts if restarts_at_start is None else restarts_at_start
    evidence = Evidence(job, LIMIT - left, signals, WarningSignal("SIGUSR1", 300), restarts)
    return decide(report, evidence, 3, {"main": nodes})


def unhandled(*states):
    async def gather():
        findings = []
        signals = UnhandledSignals(findings.append)
        for state in states:
            signals.note(state)
        signals.flush()
        return tuple(findings)

    return asyncio.run(gather())


@given(st.lists(st.sampled_from(["a", " ", "=", "Requeue=0", "JobId=3", "HetJobId=4"])).map("".join))
def test_a_jobs_name_is_only_text(name):
    assert parse_job(shown(name=name)) == SlurmJob("12", True, 5000, 2, (PART,))


def test_other_kinds_of_job():
    assert parse_job(shown("ArrayJobId=12 ArrayTaskId=4 ")).id == "12_4"
    both = parse_job(shown("HetJobId=12 HetJobOffset=1 ") + shown("HetJobId=12 HetJobOffset=0 "))
    assert (both.id, [part.id for part in both.components]) == ("12", ["12+0", "12+1"])
    timed_out = parse_job(shown(state="COMPLETING", reason="TimeLimit"))
    assert (timed_out.has_timed_out, timed_out.limit_at) == (True, 1000 + 86460)
    assert parse_job(shown().replace("1-00:01:00", "UNLIMITED")).limit_at is None
    with pytest.raises(SlurmError, match="cannot read"):
        parse_job("JobId=12 JobName=x")


def test_the_last_task_of_an_array_is_not_named_as_the_whole_array():
    array = {"SLURM_ARRAY_JOB_ID": "12", "SLURM_ARRAY_TASK_ID": "4"}
    assert [job_reference({**array, "SLURM_JOB_ID": n}) for n in ("12", "13", "")] == ["12_4", "13", ""]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("#SBATCH --signal=USR1@300", WarningSignal("SIGUSR1", 300)),
        ("#SBATCH -N2 --signal 'R:12'", WarningSignal("SIGUSR2", 60)),
        ("#SBATCH --signal=B:SIGTERM@90\nexec rankrun x.py", WarningSignal("SIGTERM", 90)),
        ("#SBATCH --signal=B:USR1@90\ntrap 'kill -USR1 $!' USR1", WarningSignal("SIGUSR1", 90)),
        ("#SBATCH --signal=B:USR1@90\nexec 2>&1\nrankrun x.py", WarningSignal("SIGUSR1", 90, True)),
        ("##SBATCH --signal=USR1@300\n#SBATCH -N2 # --signal=USR1", None),
    ],
)
def test_the_warning_that_a_script_asks_for(script, expected):
    assert requested_warning(script, {}) == expected


@pytest.mark.parametrize(
    ("ending", "facts"),
    [
        (OK, {"signals": WARNED}),
        (FAILED, {"signals": WARNED}),
        (OK, {"signals": [*EARLY, (signal.SIGCONT, LIMIT - 5000)]}),
        (STOPPED, {}),
        (STOPPED, {"job": replace(JOB, is_running=False, has_timed_out=True)}),
        (STOPPED, {"job": replace(JOB, is_running=False, shell_signal=signal.SIGUSR1)}),
    ],
)
def test_the_time_limit_requeues(ending, facts):
    result = decision(ending, **facts)
    assert (result.requeues, result.finding.code, result.exclusions) == (True, "job-requeued", {})


@pytest.mark.parametrize(
    ("ending", "facts", "words"),
    [
        (OK, {}, None),
        (FAILED, {}, None),
        (OK, {"bad_hosts": ("n1",)}, None),
        (FAILED, {"bad_hosts": ("n1",), "is_hosts_fault": False}, None),
        (STOPPED, {"signals": WARNED, "job": replace(JOB, is_running=False)}, None),
        (STOPPED, {"left": 5000, "bad_hosts": ("n1",)}, "came too early"),
        (OK, {"signals": EARLY}, "came too early"),
        (OK, {"signals": WARNED, "job": replace(JOB, limit_at=None)}, "has no limit"),
        (OK, {"signals": WARNED, "job": replace(JOB, restarts=3)}, "--max-requeues is 3"),
        (OK, {"signals": WARNED, "job": replace(JOB, is_batch=False)}, "only batch jobs"),
        (STOPPED, {"job": replace(JOB, restarts=1), "restarts_at_start": 0}, "has been requeued"),
        (FAILED, {"bad_hosts": ("n1", "n2")}, "only 1 of the 2 nodes"),
        (
            FAILED,
            {"bad_hosts": ("n1",), "job": replace(JOB, components=(replace(PART, required=("n1",)),))},
            "--nodelist requires n1",
        ),
    ],
)
def test_anything_else_does_not(ending, facts, words):
    result = decision(ending, **facts)
    assert result is None if words is None else (not result.requeues and words in result.finding.message)


def test_ranks_that_never_got_the_warning_ended_by_themselves():
    states = [RankState(rank, f"n{rank}", unhandled_signal=signal.SIGUSR1) for rank in range(2)]
    (finding,) = remarks = unhandled(*states, *states)
    assert (finding.code, finding.ranks) == ("signal-unhandled", (0, 1))
    assert decision(OK, WARNED, remarks=remarks) is decision(FAILED, WARNED, remarks=remarks) is None
    assert decision(STOPPED, WARNED, remarks=remarks).requeues
    one_exited = unhandled(*states, replace(states[0], returncode=0))
    assert decision(OK, WARNED, remarks=one_exited).requeues


@pytest.mark.parametrize("host", ["n2", "gpu2.example", "gpu2", "n2.example", "10.0.0.2"])
def test_a_bad_host_joins_the_earlier_exclusions_under_its_node_name(host):
    result = decision(FAILED, left=5000, bad_hosts=(host,))
    assert (result.requeues, result.exclusions) == (True, {"12": ("n8", "n9", "n2")})


@pytest.mark.parametrize("is_running", [True, False])
def test_a_node_that_drops_out_of_an_elastic_job_requeues_only_if_the_job_is_gone(monkeypatch, is_running):
    monkeypatch.setattr(slurm_control, "_run", lambda argv: shown() if "job" in argv else "")
    monkeypatch.setattr(signals, "_observers", [])
    lost = Report(JobResult.host_lost(Finding("host-lost", "error", "lost", hosts=("n1",))), ())
    with socket.create_server(("127.0.0.1", 0)) as coordinator:
        environ = {"SLURM_JOB_ID": "12", "SLURM_RESTART_COUNT": "2"}
        requeuer = Requeuer(environ, 10, 30, False, coordinator.getsockname(), pytest.fail)
        if not is_running:
            coordinator.close()
        report = asyncio.run(requeuer.decide(lost, has_coordinator=False))
    assert [finding.code for finding in report.remarks] == ([] if is_running else ["job-requeued"])


def test_what_the_exclusion_cannot_do_is_said():
    unknown = decision(FAILED, bad_hosts=("elsewhere",))
    assert (unknown.exclusions, "not excluded" in unknown.finding.message) == ({}, True)
    for change in ({"is_usable": False}, {"kind": "no GPUs"}):
        nodes = [replace(node, **change) if node.name == "n3" else node for node in NODES]
        assert "may stay pending" in decision(FAILED, nodes=nodes, bad_hosts=("n2",)).finding.message
    at_the_limit = decision(OK, WARNED, bad_hosts=("n1", "n2"))
    assert (at_the_limit.requeues, at_the_limit.exclusions) == (True, {})
