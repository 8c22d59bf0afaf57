"""Follows a run for `rankrun status --watch`, or a SLURM job through its queueing, steps and requeues."""

import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from rankrun.runs import catalogue
from rankrun.runs.catalogue import StoredRun
from rankrun.runs.layout import UnknownRunError
from rankrun.runs.status import Answer, status, status_without_runs
from rankrun_preflight.guard import debug

REFRESH_SECONDS = 3
QUEUE_SECONDS = 10  # longer, since every squeue is a request to the cluster's controller
_SQUEUE_SECONDS = 10
# A job in one of these states may yet start a run. One that is requeued passes through COMPLETING.
_IN_THE_QUEUE = "RUNNING SIGNALING CONFIGURING SUSPENDED PENDING REQUEUED REQUEUE_HOLD COMPLETING".split()


def follow(
    look_up: Callable[[], Answer], name: str, environ: Mapping[str, str]
) -> Iterator[tuple[Answer, bool]]:
    """Yields an answer every few seconds, and whether it is the last.

    `look_up` answers for the user's `name`, which is empty if they gave none.
    """
    while True:
        try:
            answer = look_up()
        except UnknownRunError:
            if not (state := _queue_state(name)):
                raise
            answer = replace(status_without_runs(""), paragraphs=())
        else:
            while answer.run and answer.run.state == "live":
                yield answer, False
                time.sleep(REFRESH_SECONDS)
                answer = status(StoredRun.open(answer.run.directory), (), was_named=True)
            if not (_stands_for_its_job(name, answer, environ) and (state := _queue_state(name))):
                yield answer, True
                return
        yield _waiting(answer, name, state), False
        time.sleep(QUEUE_SECONDS)


def _stands_for_its_job(name: str, answer: Answer, environ: Mapping[str, str]) -> bool:
    """Whether the run was found by its SLURM job id, and that job can end while we wait for it."""
    if not answer.run or answer.run.info.slurm_raw_job_id == environ.get("SLURM_JOB_ID"):
        return False
    return answer.run.info.id in {run.info.id for run in catalogue.runs_of_slurm_job(name, environ)}


def _waiting(answer: Answer, job: str, state: str) -> Answer:
    waiting = f"SLURM job {job} is {state.lower().replace('_', ' ')}, and has no live run. Waiting for one."
    return replace(
        answer, paragraphs=(waiting, *answer.paragraphs), document={**answer.document, "slurm_state": state}
    )


def _queue_state(job: str) -> str:
    """Returns the state of a SLURM job that has not ended, or "" if it has ended or squeue cannot tell."""
    if not catalogue.SLURM_JOB_ID.fullmatch(job):
        return ""
    argv = ["squeue", "--noheader", f"--jobs={job}", "--format=%T"]
    try:
        states = subprocess.run(argv, capture_output=True, text=True, timeout=_SQUEUE_SECONDS).stdout.split()
    except (OSError, subprocess.TimeoutExpired) as error:
        debug(f"squeue did not give the job's state: {error}")
        return ""
    return next((state for state in _IN_THE_QUEUE if state in states), "")
