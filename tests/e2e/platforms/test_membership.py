"""Real launches under the environment variables that a platform sets."""

import socket

import pytest

from harness.launching import free_port
from rankrun.config import nproc
from rankrun.config.planning import make_plan
from rankrun.config.settings import Settings
from rankrun_preflight.hardware.facts import Inventory

TASK = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "n[1-2]"}


def test_mpi_ranks_on_one_host_form_a_job_in_which_one_launcher_prints(lab):
    job = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2", "MASTER_PORT": str(free_port())}
    echo = "--no-python sh -c 'echo $RANK $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_WORLD_SIZE'"
    tasks = [
        lab.start(echo, env={**job, "OMPI_COMM_WORLD_RANK": n, "OMPI_COMM_WORLD_LOCAL_RANK": n}) for n in "01"
    ]
    assert [(task.ends().out, bool(task.err)) for task in tasks] == [
        ("0 0 2 1\n", True),
        ("1 1 2 1\n", False),
    ]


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


def test_the_size_is_not_mentioned_if_that_is_skipped_or_jax_finds_the_rest(lab):
    pod = {"JOB_COMPLETION_INDEX": "1"}
    lab.script("import jax\nif len(sys.argv) > 1: jax.distributed.initialize()")
    assert "warning" not in lab.run("--skip job-smaller --dry-run job.py", env=pod).out
    assert lab.run("check job.py", env=pod).report["findings"] == []


def test_gpus_that_cannot_be_read_are_counted_by_the_mask(monkeypatch, tmp_path):
    monkeypatch.setattr(nproc, "take_inventory", lambda _: Inventory("nvidia", unread="NVML did not answer"))
    (script := tmp_path / "x.py").write_text("import torch\ntorch.distributed.init_process_group('nccl')")
    environ = TASK | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    assert make_plan(Settings({}, environ), [str(script)], check_only=False).nproc == 4


def test_a_host_without_a_tpu_never_asks_for_metadata(lab):
    with socket.create_server(("127.0.0.1", 0)) as server:
        mock = {"GCE_METADATA_IP": f"127.0.0.1:{server.getsockname()[1]}", "TPU_SKIP_MDS_QUERY": ""}
        lab.run("--no-python true", env=mock)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
