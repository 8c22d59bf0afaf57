"""Platforms that tell a launcher its place through variables, as their documents give them."""

import json
import socket

import pytest

from harness.launching import free_port
from rankrun.cli.planning import make_plan
from rankrun.cli.settings import Settings
from rankrun.cli.values import UsageError

POD = {"KUBERNETES_SERVICE_HOST": "api"}
GKE = {"TPU_WORKER_HOSTNAMES": "w0,w1", "TPU_WORKER_ID": "1"}
SLICES = {
    "MEGASCALE_NUM_SLICES": "3",
    "MEGASCALE_SLICE_ID": "2",
    "MEGASCALE_COORDINATOR_ADDRESS": "first:8081",
}
MPI = {"OMPI_COMM_WORLD_SIZE": "3", "OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
TASK = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "n[1-2]"}


def place(environ, **options):
    typed = {key: [str(value)] for key, value in options.items()}
    meeting = make_plan(Settings(typed, environ), ["x.py"], check_only=False).rendezvous
    return meeting.nnodes, meeting.node_rank, meeting.host


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (
            {
                **POD,
                "PET_NNODES": "4",
                "PET_NODE_RANK": "3",
                "PET_MASTER_ADDR": "m",
                "JOB_COMPLETION_INDEX": "3",
            },
            (4, 3, "m"),
        ),
        ({**POD, "RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "m"}, (2, 1, "m")),
        ({**POD, "RANK": "1", "WORLD_SIZE": "16", "MASTER_ADDR": "m", "PET_NNODES": "2"}, (2, 1, "m")),
        (
            {**POD, "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "1", "JAX_COORDINATOR_ADDRESS": "m:1"},
            (2, 1, "m"),
        ),
        ({"SM_HOSTS": json.dumps(["algo-2", "algo-1"]), "SM_CURRENT_HOST": "algo-1"}, (2, 1, "algo-2")),
        (GKE, (2, 1, "w0")),
        ({**GKE, **SLICES}, (6, 5, "first")),
        ({**MPI, "MASTER_ADDR": "m"}, (3, 2, "m")),
        ({**MPI, **TASK, "OMPI_MCA_orte_hnp_uri": "1.0;tcp://192.0.2.1,192.0.2.2:99"}, (3, 2, "192.0.2.1")),
        (TASK, (2, 1, "n1")),
        ({**TASK, "SLURM_PTY_PORT": "1"}, (2, 1, "n1")),
    ],
)
def test_rank_and_peers(environ, expected):
    assert place(environ) == expected


@pytest.mark.parametrize(
    ("environ", "options"),
    [
        (POD, {}),
        ({**POD, "JOB_COMPLETION_INDEX": "5"}, {}),
        ({"JOB_COMPLETION_INDEX": "3"}, {"nnodes": 1}),
        ({**POD, "RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "m"}, {"nnodes": 1}),
        (TASK, {"standalone": True}),
        (TASK, {"nnodes": 1}),
        (TASK, {"platform": "local"}),
        (TASK, {"rdzv_backend": "c10d", "rdzv_endpoint": "localhost:0"}),
        ({**TASK, "RANKRUN_RUN_ID": "1"}, {}),
        ({**GKE, "TPU_PROCESS_BOUNDS": "1,1,1"}, {}),
    ],
)
def test_a_job_of_its_own_stays_one(environ, options):
    assert place(environ, **options) == (1, None, "localhost")


def test_a_jobset_of_several_jobs(monkeypatch):
    monkeypatch.setattr(socket, "getfqdn", lambda: "llm-node-1-2.llm.default.svc")
    environ = {"JOB_COMPLETION_INDEX": "2", "JOB_INDEX": "1", "JOBSET_REPLICAS": "2"}
    assert place(environ, nnodes=8) == (8, 6, "llm-node-0-0.llm.default.svc")


@pytest.mark.parametrize(
    ("environ", "options", "complaint"),
    [
        (MPI, {}, "which host is node 0"),
        (TASK, {"nnodes": 3}, "slurm started 2 launchers"),
        ({**GKE, "TPU_WORKER_ID": "7"}, {}, "node 7 of 2"),
        ({"SM_HOSTS": "algo-1", "SM_CURRENT_HOST": "algo-1"}, {}, "sagemaker's variables"),
        ({}, {"platform": "slurm"}, "none of the variables"),
    ],
)
def test_what_cannot_be_a_job(environ, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        place(environ, **options)


def test_mpi_ranks_on_one_host_form_a_job_with_one_voice(lab):
    job = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2", "MASTER_PORT": str(free_port())}
    echo = "--no-python sh -c 'echo $RANK $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_WORLD_SIZE'"
    tasks = [
        lab.start(echo, env={**job, "OMPI_COMM_WORLD_RANK": n, "OMPI_COMM_WORLD_LOCAL_RANK": n}) for n in "01"
    ]
    assert [(task.ends().out, bool(task.err)) for task in tasks] == [
        ("0 0 2 1\n", True),
        ("1 1 2 1\n", False),
    ]
