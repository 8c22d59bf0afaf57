"""Platforms that tell a launcher its place through variables, as their documents give them."""

import json
import socket

import pytest

from harness.launching import free_port
from rankrun.config import nproc
from rankrun.config.planning import make_plan
from rankrun.config.settings import Settings
from rankrun.core.report import UsageError
from rankrun.platforms import larger_job, slurm
from rankrun_preflight.hardware.facts import Inventory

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
        ({**GKE, "TPU_HOST_BOUNDS": "1,1,1"}, {}),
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


def test_mpi_ranks_on_one_host_form_a_job_with_one_report_mode(lab):
    job = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2", "MASTER_PORT": str(free_port())}
    echo = "--no-python sh -c 'echo $RANK $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_WORLD_SIZE'"
    tasks = [
        lab.start(echo, env={**job, "OMPI_COMM_WORLD_RANK": n, "OMPI_COMM_WORLD_LOCAL_RANK": n}) for n in "01"
    ]
    assert [(task.ends().out, bool(task.err)) for task in tasks] == [
        ("0 0 2 1\n", True),
        ("1 1 2 1\n", False),
    ]


@pytest.mark.parametrize("name", ["ip-10-0-1-23.ec2.internal", "ip-10-0-1-1.ec2.internal", "gke-pool-7f3a-2"])
def test_a_pod_that_has_its_nodes_name_makes_up_no_first_host(monkeypatch, name):
    monkeypatch.setattr(socket, "getfqdn", lambda: name)
    with pytest.raises(UsageError, match="which host is node 0"):
        place({"JOB_COMPLETION_INDEX": "1"}, nnodes=2)


@pytest.fixture
def sagemaker(tmp_path):
    def instance(hyperparameters=(), **resources):
        (folder := tmp_path / "input/config").mkdir(parents=True, exist_ok=True)
        usual = {
            "current_host": "algo-3",
            "hosts": ["algo-1", "algo-2", "algo-3"],
            "network_interface_name": "eth0",
        }
        (folder / "resourceconfig.json").write_text(json.dumps(usual | resources))
        (folder / "hyperparameters.json").write_text(json.dumps(dict(hyperparameters)))
        return {"SAGEMAKER_BASE_DIR": str(tmp_path)}

    return instance


def test_sagemaker_without_its_toolkit(sagemaker):
    assert place(sagemaker()) == (3, 2, "algo-1")
    for own, expected in (({}, "eth0"), ({"NCCL_SOCKET_IFNAME": "ens"}, "ens")):
        plan = make_plan(Settings({}, sagemaker() | own), ["x.py"], check_only=False)
        assert plan.environment["NCCL_SOCKET_IFNAME"] == expected


def test_sagemakers_instance_groups(sagemaker):
    hosts = {"data": ["algo-1"], "training": ["algo-2", "algo-3"]}
    groups = [{"instance_group_name": name, "hosts": hosts[name]} for name in hosts]
    assert place(sagemaker(instance_groups=groups, current_group_name="training")) == (2, 1, "algo-2")
    both = {"sagemaker_distribution_instance_groups": json.dumps([*hosts])}
    assert place(sagemaker(both, instance_groups=groups, current_group_name="training")) == (3, 2, "algo-1")


@pytest.mark.parametrize(
    ("environ", "sign"),
    [
        ({"JOB_COMPLETION_INDEX": "1"}, "this pod has index 1"),
        ({"AWS_BATCH_JOB_NUM_NODES": "4"}, "AWS_BATCH_JOB_NUM_NODES is 4"),
        ({"SLURM_JOB_NUM_NODES_HET_GROUP_0": "1", "SLURM_JOB_NUM_NODES_HET_GROUP_1": "2"}, "SLURM job has 3"),
    ],
)
def test_a_job_that_seems_to_be_part_of_a_larger_one_is_told_so(lab, environ, sign):
    job = lab.run("--no-python true", env=environ)
    assert (job.cause["code"], job.cause["severity"], job.err.count(sign)) == ("job-smaller", "warning", 1)
    assert sign in lab.run("--dry-run job.py", env=environ).out
    assert not make_plan(Settings({"standalone": ["true"]}, environ), ["x.py"], check_only=False).warnings


def test_a_tpu_worker_that_cannot_place_itself_says_so(lab, hardware):
    silent = {"GCE_METADATA_IP": f"127.0.0.1:{free_port()}", "TPU_SKIP_MDS_QUERY": ""}
    job = lab.run("--skip cpus-few --no-python true", command=hardware.tpu("v8t"), env=silent)
    assert "how many workers this TPU has" in job.cause["message"]
    assert job.report["check_notes"]["devices"] == "4 x TPU v8t"


def test_a_world_that_a_library_makes_too_small_is_mentioned_and_the_scripts_own_is_not(lab):
    join = """
        import torch.distributed as dist
        def join(): dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    """
    lab.write("site-packages/trainer.py", join)
    lab.write("own.py", join)
    for module, codes in {"trainer": ["job-smaller"], "own": []}.items():
        lab.script(f"""
            import torch
            sys.path.append(os.path.abspath("site-packages"))
            __import__("{module}").join()
        """)
        assert [finding["code"] for finding in lab.run("--nproc 2 job.py").report["findings"]] == codes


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
    assert place(environ, nnodes=8, rdzv_endpoint="first:29400", rdzv_backend="c10d")[0] == 8


def test_the_size_is_not_mentioned_if_that_is_skipped_or_jax_finds_the_rest(lab):
    pod = {"JOB_COMPLETION_INDEX": "1"}
    lab.script("import jax\nif len(sys.argv) > 1: jax.distributed.initialize()")
    assert "warning" not in lab.run("--skip job-smaller --dry-run job.py", env=pod).out
    assert lab.run("check job.py", env=pod).report["findings"] == []


@pytest.mark.parametrize(
    ("cgroup", "count"), [("0::/slurm/job_7/step_0/user/task_1", 1), ("0::/user.slice", 0)]
)
def test_a_container_that_hides_slurms_variables(monkeypatch, cgroup, count):
    monkeypatch.setattr(larger_job, "text_of", lambda _: cgroup)
    assert len(larger_job.signs_of_a_larger_job({"APPTAINER_CONTAINER": "image.sif"}, 1)) == count


def test_gpus_that_cannot_be_read_are_counted_by_the_mask(monkeypatch, tmp_path):
    monkeypatch.setattr(nproc, "take_inventory", lambda _: Inventory("nvidia", unread="NVML did not answer"))
    (script := tmp_path / "x.py").write_text("import torch\ntorch.distributed.init_process_group('nccl')")
    environ = TASK | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    assert make_plan(Settings({}, environ), [str(script)], check_only=False).nproc == 4
