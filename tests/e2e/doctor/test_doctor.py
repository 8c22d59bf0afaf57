"""The whole command, on the CPU. With `--runtime none` it takes a second, so most tests use that."""

import signal
import subprocess
import sys
import zipfile

import pytest

from harness import ROOT
from harness.doctor import ALL_PASS, Results, break_modules, doctor

WITHOUT_FRAMEWORK = dict.fromkeys(ALL_PASS, "left-out") | dict.fromkeys(
    ("device check", "healthy job", "planted OOM"), "pass"
)
# Each would change or stop a launch.
CONFUSING = {
    "RANKRUN_NO_WATCH": "1",
    "RANKRUN_COLD_START": "1",
    "RANKRUN_CONFIG": "missing.toml",
    "RANKRUN_RUNTIME": "jax",
    "PET_NNODES": "2",
    "PET_LOG_DIR": "logs",
    "WORLD_SIZE": "64",
    "JAX_COORDINATOR_ADDRESS": "127.0.0.1:1",
    "GLOO_SOCKET_IFNAME": "missing0",
    **dict.fromkeys(("SLURM_JOB_ID", "SLURM_NTASKS", "SLURM_JOB_NUM_NODES", "SLURM_NNODES"), "2"),
    **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_STEP_ID"), "1"),
    **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST"), "127.0.0.1,127.0.0.2"),
}
# A rank that has a child, and that only SIGKILL ends.
STUBBORN_JOB = """
    import pathlib, signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    pathlib.Path(os.environ["TEST_LAB"], "idle" + os.environ["RANK"]).touch()
    time.sleep(1000)
"""


@pytest.fixture
def leftovers(lab):
    """Gives the lab an empty home and temporary directory. Returns the files and processes that are new."""
    places = {name: lab.folder / name for name in ("HOME", "TMPDIR", "RANKRUN_STATE_DIR")}
    for name, place in places.items():
        place.mkdir()
        lab.environ[name] = str(place)
    return lambda: [*(path for place in places.values() for path in place.iterdir()), *lab.processes()]


def test_torch_passes_in_any_environment_and_nothing_is_left(lab, leftovers):
    results = doctor(lab, env=CONFUSING)
    assert results.statuses == ALL_PASS
    assert results.system["torch"].startswith("2.")
    assert results.system["jobs"] == "3 ranks on the CPU with gloo"
    assert leftovers() == []
    assert {path.suffix for path in lab.folder.iterdir() if path.is_file()} == {".out", ".err"}


def test_jax_passes_and_says_what_is_left_out(lab, leftovers):
    results = doctor(lab, "--runtime jax", env=CONFUSING)
    assert results.statuses == ALL_PASS | {"memory estimate": "left-out"}
    assert leftovers() == []


def test_broken_checks_and_a_broken_warm_start_fail_their_own_rows(lab):
    endings = {
        "rankrun_preflight.devices.check": "def check_devices(*_): raise LookupError('planted')",
        "rankrun.ranks.probes.torch": "def _sums(*_): return False",
        "rankrun.ranks.forkserver": "Forkserver.fork = lambda *_: None",
        "rankrun_preflight.memory.estimates.activations": "def bytes_per_logit(_): return 40, 40, 40",
    }
    break_modules(lab, endings)
    results = doctor(lab, exits=1)
    broken = ("device check", "probe", "warm start", "memory estimate")
    assert results.statuses == ALL_PASS | dict.fromkeys(broken, "fail")
    assert "planted" in results.rows["device check"]["result"]
    assert "collective-wrong" in results.rows["probe"]["result"]


def test_diagnoses_that_name_the_wrong_rank_fail_their_own_rows(lab):
    wrong_rank = """
        import dataclasses
        def Finding(*fields, make=Finding): return dataclasses.replace(make(*fields), ranks=(0,))
    """
    break_modules(
        lab, dict.fromkeys(("rankrun.diagnose.activity", "rankrun.diagnose.root_cause"), wrong_rank)
    )
    results = doctor(lab, "--runtime jax", exits=1)
    wrong = {"planted deadlock": "fail", "planted OOM": "fail", "memory estimate": "left-out"}
    assert results.statuses == ALL_PASS | wrong
    assert "on rank 0" in results.rows["planted deadlock"]["result"]


def test_the_table_goes_to_standard_output_and_the_progress_does_not(lab):
    run = lab.run("doctor --runtime none")
    assert run.out.endswith("rankrun doctor: 3 passed, 0 failed, 5 left out\n")
    assert "[3/6] running a healthy job" in run.err
    assert "[3/6]" not in run.out


def test_a_framework_that_does_not_load_fails_and_no_secret_is_shown(lab):
    lab.write(
        "here/torch/__init__.py", "import os; raise ImportError('no login as ' + os.environ['HF_TOKEN'])"
    )
    run = lab.run(
        "doctor --json", exits=1, env={"PYTHONPATH": "here", "HF_TOKEN": "swordfish", "RANKRUN_DEBUG": "1"}
    )
    results = Results(run)
    assert results.statuses == WITHOUT_FRAMEWORK | {"versions": "fail"}
    assert "ImportError: no login as" in results.rows["versions"]["result"]
    assert "ImportError: no login as" in run.err
    assert "swordfish" not in run.out + run.err


def test_an_untested_release_is_a_note(lab):
    break_modules(lab, {"rankrun.inrank.compat.__init__": "TESTED['python'] = ((2, 6), (2, 7))"})
    (note,) = doctor(lab, "--runtime none").document["notes"]
    assert "outside the releases" in note


def test_a_fault_in_the_doctor_fails_one_row(lab):
    break_modules(lab, {"rankrun.doctor.verdicts": "judge_devices = None"})
    assert doctor(lab, "--runtime none", exits=1).statuses == WITHOUT_FRAMEWORK | {"device check": "fail"}


def test_neuron_cores_are_checked_and_run_no_job(lab, hardware):
    hardware.trn1(devices=1)
    results = doctor(lab, "--runtime none")
    assert results.statuses == WITHOUT_FRAMEWORK | {"accelerators": "left-out"}
    assert "NeuronCore" in results.system["devices"]


def test_a_launch_that_never_ends_is_stopped_at_its_timeout(lab, leftovers):
    break_modules(lab, {"rankrun.doctor.jobs.none_healthy": STUBBORN_JOB})
    results = doctor(lab, "--runtime none --timeout 5", exits=1)
    assert results.rows["healthy job"]["result"] == "it did not end within 5 s"
    assert results.statuses["planted OOM"] == "left-out"
    assert leftovers() == []


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing_behind(lab, leftovers, signum):
    break_modules(lab, {"rankrun.doctor.jobs.none_healthy": STUBBORN_JOB})
    run = lab.start("doctor --runtime none")
    lab.wait_until_idle(3)
    run.signal(signum)
    run.signal(signum)
    assert run.ends(128 + signum).out == ""
    assert leftovers() == []


def test_the_jobs_are_in_the_wheel(lab):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", lab.folder]
    subprocess.run(build, cwd=ROOT, check=True)
    jobs = {f"rankrun/doctor/jobs/{job.name}" for job in ROOT.glob("launcher/rankrun/doctor/jobs/*.py")}
    with zipfile.ZipFile(*lab.folder.glob("*.whl")) as wheel:
        assert "rankrun/doctor/jobs/torch_deadlock.py" in jobs <= set(wheel.namelist())
