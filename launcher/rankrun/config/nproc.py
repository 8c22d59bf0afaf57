"""How many ranks this node starts: `--nproc-per-node N|auto|gpu|tpu|neuron|cpu`, and its default."""

import asyncio
import os
import re
import subprocess
from collections.abc import Mapping

from rankrun.checks.inspection import inspect
from rankrun.config.settings import Settings
from rankrun.core.child_output import ErrorOutput
from rankrun.core.membership import Membership
from rankrun.core.plan import Command
from rankrun.runtimes.detection import detect, with_users_word
from rankrun_preflight.guard import Guard, debug
from rankrun_preflight.hardware.facts import granted_gpus
from rankrun_preflight.hardware.inventory import take_inventory
from rankrun_preflight.hardware.kernel import accelerators_present
from rankrun_preflight.hardware.tpu import OWNERS_PER_CHIP
from rankrun_preflight.spelling import did_you_mean

_WORDS = ("auto", "cpu", "gpu", "neuron", "tpu", "xpu")
_TORCH_SECONDS = 300
# Only torch knows which AMD, Intel and plugged-in devices it can use. A child asks, so we never import it.
_ASK_TORCH = """\
import sys, torch
kind = {"gpu": "cuda", "auto": "accelerator"}.get(sys.argv[1], sys.argv[1])
module = getattr(torch, kind, torch.cuda if kind == "accelerator" else None)
print(module.device_count() if module.is_available() else 0)
"""


def ranks_per_node(
    settings: Settings, command: Command, environ: Mapping[str, str], member: Membership | None = None
) -> int:
    if not settings.place("nproc_per_node"):
        if member and member.nproc:
            return member.nproc
        is_torchruns = any(map(settings.place, ("rdzv_endpoint", "node_rank")))  # its default stays
        fills_gpus = member and member.fills_gpus and not is_torchruns
        with Guard("the choice of --nproc-per-node") as guard:
            gpus = _one_for_each_gpu(command, environ, settings.notes) if fills_gpus else 0
            return gpus or _ranks_that_the_script_expects(command, environ)
        settings.notes.append(f"this node starts one rank, since {guard.note}")
        return 1
    wanted: int | str = settings["nproc_per_node"]
    try:
        return wanted if isinstance(wanted, int) else _count(wanted, command, environ, settings["runtime"])
    except ValueError as error:
        raise settings.error("nproc_per_node", error) from error


def _one_for_each_gpu(command: Command, environ: Mapping[str, str], notes: list[str]) -> int:
    """For a distributed torch script, on the GPUs that a scheduler has granted; else 0."""
    inventory = take_inventory(environ)
    gpus = inventory.count if inventory.has_gpus and not inventory.unread else granted_gpus(environ)
    if inventory.has_gpus and inventory.unread and not gpus:
        notes.append(f"this node starts one rank, since its GPUs cannot be counted: {inventory.unread}")
    if gpus < 2 or isinstance(script := asyncio.run(inspect(command, environ)), str):
        return 0
    traits = set(script.traits)
    is_distributed = traits & {"torch-distributed", "trainer"} and "mp-spawn" not in traits
    return gpus if is_distributed and detect(script, True, inventory, environ) == "torch" else 0


def _ranks_that_the_script_expects(command: Command, environ: Mapping[str, str]) -> int:
    """One, as with torchrun, except where torch-xla would have started a process for each core."""
    neuron_cores = environ.get("NEURONCORE_NUM_DEVICES", "")
    on_tpu = environ.get("PJRT_DEVICE", "TPU") == "TPU" and "tpu" in accelerators_present()
    if not on_tpu and not re.fullmatch(r"[1-9][0-9]{0,2}", neuron_cores):
        return 1
    script = asyncio.run(inspect(command, environ))
    if isinstance(script, str) or "torch_xla" not in script.imports or "xla-per-core" not in script.traits:
        return 1
    is_one_process = environ.get("TPU_PROCESS_BOUNDS") == "1,1,1"
    if is_one_process or {"xla-spmd", "xla-counts-processes"}.intersection(script.traits):
        return 1
    inventory = take_inventory(environ)
    runtime = detect(with_users_word(script, command.arguments, environ), True, inventory, environ)
    if runtime not in ("xla", "neuron"):
        return 1
    if on_tpu:
        return inventory.count * OWNERS_PER_CHIP.get(inventory.family, 1) or 1
    return int(neuron_cores) if inventory.kind == "neuron" else 1


def _count(word: str, command: Command, environ: Mapping[str, str], runtime: str | None) -> int:
    """Raises ValueError if there are none."""
    if word == "cpu":
        return usable_cpus()
    inventory = take_inventory(environ)
    present = "gpu" if inventory.has_gpus else inventory.kind
    # An AMD GPU may be the processor's own graphics, which only torch can say that it will use.
    if inventory.count and (word == present or (word == "auto" and inventory.kind != "amd")):
        owners = OWNERS_PER_CHIP.get(inventory.family, 1)
        if (
            owners > 1
            and not runtime
            and not isinstance(script := asyncio.run(inspect(command, environ)), str)
        ):
            runtime = detect(script, command.target is not None, inventory, environ)
        return inventory.count * (owners if runtime == "xla" else 1)
    if word in ("tpu", "neuron"):
        raise ValueError(
            f"this host has no {'TPU' if word == 'tpu' else 'NeuronCore'} that the ranks could use"
        )
    if word == "auto" and not accelerators_present() and not os.path.exists("/dev/dri"):
        return usable_cpus()
    if count := _ask_torch(word, command.python, environ):
        return count
    if word == "auto":
        return usable_cpus()
    if word in _WORDS:
        raise ValueError(f"this host has no {word.upper()} that the ranks could use")
    hint = did_you_mean(word, _WORDS) or "; give a number, auto, gpu, tpu, neuron or cpu"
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
        ErrorOutput("the count of devices").add(answer.stderr + b"\n")
        return int(answer.stdout.split()[-1])
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired) as error:
        debug(f"torch did not count the devices: {error!r}")
        return 0
