"""`--nproc-per-node auto|gpu|cpu|...`: how many of them this host has."""

import os
import subprocess
from collections.abc import Mapping

from rankrun_preflight.devices.nvidia import visible_gpus
from rankrun_preflight.devices.presence import accelerators_present
from rankrun_preflight.spelling import did_you_mean

_WORDS = ("auto", "cpu", "gpu", "xpu")
_TORCH_SECONDS = 300
# Only torch knows AMD, Intel and plugged-in devices. A child asks it, since the launcher never imports it.
_ASK_TORCH = """\
import sys, torch
kind = {"gpu": "cuda", "auto": "accelerator"}.get(sys.argv[1], sys.argv[1])
module = getattr(torch, kind, torch.cuda if kind == "accelerator" else None)
print(module.device_count() if module.is_available() else 0)
"""


def count_ranks(word: str, python: str, environ: Mapping[str, str]) -> int:
    """Raises ValueError if there are none."""
    if word == "cpu":
        return usable_cpus()
    if word in ("gpu", "auto") and (gpus := visible_gpus(environ)):
        return len(gpus)
    if word == "auto" and not accelerators_present() and not os.path.exists("/dev/dri"):
        return usable_cpus()
    if count := _ask_torch(word, python, environ):
        return count
    if word == "auto":
        return usable_cpus()
    if word in _WORDS:
        raise ValueError(f"this host has no {word.upper()} that the ranks could use")
    hint = did_you_mean(word, _WORDS) or "; give a number, auto, gpu or cpu"
    raise ValueError(f"{word!r} is not a kind of device on this host{hint}")


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _ask_torch(word: str, python: str, environ: Mapping[str, str]) -> int:
    try:
        answer = subprocess.run(
            [python, "-c", _ASK_TORCH, word],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TORCH_SECONDS,
        )
        return int(answer.stdout.split()[-1])
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired):
        return 0
