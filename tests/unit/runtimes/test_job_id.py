"""Where RANKRUN_JOB_ID comes from."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.core.report import JOB_ID
from rankrun.runtimes.job_id import forwarded_variables, given_job_id, is_inside_rank, rank_variables

SLURM = {"SLURM_JOB_ID": "12"}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, ""),
        ({**SLURM, "SLURM_RESTART_COUNT": "3"}, "12"),
        ({**SLURM, "RANKRUN_JOB_ID": "exp-7"}, "exp-7"),
        ({"AWS_BATCH_JOB_ID": "a-b#1"}, "a-b"),
        ({"PBS_JOBID": "5[2].server"}, "5_2_.server"),
    ],
)
def test_the_user_names_a_job_or_else_its_scheduler(environ, expected):
    assert given_job_id(environ) == expected


@given(st.text())
def test_a_schedulers_id_is_safe_in_a_path(text):
    job_id = given_job_id({"PBS_JOBID": text})
    assert not job_id or JOB_ID.fullmatch(job_id)


@pytest.mark.parametrize("value", ["..", "a/b", "-rf", "a b", "x" * 129])
def test_an_odd_value_of_the_users_reaches_the_ranks_and_names_nothing(value):
    environ = {**SLURM, "RANKRUN_JOB_ID": value}
    assert given_job_id(environ) == "12"
    assert rank_variables(environ, "12")["RANKRUN_JOB_ID"] == value
    assert forwarded_variables(environ)["RANKRUN_JOB_ID"] == value


def test_a_nested_launch_keeps_the_id_and_a_job_that_a_rank_submits_does_not():
    rank = {**SLURM, **rank_variables(SLURM, "exp-7")}
    submitted = {**rank, "SLURM_JOB_ID": "13"}
    assert [(given_job_id(each), is_inside_rank(each)) for each in (rank, submitted)] == [
        ("exp-7", True),
        ("13", False),
    ]
    assert given_job_id({**submitted, "RANKRUN_JOB_ID": "eval"}) == "eval"
    assert given_job_id(forwarded_variables(rank)) == "exp-7"
