"""A launcher's position in its job, from the environment variables that each platform documents."""

import json
import socket

import pytest

from rankrun.config.planning import make_plan
from rankrun.config.settings import Settings
from rankrun.core.report import UsageError
from rankrun.platforms import larger_job, slurm

TASK = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "n[1-2]"}
POD = {"KUBERNETES_SERVICE_HOST": "api"}
GKE = {"TPU_WORKER_HOSTNAMES": "w0,w1", "TPU_WORKER_ID": "1"}
SLICES = {
    "MEGASCALE_NUM_SLICES": "3",
    "MEGASCALE_SLICE_ID": "2",
    "MEGASCALE_COORDINATOR_ADDRESS": "first:8081",
}
MPI = {"OMPI_COMM_WORLD_SIZE": "3", "OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}


def position(environ, **options):
    typed = {key: [str(value)] for key, value in options.items()}
    rendezvous = make_plan(Settings(typed, environ), ["x.py"], check_only=False).rendezvous
    return rendezvous.nnodes, rendezvous.node_rank, rendezvous.host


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
        ({**POD, "NUM_PROCESSES": "2", "PROCESS_ID": "1", "COORDINATOR_ADDRESS": "m"}, (2, 1, "m")),
        (
            {**POD, "LWS_GROUP_SIZE": "4", "LWS_WORKER_INDEX": "3", "LWS_LEADER_ADDRESS": "l-0.l"},
            (4, 3, "l-0.l"),
        ),
        (GKE, (2, 1, "w0")),
        ({"TPU_PROCESS_ADDRESSES": "w0:8471,w1:8471", "TPU_WORKER_ID": "1"}, (2, 1, "w0")),
        (
            {**MPI, "SLURM_JOB_NODELIST": "n[4-6]", "OMPI_MCA_orte_hnp_uri": "1.0;tcp://192.0.2.1:9"},
            (3, 2, "n4"),
        ),
        ({**GKE, **SLICES}, (6, 5, "first")),
        ({**MPI, "MASTER_ADDR": "m"}, (3, 2, "m")),
        ({**MPI, **TASK, "OMPI_MCA_orte_hnp_uri": "1.0;tcp://192.0.2.1,192.0.2.2:99"}, (3, 2, "192.0.2.1")),
        (TASK, (2, 1, "n1")),
        ({**TASK, "SLURM_PTY_PORT": "1"}, (2, 1, "n1")),
    ],
)
def test_rank_and_peers(environ, expected):
    assert position(environ) == expected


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
        ({**GKE, "TPU_HOST_BOUNDS": "1,1,1"}, {}),
    ],
)
def test_a_single_node_job_ignores_the_platform(environ, options):
    assert position(environ, **options) == (1, None, "localhost")


def test_a_jobset_of_several_jobs(monkeypatch):
    monkeypatch.setattr(socket, "getfqdn", lambda: "llm-node-1-2.llm.default.svc")
    environ = {"JOB_COMPLETION_INDEX": "2", "JOB_INDEX": "1", "JOBSET_REPLICAS": "2"}
    assert position(environ, nnodes=8) == (8, 6, "llm-node-0-0.llm.default.svc")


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
def test_variables_that_describe_no_valid_job(environ, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        position(environ, **options)


@pytest.mark.parametrize("name", ["ip-10-0-1-23.ec2.internal", "ip-10-0-1-1.ec2.internal", "gke-pool-7f3a-2"])
def test_node_0_is_not_guessed_from_a_host_network_name(monkeypatch, name):
    monkeypatch.setattr(socket, "getfqdn", lambda: name)
    with pytest.raises(UsageError, match="which host is node 0"):
        position({"JOB_COMPLETION_INDEX": "1"}, nnodes=2)


@pytest.fixture
def sagemaker(tmp_path):
    def instance(hyperparameters=(), **resources):
        (directory := tmp_path / "input/config").mkdir(parents=True, exist_ok=True)
        usual = {
            "current_host": "algo-3",
            "hosts": ["algo-1", "algo-2", "algo-3"],
            "network_interface_name": "eth0",
        }
        (directory / "resourceconfig.json").write_text(json.dumps(usual | resources))
        (directory / "hyperparameters.json").write_text(json.dumps(dict(hyperparameters)))
        return {"SAGEMAKER_BASE_DIR": str(tmp_path)}

    return instance


def test_sagemaker_without_its_toolkit(sagemaker):
    assert position(sagemaker()) == (3, 2, "algo-1")
    for own, expected in (({}, "eth0"), ({"NCCL_SOCKET_IFNAME": "ens"}, "ens")):
        plan = make_plan(Settings({}, sagemaker() | own), ["x.py"], check_only=False)
        assert plan.environment["NCCL_SOCKET_IFNAME"] == expected


def test_sagemakers_instance_groups(sagemaker):
    hosts = {"data": ["algo-1"], "training": ["algo-2", "algo-3"]}
    groups = [{"instance_group_name": name, "hosts": hosts[name]} for name in hosts]
    assert position(sagemaker(instance_groups=groups, current_group_name="training")) == (2, 1, "algo-2")
    both = {"sagemaker_distribution_instance_groups": json.dumps([*hosts])}
    assert position(sagemaker(both, instance_groups=groups, current_group_name="training")) == (
        3,
        2,
        "algo-1",
    )


@pytest.mark.parametrize(
    ("variables", "granted", "is_own"),
    [
        ("SLURM_GPUS_PER_TASK=2", 2, True),
        ("SLURM_GPUS_PER_TASK=h100:2", 2, True),
        ("SLURM_TRES_PER_TASK=cpu=4,gres/gpu=2", 2, True),
        ("SLURM_TRES_BIND=gres/gpu:per_task:2", 2, True),
        ("SLURM_GPU_BIND=mask_gpu:0x3,0xc SLURM_GPUS_ON_NODE=4", 2, True),
        ("SLURM_GPUS_PER_TASK=1", 2, False),
        ("SLURM_GPUS_PER_TASK=2 OMPI_COMM_WORLD_SIZE=2", 2, False),
        ("SLURM_GPUS_PER_TASK=2 SLURM_GPU_BIND=none", 2, False),
        ("SLURM_GPUS_ON_NODE=8", 2, False),
        ("SLURM_TRES_BIND=gres/gpu:closest SLURM_GPUS_ON_NODE=4", 2, False),
    ],
)
def test_whether_two_tasks_of_a_host_have_gpus_of_their_own(variables, granted, is_own):
    assert slurm.has_own_gpus(dict(each.split("=", 1) for each in variables.split()), granted, 2) == is_own


def test_an_endpoint_may_join_several_mpiruns():
    environ = MPI | {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    assert position(environ, nnodes=8, rdzv_endpoint="first:29400", rdzv_backend="c10d")[0] == 8


@pytest.mark.parametrize(
    ("cgroup", "count"), [("0::/slurm/job_7/step_0/user/task_1", 1), ("0::/user.slice", 0)]
)
def test_a_container_that_hides_slurms_variables(monkeypatch, cgroup, count):
    monkeypatch.setattr(larger_job, "text_of", lambda _: cgroup)
    assert len(larger_job.larger_job_warnings({"APPTAINER_CONTAINER": "image.sif"}, 1)) == count
