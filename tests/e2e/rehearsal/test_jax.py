"""JAX scripts under `rankrun rehearse`, on simulated CPUs, GPUs and TPU slices."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness import CASES, marked_line

TRAINING = CASES / "rehearsal/jax_training.py"
LIBTPU = Path(sys.prefix, "libtpu/libtpu/libtpu.so")
REFUSED = 78
GIB = 2**30


@pytest.fixture
def libtpu():
    """The environment for libtpu, which is kept off the import path so that other JAX tests miss it."""
    if not LIBTPU.exists():  # the one skip that CI allows
        pytest.skip("needs libtpu, which `make test` could not install: pip finds no build of it here")
    return {"TPU_LIBRARY_PATH": str(LIBTPU)}


def rehearse(lab, words, *script, **options):
    return json.loads(lab.run(f"rehearse --json {words}", *script, **options).out)


def phase_of(report, name):
    return next(phase for phase in report["rehearsal"]["memory"]["phases"] if phase["name"] == name)


def test_a_step_needs_the_same_hbm_as_when_compiled_by_hand(lab, libtpu):
    without_a_tpu = {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    command = [sys.executable, TRAINING, "1024", "by-hand"]
    by_hand = int(subprocess.check_output(command, env=lab.environ | libtpu | without_a_tpu))
    report = rehearse(lab, "--device v5e-16", TRAINING, 1024, env=libtpu)
    step = phase_of(report, "train_step")
    assert step["expected"] == by_hand
    assert step["terms"]["optimizer"] == 2 * 1024 * 1024 * 4 // 16
    assert step["lines"][f"{TRAINING}:{marked_line(TRAINING, '# state')}"] > 2 * step["terms"]["optimizer"]
    assert report["rehearsal"]["memory"]["method"] == "the TPU compiler for v5e:4x4"
    assert report["checks"] == {"symmetry": "pass", "memory": "pass"}


def test_the_tpu_compiler_refuses_an_oversized_step(lab, libtpu):
    launch = lab.run("rehearse --device v5e-4", TRAINING, 57344, env=libtpu, exits=REFUSED)
    assert "RESOURCE_EXHAUSTED" in launch.out
    assert f"jax_training.py:{marked_line(TRAINING, '# step')}" in launch.out


def test_a_large_job_is_measured_by_the_cpu_compiler_and_allocates_nothing(lab):
    report = rehearse(lab, "--device h100 --world-size 16", TRAINING, 65536)["rehearsal"]
    assert report["memory"]["method"].startswith("the CPU compiler")
    assert phase_of({"rehearsal": report}, "train_step")["terms"]["optimizer"] == 32 * GIB // 16
    assert report["ram"] < 2 * GIB
    for rank in report["ranks"]:
        assert rank["steps"] == rank["collectives"] >= 3
        assert not rank["stopped"]
        assert f"{TRAINING}:{marked_line(TRAINING, '# branch')}" in rank["imaginary_branches"]


def test_a_script_sees_the_slice_and_its_own_part_of_it(lab):
    report = rehearse(lab, "--device v5p-32", CASES / "rehearsal/jax_tour.py")
    assert report["checks"] == {"symmetry": "pass", "memory": "pass"}, report["check_notes"]
    assert not any(rank["imaginary_branches"] for rank in report["rehearsal"]["ranks"])


@pytest.mark.parametrize("target", ["--world-size 2 --device cpu", "--device v4-16"])
def test_a_gated_program_is_refused_at_its_lines(lab, target):
    script = CASES / "faulty/gated_profile_jax.py"
    launch = lab.run(f"rehearse {target}", script, exits=REFUSED)
    for mark in ("normalise(x).block_until_ready()", "if tracing_wanted("):
        assert f"{script.name}:{marked_line(script, mark)}" in launch.out


def test_small_values_are_real_across_processes(lab):
    report = rehearse(lab, "--world-size 2 --device cpu", CASES / "healthy/profile_everywhere_jax.py")
    assert report["checks"] == {"symmetry": "pass", "memory": "pass"}, report["check_notes"]


def test_checkpoints_are_skipped_and_count_as_collectives(lab):
    script = CASES / "rehearsal/jax_checkpoints.py"
    launch = lab.run("rehearse --device h200 --world-size 16", script, exits=REFUSED)
    assert f"{script.name}:{marked_line(script)}" in launch.out
    assert "Orbax checkpoints were not written" in launch.out
    assert "At the peak of train_step," in launch.out
    assert not (lab.folder / "checkpoints").exists()
