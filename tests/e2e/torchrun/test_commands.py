"""The ways to name what a rank runs."""

import os
import sys

import pytest


@pytest.mark.parametrize("arguments", [["--m", "1"], ["--help"], ["--", "-m"], ["", "a b", "$HOME", "é\n*"]])
def test_what_follows_the_script_is_untouched(lab, arguments):
    lab.script("print(json.dumps(sys.argv[1:]))")
    assert lab.run("job.py", *arguments).printed == [arguments]


@pytest.mark.parametrize("words", ["-m pkg.train", "--module pkg", "pkg", "--run-path pkg/train.py"])
def test_python_targets(lab, words):
    lab.write("pkg/__init__.py", "")
    for name in ("train", "__main__"):
        lab.write(f"pkg/{name}.py", "print(__name__)")
    assert lab.run(f"--nproc 2 {words}").out == "__main__\n" * 2


def test_a_program(lab):
    assert sorted(lab.run("--nproc 2 --no-python sh -c", "echo $RANK/$WORLD_SIZE").out.split()) == [
        "0/2",
        "1/2",
    ]


def test_python_exec_names_the_interpreter(lab):
    python = lab.write("python", f'#!/bin/sh\nCHOSEN=yes exec {sys.executable} "$@"\n', executable=True)
    lab.script("print(os.environ['CHOSEN'])")
    assert lab.run("job.py", env={"PYTHON_EXEC": str(python)}).out == "yes\n"


@pytest.mark.parametrize("word", ["cpu", "auto"])
def test_one_rank_for_each_cpu(lab, word):
    job = lab.run(f"--nproc-per-node {word} --no-python echo x", env={"CUDA_VISIBLE_DEVICES": ""})
    assert job.out == "x\n" * len(os.sched_getaffinity(0))


def test_no_gpu_to_count(lab):
    job = lab.run("--nproc-per-node gpu --no-python true", exits=2, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "no GPU" in job.err


def test_standard_input_reaches_the_rank(lab):
    lab.script("print(sys.stdin.read().upper())")
    with open(lab.write("input", "words")) as file:
        assert lab.run("job.py", stdin=file).out == "WORDS\n"


def test_the_users_sitecustomize_and_modules_are_kept(lab):
    lab.write("site/sitecustomize.py", "MINE = True")
    lab.write("json.py", "MINE = True")
    lab.write(
        "job.py",
        "import json, os, sitecustomize; print(json.MINE, sitecustomize.MINE, os.environ['PYTHONPATH'])",
    )
    command = (os.path.join(os.path.dirname(sys.executable), "rankrun"),)
    watched, plain = (
        lab.run(f"{o} job.py", env={"PYTHONPATH": "site"}, command=command) for o in ("", "--no-watch")
    )
    assert watched.out.startswith("True True /")
    assert watched.out.endswith("/inrank/site:site\n")
    assert plain.out == "True True site\n"


def test_a_healthy_launch_prints_one_line_and_leaves_nothing(lab):
    lab.script("")
    (temporary := lab.folder / "tmp").mkdir()
    job = lab.run("--nproc 2 job.py", env={"TMPDIR": str(temporary)})
    assert (job.out, len(job.err.splitlines())) == ("", 1), job
    assert not list(temporary.iterdir())
    assert not lab.processes()


def test_run_may_be_spelt_out(lab):
    assert lab.run("run --no-python echo run").out == "run\n"


def test_the_store_outlives_rank_0_behind_a_wrapper(lab):
    lab.script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if rank == 1:
            wait_for("ended0")
            print(dist.distributed_c10d._get_default_store().add("later", 5))
    """)
    assert lab.run("--nproc 2 --no-python sh -c", f"{sys.executable} job.py && touch ended$RANK").out == "5\n"


def test_options_for_python_itself(lab):
    assert lab.run("--standalone --master-addr '' -- -c 'print(1)'").out == "1\n"
