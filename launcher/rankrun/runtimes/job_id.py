"""RANKRUN_JOB_ID, which names a job across its restarts and requeues, for example in a checkpoint's path."""

import re
from collections.abc import Mapping

from rankrun.core.report import JOB_ID

VARIABLE = "RANKRUN_JOB_ID"
# Ranks get the scheduler's job and the id in this, so that a job which they submit can tell the id is stale.
_ORIGIN = "RANKRUN_JOB_ORIGIN"
# For each scheduler, the variables that together name a job and stay the same when it runs again.
_SCHEDULER_VARIABLES = (
    ("SLURM_JOB_ID",),  # each task of an array has its own
    ("PBS_JOBID",),
    ("LSB_JOBID", "LSB_JOBINDEX"),
    ("SKYPILOT_TASK_ID",),
    ("AWS_BATCH_JOB_ID",),
    ("TRAINING_JOB_NAME",),  # SageMaker
)
_MAX_LENGTH = 128


def given_job_id(environ: Mapping[str, str]) -> str:
    """The id that the user, an enclosing launch or the scheduler gives. Without one, the run's id serves."""
    scheduled, value = _scheduler_id(environ), environ.get(VARIABLE, "")
    set_under, _, set_to = environ.get(_ORIGIN, "").partition("/")
    is_stale = value == set_to and set_under != scheduled
    return value if JOB_ID.fullmatch(value) and not is_stale else scheduled


def is_inside_rank(environ: Mapping[str, str]) -> bool:
    """Whether a rank started this process, other than by submitting a new job to the scheduler."""
    set_under, slash, _ = environ.get(_ORIGIN, "").partition("/")
    return bool(slash) and set_under == _scheduler_id(environ)


def rank_variables(environ: Mapping[str, str], job_id: str) -> dict[str, str]:
    return {VARIABLE: _odd_value(environ) or job_id, _ORIGIN: f"{_scheduler_id(environ)}/{job_id}"}


def forwarded_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """What a driver sends to its hosts, which may not have the scheduler's variables."""
    job_id = _odd_value(environ) or given_job_id(environ)
    return {VARIABLE: job_id, _ORIGIN: ""} if job_id else {}


def _odd_value(environ: Mapping[str, str]) -> str:
    """A value of the user's that cannot name a directory. The ranks get it like any other variable."""
    value = environ.get(VARIABLE, "")
    return "" if JOB_ID.fullmatch(value) else value


def _scheduler_id(environ: Mapping[str, str]) -> str:
    for names in _SCHEDULER_VARIABLES:
        if all(map(environ.get, names)):
            # AWS Batch adds the node's number after a "#".
            text = "_".join(environ[name].partition("#")[0] for name in names)
            return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII)[-_MAX_LENGTH:].lstrip(".-")
    return ""
