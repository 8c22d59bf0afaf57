"""Compares rehearsed memory peaks with real CPU runs of the same script, and times large rehearsals.

python benchmarks/rehearsal.py [STYLE...]
python benchmarks/rehearsal.py --large
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
WORKLOADS = ROOT / "benchmarks/workloads"
STYLES = ("plain", "conv", "ddp", "fsdp2", "llama", "llama-checkpointed")
LARGE = {"examples/llama3_8b.json": 64, "tests/unit/preflight/memory/data/llama3_70b.json": 512}


def rankrun(*words):
    done = subprocess.run([sys.executable, "-m", "rankrun", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rehearse(*words):
    report = json.loads(rankrun("rehearse", "--json", *words))
    assert report["checks"]["memory"] == "pass", report["check_notes"]
    return report["rehearsal"]


def compare(style):
    """The rehearsed and the real peak, in bytes."""
    job, ranks = (WORKLOADS / "small_training.py", style), 2 if style in ("ddp", "fsdp2") else 1
    with tempfile.TemporaryDirectory() as directory:
        counter = f"{directory}/counter.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", counter, WORKLOADS / "counting_allocator.c"], check=True
        )
        options = ("--nproc-per-node", ranks, "--no-preflight", "--env", f"LD_PRELOAD={counter}")
        real = rankrun(*options, WORKLOADS / "counted.py", *job)
    return rehearse("--world-size", ranks, "--device", "cpu", *job)["memory"]["peak"], int(real.split()[-1])


def main(arguments):
    if arguments == ["--large"]:
        for model, ranks in LARGE.items():
            job = (ROOT / "examples/fsdp_llama.py", "--model", ROOT / model)
            result = rehearse("--world-size", ranks, "--device", "h100", *job)
            seconds, gib = result["seconds"], result["ram"] / 2**30
            cost = f"{seconds:.0f} s (target 60), {gib:.1f} GiB of RAM (target 4)"
            print(f"{Path(model).stem} on {ranks} H100s: {cost}")
        return
    for style in arguments or STYLES:
        rehearsed, real = compare(style)
        error = rehearsed / real - 1
        print(f"{style:<20} {rehearsed / 2**20:7.1f} {real / 2**20:7.1f} MiB {error:+6.1%} (target 2%)")


if __name__ == "__main__":
    main(sys.argv[1:])
