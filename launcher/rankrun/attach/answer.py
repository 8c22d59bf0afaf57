"""The answer of `rankrun attach`, as text, as JSON and for the HTML page."""

import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rankrun.attach.jobs import Job, all_jobs, jobs_of, read_processes
from rankrun.attach.numbering import Numbering, number_ranks
from rankrun.attach.pyspy import find_py_spy
from rankrun.attach.sampling import Observation, Sampler
from rankrun.attach.verdict import Comparison
from rankrun.core.report import UsageError
from rankrun.runs import text
from rankrun.runs.layout import RUN_ID
from rankrun.runs.status import Answer, report_of
from rankrun_preflight.ranksets import format_ranks, name_ranks


def attach_to(pid: int | None, seconds: int) -> Answer:
    """Diagnoses the job of a process, or else the only job on this host. Several jobs are listed."""
    py_spy, processes = find_py_spy(), read_processes()
    if pid is not None:
        jobs = jobs_of(pid, processes)
    else:  # other users' jobs are of interest only to someone who has none
        jobs = all_jobs(processes)
        jobs = [job for job in jobs if job.ranks[0].environ is not None] or jobs
        jobs = [job for job in jobs if job.is_evident] or jobs
    return _diagnose(jobs[0], py_spy, seconds) if len(jobs) == 1 else _list(jobs)


def _list(jobs: Sequence[Job]) -> Answer:
    listed = [_job_to_json(job) for job in jobs]
    document = {**report_of(()), "state": "several" if jobs else "none", "scene": None, "jobs": listed}
    if not jobs:
        none = "No distributed job was found on this host. If there is one, name it: rankrun attach PID"
        return Answer((none,), document, "no job")
    rows = [("PID", "USER", "RANKS", "STARTED", "COMMAND")]
    for job in jobs:
        first, age = job.ranks[0], f"{text.duration(time.time() - job.ranks[0].started)} ago"
        rows.append((str(first.pid), first.user, str(len(job.ranks)), age, text.one_line(job.command, 100)))
    heading = f"{len(jobs)} jobs are running. Choose one with: rankrun attach PID"
    return Answer((heading, "\n".join(text.table(rows))), document, "jobs")


def _diagnose(job: Job, py_spy: str, seconds: int) -> Answer:
    sampler = Sampler(job, py_spy)
    observations = sampler.observe(seconds)
    if not any(seen.tasks for seen in observations):
        if not (unread := next((seen for seen in observations if seen.error), None)):
            raise UsageError("the job ended while it was being sampled")
        raise UsageError("\n".join([f"cannot read process {unread.pid}: {unread.error}", *_watched(job)]))
    numbering = number_ranks(job, sampler.last_dumps, sampler.dump_of)
    ranks = dict(zip(numbering.ranks, observations, strict=True))
    ranks = dict(sorted((ranks | dict.fromkeys(numbering.exited, Observation(0, ""))).items()))
    host = socket.gethostname()
    comparison = Comparison(ranks, sampler.excerpts, host, seconds, numbering.elsewhere)
    finding = comparison.finding()
    view = comparison.status_view(time.time(), finding.ranks if finding else ())
    limits = [*_limits(numbering, ranks), *_watched(job)]
    notes = [numbering.note, *limits] if numbering.note else limits
    described = {
        **_job_to_json(job),
        "world_size": numbering.world_size,
        "numbering": numbering.source,
        "ranks": [{"rank": rank, "pid": seen.pid or None} for rank, seen in ranks.items()],
        "elsewhere": format_ranks(numbering.elsewhere),
    }
    report = report_of([finding] if finding else [])
    document = {**report, "state": "live", "scene": asdict(view), "jobs": [described], "notes": notes}
    paragraphs = (
        f"{text.count(len(job.ranks), 'rank')} on {host}, started by process {job.launcher.pid}\n"
        f"  {text.one_line(job.command, 100)}",
        numbering.note,
        finding.render() if finding else _progress(ranks, seconds),
        text.lanes(view),
        "\n".join(limits),
    )
    return Answer(paragraphs, document, job.command, view)


def _progress(ranks: Mapping[int, Observation], seconds: int) -> str:
    working = [rank for rank, seen in ranks.items() if seen.is_working]
    if len(working) == len(ranks):
        return f"No hang was seen: every rank here was working during the {seconds} s of sampling."
    return f"No rank was seen waiting in a collective, but only {name_ranks(working)} worked in {seconds} s."


def _limits(numbering: Numbering, ranks: Mapping[int, Observation]) -> list[str]:
    """Says what was not seen, so that it does not look like a pass."""
    notes = []
    if numbering.elsewhere:
        notes.append(
            f"Not found on this host: {name_ranks(numbering.elsewhere)} of {numbering.world_size}. Run "
            "rankrun attach on the job's other hosts too; if it has none, they have exited or never started."
        )
    elif numbering.world_size is None:
        notes.append("The world size is not known, so the job may have more ranks on other hosts.")
    for error in dict.fromkeys(seen.error for seen in ranks.values() if seen.error):
        notes.append(f"Cannot read {name_ranks(r for r, s in ranks.items() if s.error == error)}: {error}")
    return notes


def _watched(job: Job) -> list[str]:
    if not (run_id := _run_id(job)):
        return []
    return [f"rankrun started this job, and sees its collectives on all hosts: rankrun status {run_id}"]


def _run_id(job: Job) -> str | None:
    run_id = job.ranks[0].variable("RANKRUN_RUN_ID")
    return run_id if RUN_ID.fullmatch(run_id) else None


def _job_to_json(job: Job) -> dict[str, Any]:
    first = job.ranks[0]
    return {
        "pids": [rank.pid for rank in job.ranks],
        "launcher_pid": job.launcher.pid,
        "user": first.user,
        "command": job.command,
        "started": first.started,
        "run_id": _run_id(job),
    }
