"""Real JAX processes, communicating over gloo."""

import select
import signal
import socket
import sys
import time

import pytest

from harness import CASES
from harness.launching import free_port

PROFILE = CASES / "healthy/profile_everywhere_jax.py"
JOINED = """
    import jax
    from jax.experimental import multihost_utils
    jax.distributed.initialize()
    multihost_utils.sync_global_devices("start")
"""
SLURM_TASK = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "localhost", "SLURM_LOCALID": "0"}
# If a rank used up this timeout, the test would time out first.
ENDLESS_TIMEOUT = "--no-preflight --shutdown-timeout 9999"


def test_a_bare_initialize(lab):
    job = lab.run(f"--nproc-per-node 2 {PROFILE}")
    assert "profiled 8.0" in job.out
    assert (job.report["checks"]["reachability"], job.report["findings"]) == ("pass", [])


def test_one_process_on_each_node_behind_a_proxy(lab):
    proxied = {"http_proxy": f"http://127.0.0.1:{free_port()}"}
    first, _ = (node.ends() for node in lab.nodes(PROFILE, PROFILE, env=[proxied] * 2))
    assert "profiled 8.0" in first.out


def test_behind_a_wrapper_and_without_the_watch(lab):
    assert "profiled" in lab.run("--nproc 2 --no-watch --no-python sh -c", f"{sys.executable} {PROFILE}").out


def test_single_ranks_are_left_to_find_their_slurm_step(lab):
    step = {**SLURM_TASK, "SLURM_NTASKS": "2", "JAX_COORDINATOR_PORT": str(free_port())}
    for task in [
        lab.start(f"--platform local {PROFILE}", env={**step, "SLURM_PROCID": task}) for task in "01"
    ]:
        assert task.ends().report["checks"]["reachability"] == "unchecked"


def test_explicit_arguments_win(lab):
    lab.script(f"""
        import jax
        jax.distributed.initialize("localhost:{free_port()}", process_id=1 - rank)
        print(json.dumps([rank, jax.process_index(), jax.process_count()]), file=open(f"seen{{rank}}", "w"))
    """)
    lab.run("--no-preflight --nproc 2 job.py")
    assert [(lab.folder / f"seen{rank}").read_text() for rank in range(2)] == ["[0, 1, 2]\n", "[1, 0, 2]\n"]


def test_maxtexts_way_of_starting(lab):
    lab.script("""
        import jax
        address = f"{os.environ['JAX_COORDINATOR_IP']}:{os.environ['JAX_COORDINATOR_PORT']}"
        jax.distributed.initialize(address, int(os.environ["NNODES"]), int(os.environ["NODE_RANK"]))
        print("world", jax.process_count())
    """)
    assert lab.run("--no-preflight --nproc 2 job.py", env={"NNODES": "1"}).out.count("world 2") == 2


@pytest.mark.parametrize(
    ("failing", "action", "code"),
    [(0, "raise KeyError('a')", 1), (1, "raise KeyError('a')", 1), (0, "sys.exit(5)", 5), (1, "exit(6)", 6)],
)
def test_a_failure_waits_neither_at_the_barrier_nor_for_sigterm(lab, failing, action, code):
    lab.script(f"{JOINED}    if rank == {failing}: {action}\n    idle()")
    assert lab.run(f"{ENDLESS_TIMEOUT} --nproc 2 job.py", exits=code).cause["ranks"] == [failing]


@pytest.mark.ranks(2)
def test_an_exit_that_was_caught_still_waits_for_the_others(rank):
    import jax
    from jax.experimental import multihost_utils

    jax.distributed.initialize()
    multihost_utils.sync_global_devices("start")
    with pytest.raises(SystemExit, match="1") as caught:
        sys.exit(1)
    assert caught.value.code == 1
    time.sleep(3 * rank)


def test_sigterm_ends_a_script_that_does_not_listen_for_preemption(lab):
    lab.script(f"{JOINED}    idle()")
    job = lab.start(f"{ENDLESS_TIMEOUT} --nproc 2 job.py")
    lab.wait_until_idle(2)
    job.signal(signal.SIGTERM)
    job.ends(143)


def test_a_script_that_listens_gets_its_notice(lab):
    """libtpu loads with the backend, and takes SIGTERM for its crash reports if that has no handler."""
    lab.script(f"""{JOINED}
    import ctypes
    libc = ctypes.CDLL(None)
    libc.signal.restype = ctypes.c_void_p
    if earlier := libc.signal(signal.SIGTERM, libc.abort):
        libc.signal(signal.SIGTERM, ctypes.c_void_p(earlier))
    step = 0
    while not multihost_utils.reached_preemption_sync_point(step := step + 1):
        touch(f"idle{{rank}}")
        time.sleep(0.05)
    print("saved")
    """)
    job = lab.start(f"{ENDLESS_TIMEOUT} --nproc 2 job.py")
    lab.wait_until_idle(2)
    job.signal(signal.SIGTERM)
    assert job.ends(143).out.count("saved") == 2


@pytest.mark.parametrize(("platforms", "code"), [("", 78), ("cpu", 0)], ids=["silent", "meant"])
def test_a_fallback_to_the_cpu(lab, hardware, platforms, code):
    hardware.trn1(devices=1)
    job = lab.run(f"check --nproc 2 {PROFILE}", env={"JAX_PLATFORMS": platforms}, exits=code)
    assert [finding["code"] for finding in job.report["findings"]] == ["cpu-fallback"] * bool(code)


@pytest.mark.parametrize(
    ("words", "first", "seen"),
    [
        ("", "", ["0,1"]),
        ("--nproc gpu", "", ["0", "1"]),
        ("--nproc 2", "os.environ['CUDA_VISIBLE_DEVICES'] = '1'", ["all"] * 2),
    ],
    ids=["one for the host", "one for each GPU", "its own mask"],
)
def test_no_gpu_is_left_idle_in_a_slurm_task(lab, hardware, words, first, seen):
    hardware.two_gpus()
    lab.script(f"""
        {first}
        import jax
        jax.distributed.initialize()
        print(jax.config.read("jax_cuda_visible_devices"))
    """)
    task = {**SLURM_TASK, "SLURM_NTASKS": "1", "SLURM_PROCID": "0"}
    assert sorted(lab.run(f"--no-preflight {words} job.py", env=task).out.split()) == seen


def test_the_probe_keeps_away_from_the_users_coordinator(lab):
    with socket.create_server(("127.0.0.1", port := free_port())) as coordinator:
        job = lab.run(f"check {PROFILE}", env={"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{port}"})
        assert job.report["checks"]["reachability"] == "pass"
        assert not select.select([coordinator], [], [], 0)[0]


@pytest.mark.parametrize(
    ("more_imports", "words"),
    [("", "job.py"), (", torch.distributed", "job.py"), ("", f"--no-python sh -c '{sys.executable} job.py'")],
    ids=["port left free", "store named", "behind a wrapper"],
)
def test_a_coordinator_on_the_master_port(lab, more_imports, words):
    lab.script(f"""
        import jax{more_imports}
        jax.distributed.initialize(os.environ["MASTER_ADDR"] + ":" + os.environ["MASTER_PORT"], 2, rank)
        print("processes", jax.process_count(), os.environ["TORCHELASTIC_USE_AGENT_STORE"])
    """)
    is_hosted = (more_imports, words) != ("", "job.py")
    assert lab.run(f"--no-preflight --nproc 2 {words}").out.count(f"processes 2 {is_hosted}") == 2


def test_a_handler_that_the_script_sets_stays_its_own(lab):
    lab.script(f"""{JOINED}
    signal.signal(signal.SIGTERM, lambda *_: print("mine"))
    multihost_utils.reached_preemption_sync_point(1)
    signal.raise_signal(signal.SIGTERM)
    """)
    assert lab.run("--no-preflight job.py").out.endswith("mine\n")


def test_maxtexts_request_for_all_gpus_is_narrowed_to_each_ranks_share(lab, hardware):
    hardware.two_gpus()
    lab.script("""
        import jax
        gpus = [int(gpu) for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
        jax.distributed.initialize(local_device_ids=gpus)
        print(jax.config.read("jax_cuda_visible_devices"))
    """)
    job = lab.run("--no-preflight --nproc 2 job.py", env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert sorted(job.out.split()) == ["0", "1"]


@pytest.mark.parametrize(
    ("platforms", "note"), [("proxy", "Pathways drives"), ("other,cpu", "its own backend")]
)
def test_a_backend_that_the_script_registers_is_not_refused(lab, platforms, note):
    job = lab.run(f"check {PROFILE}", env={"JAX_PLATFORMS": platforms})
    assert (job.report["checks"]["reachability"], job.report["findings"]) == ("unchecked", [])
    assert note in job.report["check_notes"]["reachability"]


def test_the_probe_ends_by_itself_before_the_ranks_start(lab):
    noting = "import atexit, os\ndef initialize(): atexit.register(lambda: open('released', 'a').write('x'))"
    lab.write("site-packages/jax_plugins/noting.py", noting)
    lab.script("import jax; assert jax.distributed; print(open('released').read())")
    job = lab.run("--nproc 2 job.py", env={"PYTHONPATH": str(lab.folder / "site-packages")})
    assert job.out == "xx\n" * 2


def test_a_single_rank_on_an_accelerator_gets_no_probe_but_is_warned_of_a_fallback(lab, hardware):
    hardware.trn1(devices=1)
    lab.script(JOINED)
    job = lab.run("--skip cpus-few job.py", env={"JAX_PLATFORMS": ""})
    assert job.report["check_notes"]["reachability"] == "only one rank"
    assert [(f["code"], "only the CPU" in f["message"]) for f in job.report["findings"]] == [
        ("job-smaller", True)
    ]


def test_ranks_that_never_join_each_other_are_told_so(lab):
    lab.script("import jax; jax.numpy.ones(1)")
    (finding,) = lab.run("--no-preflight --nproc 2 job.py").report["findings"]
    assert (finding["code"], finding["severity"]) == ("job-smaller", "warning")
    assert finding["message"].startswith("JAX formed a world of 1, but the job has 2 ranks")


def test_a_verdict_goes_by_the_process_index_that_the_script_tests(lab):
    lab.script("""
        import jax, numpy as np
        from jax.experimental import multihost_utils
        jax.distributed.initialize(os.environ["JAX_COORDINATOR_ADDRESS"], 2, 1 - rank)
        if jax.process_index() == 0:
            multihost_utils.process_allgather(np.ones(3))
        multihost_utils.sync_global_devices("end")
    """)
    job = lab.run("--no-preflight --nproc 2 job.py", exits=70)
    assert job.cause["ranks"] == [1]
    assert "rank 1, process index 0" in job.cause["message"]


def test_a_warning_at_import_is_shown_by_every_rank_of_a_warm_start(lab):
    """JAX gives one on a new TPU without transparent huge pages."""
    lab.write("site-packages/noisy.py", "import warnings; warnings.warn('no huge pages')")
    lab.script("import jax, noisy; print(os.environ['RANKRUN_START'])")
    job = lab.run("--no-preflight --nproc 2 job.py", env={"PYTHONPATH": str(lab.folder / "site-packages")})
    assert (job.out, job.err.count("UserWarning: no huge pages")) == ("warm\nwarm\n", 2)


def test_ranks_that_communicate_through_mpi_need_not_initialize(lab):
    lab.write("mpi4py.py", "")
    lab.script("import jax, mpi4py; jax.numpy.ones(1)")
    assert lab.run("--no-preflight --nproc 2 job.py").report["findings"] == []


def test_a_user_who_has_chosen_jaxs_devices_is_not_told_that_they_are_few(lab, hardware):
    hardware.trn1(devices=1)
    lab.script(JOINED)
    job = lab.run("--skip cpus-few job.py", env={"JAX_PLATFORMS": "", "JAX_LOCAL_DEVICE_IDS": "0"})
    assert job.report["findings"] == []


def test_the_job_starts_only_when_the_probe_has_released_the_devices(lab):
    lab.script("import jax; assert jax.distributed; print(os.path.exists('free'))")
    start = """
import pathlib
from rankrun.checks import probe_manager
asked = []
def is_held(*_):
    asked.append(1)
    return len(asked) < 8 or pathlib.Path("free").touch()
probe_manager.has_new_holder = is_held
import rankrun.__main__"""
    job = lab.run("--nproc 2 job.py", command=(lab.python, "-c", start), env={"JAX_PLATFORMS": ""})
    assert job.out.split() == ["True", "True"]
