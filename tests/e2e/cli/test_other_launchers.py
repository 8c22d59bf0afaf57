"""Command lines that were written for another launcher."""

import re

import pytest

REWRITTEN = {
    "--use-env --nproc_per_node=2 t.py 'a b'": ["rankrun --nproc-per-node 2 t.py 'a b'"],
    "--num_processes=8 --num-machines 2 --multi_gpu t.py": [
        "rankrun --nproc-per-node 4 --nnodes 2 t.py",
        "rankrun wrap accelerate launch --num_processes 8 --num_machines 2 --multi_gpu t.py",
    ],
    "--nproc 4 --strict --config_file a.yaml --use_deepspeed --max-restarts 2 t.py --lr 1": [
        "rankrun wrap --strict accelerate launch --num_processes 4 --config_file a.yaml --use_deepspeed "
        "--max_restarts 2 t.py --lr 1"
    ],
    "--num_gpus 2 t.py": ["rankrun --nproc-per-node 2 t.py", "rankrun wrap deepspeed --num_gpus 2 t.py"],
    "-i gpu1:0,1 --master-port 1234 -m t": [
        "rankrun wrap deepspeed --include gpu1:0,1 --master_port 1234 --module t"
    ],
    "memory --config_file a.yaml t.py": ["rankrun memory --settings-from a.yaml t.py"],
    "--standalone --cpu accelerate launch --quiet t.py": [
        "rankrun wrap accelerate launch --cpu --quiet t.py"
    ],
    "--debug t.py": [],
    "--num_gpus 2 --config_file a.yaml t.py": [],
}


@pytest.mark.parametrize("words", REWRITTEN)
def test_their_options_are_rewritten(lab, words):
    assert re.findall(r"^  (.*)", lab.run(words, exits=2).err, re.MULTILINE) == REWRITTEN[words]


@pytest.mark.parametrize(
    ("words", "right"),
    [
        ("accelerate launch --cpu t.py", "rankrun wrap accelerate launch --cpu t.py"),
        ("deepspeed t.py", "rankrun wrap deepspeed t.py"),
        ("--no-watch wrap deepspeed t.py", "rankrun wrap --no-watch deepspeed t.py"),
        ("torchrun --nnodes 1 t.py", "rankrun --nnodes 1 t.py"),
        ("--nproc 2 python -u t.py --lr 1", "rankrun --nproc 2 t.py --lr 1"),
    ],
)
def test_their_commands_are_rewritten(lab, words, right):
    lab.write("deepspeed/zero3.json", "{}")
    cause = lab.run(words, exits=78).cause
    assert (cause["code"], cause["fix"].partition("as in: ")[2]) == ("script-missing", right)


def test_their_option_in_front_of_the_wrapped_command_is_sent_behind_it(lab):
    err = lab.run("wrap --config_file a.yaml accelerate launch t.py", exits=2).err
    assert "it belongs to accelerate launch, so put it after that command" in err


def test_a_script_with_such_a_name_still_runs(lab):
    lab.write("tune/__main__.py", "print('mine')")
    assert lab.run("tune run").out == "mine\n"


@pytest.mark.parametrize("words", ["--num_gpus 2", "deepspeed"])
def test_a_rewritten_command_shows_no_secret(lab, words):
    err = lab.start(f"{words} t.py --hf-token swordfish-1234").says("rankrun wrap deepspeed").err
    assert "swordfish" not in err


def test_the_fix_for_local_rank_works(lab):
    lab.script("""
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--local_rank", type=int, default=-1)
        args = parser.parse_args()
        print(args.local_rank)
    """)
    warning = lab.run("--nproc 2 job.py").cause
    fixed = lab.run(f"--nproc 2 job.py {warning['fix'].split()[1]}")
    assert (warning["code"], fixed.printed, fixed.report["findings"]) == ("local-rank-not-passed", [0, 1], [])
