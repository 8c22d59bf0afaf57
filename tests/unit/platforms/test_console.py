"""Which of the tasks that share a console prints the verdict."""

import pytest

from rankrun.config.planning import make_plan
from rankrun.config.settings import Settings
from rankrun.job.deputy import speaks_before_joining

ELASTIC = {"nnodes": ["2:4"], "rdzv_backend": ["c10d"]}


def srun(hosts, each=1):
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": f"n[1-{hosts}]", "SLURM_JOB_ID": "7"}
    step["SLURM_STEP_TASKS_PER_NODE"] = f"{each}(x{hosts})"
    return [
        {**step, "SLURM_PROCID": str(n), "SLURM_NODEID": str(n // each), "SLURM_LOCALID": str(n % each)}
        for n in range(hosts * each)
    ]


def numbered(size, rank):
    return [{size: "3", rank: str(n)} for n in range(3)]


@pytest.mark.parametrize(
    ("tasks", "options", "modes"),
    [
        (srun(3), {}, "job deputy none"),
        (srun(2, each=2), {}, "job none deputy none"),
        (srun(3), {**ELASTIC, "rdzv_endpoint": ["n1"]}, "job deputy none"),
        (srun(3), {**ELASTIC, "rdzv_endpoint": ["n3.example:29400"]}, "deputy none job"),
        (srun(3), {"nnodes": ["4"], "rdzv_endpoint": ["n1:29400"], "node_rank": ["1"]}, "job deputy none"),
        (
            numbered("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
            {**ELASTIC, "rdzv_endpoint": ["n1"]},
            "job deputy none",
        ),
        (numbered("PMI_SIZE", "PMI_RANK"), {"nnodes": ["3"], "node_rank": ["0"]}, "job deputy none"),
        (srun(3), {"standalone": ["true"]}, "node node node"),
        (srun(3), {"nnodes": ["1"]}, "node node node"),
        ([{}, {}], {**ELASTIC, "rdzv_endpoint": ["n1"]}, "node node"),
    ],
)
def test_one_task_speaks_for_a_job_and_each_for_its_own(tasks, options, modes):
    plans = [make_plan(Settings(options, task), ["x.py"], check_only=False) for task in tasks]
    stands_in = [plan.is_deputy and not plan.prints_messages for plan in plans]
    assert [
        "deputy" if s else plan.report_mode for plan, s in zip(plans, stands_in, strict=True)
    ] == modes.split()


@pytest.mark.parametrize(
    ("tasks", "options", "outcome", "speakers"),
    [
        (srun(3), {}, "interrupted", [0]),
        (srun(3), {}, "refused", [0]),
        (srun(2, each=2), {}, "host-lost", [0, 2]),
        (srun(3), {**ELASTIC, "rdzv_endpoint": ["n1"]}, "host-lost", [0, 1]),
        ([{}, {}], {**ELASTIC, "rdzv_endpoint": ["n1"]}, "host-lost", [0, 1]),
        ([{}, {}], {**ELASTIC, "rdzv_endpoint": ["n1"]}, "interrupted", []),
    ],
)
def test_who_speaks_if_no_coordinator_is_found(tasks, options, outcome, speakers):
    plans = [make_plan(Settings(options, task), ["x.py"], check_only=False) for task in tasks]
    assert [node for node, plan in enumerate(plans) if speaks_before_joining(plan, outcome)] == speakers
