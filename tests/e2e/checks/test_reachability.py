import sys

import pytest

from harness import CASES
from harness.launching import free_port

TRAIN = CASES / "healthy/train_ddp.py"


def test_a_real_collective_passes_and_the_job_trains(lab):
    job = lab.run(f"--nproc-per-node 2 {TRAIN}")
    assert job.report["checks"] == {
        "symmetry": "pass",
        "reachability": "pass",
        "memory": "unchecked",
        "devices": "pass",
        "known-issues": "pass",
        "scan": "pass",
    }
    assert job.out.startswith("loss")


def test_a_jax_job_is_probed_through_jax(lab):
    lab.script("import jax; jax.distributed.initialize()")
    job = lab.run("check --nproc 2 job.py")
    assert job.report["checks"]["reachability"] == "pass"
    assert "JAX" in job.report["check_notes"]["reachability"]


def test_a_wrong_interface_is_attributed_to_its_node(lab):
    for node in lab.nodes(TRAIN, TRAIN, env=[{}, {"GLOO_SOCKET_IFNAME": "nosuch0"}]):
        assert (node.ends(78).cause["code"], node.cause["ranks"]) == ("collective-failed", [1])
        assert "nosuch0" in node.cause["message"]
        assert "loss" not in node.out


def test_a_script_that_fixes_its_own_network_only_gets_a_warning(lab):
    lab.script("""
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
    """)
    job = lab.run("--nproc 2 job.py", env={"GLOO_SOCKET_IFNAME": "nosuch0"})
    assert job.report["checks"]["reachability"] == "warn"


def test_a_framework_that_cannot_be_probed_costs_nothing(lab):
    lab.write("torch/__init__.py", "")
    lab.script("import torch; print('ran')")
    job = lab.run("job.py")
    assert (job.out, job.report["checks"]["reachability"]) == ("ran\n", "unchecked")


@pytest.mark.parametrize(
    "method", ["tcp://127.0.0.1:$MASTER_PORT", "tcp://127.0.0.1:$OWN", "file://$PWD/store"]
)
def test_a_script_with_its_own_rendezvous(lab, method):
    lab.script(f"""
        import torch.distributed as dist
        dist.init_process_group("gloo", init_method=os.path.expandvars("{method}"), rank=rank, world_size=2)
        dist.barrier()
        dist.destroy_process_group()
    """)
    job = lab.run("--nproc 2 job.py", env={"OWN": str(free_port()), "PWD": str(lab.folder)})
    assert job.report["checks"]["reachability"] == "pass"


def test_python_named_as_a_program_is_probed_too(lab):
    assert (
        lab.run(f"check --no-python {sys.executable} -u {TRAIN}").report["checks"]["reachability"] == "pass"
    )


def test_a_script_that_may_use_no_collective_only_gets_a_warning(lab):
    lab.script("if False: import transformers")
    assert lab.run("job.py", env={"GLOO_SOCKET_IFNAME": "nosuch0"}).report["checks"]["reachability"] == "warn"


@pytest.mark.parametrize(
    ("options", "codes"), [("", []), ("--env no_grpc_proxy=other", ["proxy-in-the-way"])]
)
def test_a_proxy_is_named_only_where_rankrun_cannot_exempt_the_coordinator(lab, options, codes):
    lab.write("jax/__init__.py", "")
    lab.script("import jax  # jax.distributed")
    job = lab.run(f"check --runtime jax --nproc 2 {options} job.py", env={"http_proxy": "http://127.0.0.1:1"})
    assert [finding["code"] for finding in job.report["findings"]] == codes


def test_the_probe_within_each_node_comes_first(lab):
    for node in lab.nodes(f"--nproc 2 {TRAIN}", TRAIN):
        assert node.ends().report["checks"]["reachability"] == "pass"


def test_a_launcher_for_each_rank_on_two_hosts(lab):
    """As under mpirun or srun, where LOCAL_WORLD_SIZE counts other launchers' ranks too."""
    job = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    job["MASTER_PORT"] = str(free_port())
    ranks = [{"OMPI_COMM_WORLD_RANK": str(n), "OMPI_COMM_WORLD_LOCAL_RANK": str(n % 2)} for n in range(4)]
    for task in [lab.start(f"check {TRAIN}", env=job | rank) for rank in ranks]:
        assert task.ends().report["checks"]["reachability"] == "pass"
