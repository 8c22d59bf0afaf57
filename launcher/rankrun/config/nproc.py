"""Decides how many ranks this node starts: `--nproc-per-node N|auto|gpu|tpu|neuron|cpu`, and its default."""

import asyncio
import os
import re
from collections.abc import Mapping
from functools import cached_property

from rankrun.checks.inspection import inspect_script
from rankrun.config.options import Options
from rankrun.config.settings import Settings
from rankrun.core.codec import decode
from rankrun.core.membership import Membership
from rankrun.core.offload import run_for_json
from rankrun.core.plan import Command
from rankrun.runtimes import RUNTIMES
from rankrun.runtimes.detection import apply_user_overrides, detect
from rankrun_preflight.guard import Guard, debug
from rankrun_preflight.hardware import (
    PROCESSES_PER_CHIP,
    Inventory,
    accelerators_present,
    granted_gpus,
    take_inventory,
)
from rankrun_preflight.script import ScriptFacts
from rankrun_preflight.spelling import did_you_mean

_DEVICE_KINDS = ("auto", "cpu", "gpu", "neuron", "tpu", "xpu")
_TORCH_SECONDS = 300
# Only torch knows which AMD, Intel and plug-in devices it can use. A child process asks it, so that the
# launcher never imports torch.
_ASK_TORCH = """\
import sys, torch
kind = {"gpu": "cuda", "auto": "accelerator"}.get(sys.argv[1], sys.argv[1])
module = getattr(torch, kind, torch.cuda if kind == "accelerator" else None)
print()  # in case torch left a line unfinished
print(module.device_count() if module.is_available() else 0)
"""


class _Node:
    """This node's devices and script. Both are slow to examine, so each is read on demand and only once."""

    def __init__(self, command: Command, environ: Mapping[str, str]) -> None:
        self.command, self.environ = command, environ

    @cached_property
    def inventory(self) -> Inventory:
        return take_inventory(self.environ)

    @cached_property
    def script(self) -> ScriptFacts | None:
        """What the script imports and calls, or None if it cannot be inspected."""
        facts = asyncio.run(inspect_script(self.command, self.environ))
        return None if isinstance(facts, str) else facts


def ranks_per_node(
    settings: Settings, command: Command, environ: Mapping[str, str], member: Membership | None = None
) -> int:
    node = _Node(command, environ)
    if not settings.is_set(Options.nproc_per_node):
        return _default(settings, node, member)
    if isinstance(wanted := settings.nproc_per_node, int):
        return wanted
    try:
        return _count_devices(wanted, node, settings.runtime)
    except ValueError as error:
        raise settings.error(Options.nproc_per_node, error) from error


def _default(settings: Settings, node: _Node, member: Membership | None) -> int:
    if member and member.nproc:
        return member.nproc
    # A command line that was written for torchrun keeps torchrun's default.
    is_for_torchrun = settings.is_set(Options.rdzv_endpoint, Options.node_rank)
    with Guard("the choice of --nproc-per-node") as guard:
        if member and member.fills_gpus and not is_for_torchrun and (gpus := _gpus_to_fill(node, settings)):
            return gpus
        if settings.benchmark and node.command.target is None:
            return _ranks_for_every_gpu(node, settings)
        return _torch_xla_processes(node)
    settings.notes.append(f"this node starts one rank, since {guard.note}")
    return 1


def _gpus_to_fill(node: _Node, settings: Settings) -> int:
    """Returns the number of GPUs that the scheduler granted if the script is distributed torch, or else 0."""
    inventory = node.inventory
    gpus = inventory.count if inventory.has_gpus and not inventory.unread else granted_gpus(node.environ)
    if inventory.has_gpus and inventory.unread and not gpus:
        settings.notes.append(
            f"this node starts one rank, since its GPUs cannot be counted: {inventory.unread}"
        )
    if gpus < 2 or (script := node.script) is None:
        return 0
    traits = set(script.traits)
    if traits.isdisjoint({"torch-distributed", "trainer"}) or "mp-spawn" in traits:
        return 0
    return gpus if RUNTIMES[detect(script, True, inventory, node.environ)].uses_process_groups else 0


def _ranks_for_every_gpu(node: _Node, settings: Settings) -> int:
    """Without a script, the benchmark measures the whole host. A rank of torch has only one GPU."""
    if not (node.inventory.has_gpus and node.inventory.count and node.script):
        return 1
    runtime = settings.runtime or detect(node.script, False, node.inventory, node.environ)
    return node.inventory.count if RUNTIMES[runtime].uses_process_groups else 1


def _torch_xla_processes(node: _Node) -> int:
    """Returns 1, as torchrun does, unless torch-xla would have started a process for each device."""
    environ = node.environ
    neuron_cores = environ.get("NEURONCORE_NUM_DEVICES", "")
    on_tpu = environ.get("PJRT_DEVICE", "TPU") == "TPU" and "tpu" in accelerators_present()
    if not on_tpu and not re.fullmatch(r"[1-9][0-9]{0,2}", neuron_cores):
        return 1
    script = node.script
    if script is None or "torch_xla" not in script.imports or "xla-per-core" not in script.traits:
        return 1
    is_one_process = environ.get("TPU_PROCESS_BOUNDS") == "1,1,1"
    if is_one_process or {"xla-spmd", "xla-counts-processes"}.intersection(script.traits):
        return 1
    inventory = node.inventory
    runtime = detect(apply_user_overrides(script, node.command.arguments, environ), True, inventory, environ)
    if not RUNTIMES[runtime].uses_torch_xla:
        return 1
    if on_tpu:
        return inventory.count * PROCESSES_PER_CHIP.get(inventory.family, 1) or 1
    return int(neuron_cores) if inventory.kind == "neuron" else 1


def _count_devices(kind: str, node: _Node, runtime: str | None) -> int:
    """Counts the devices of a kind such as gpu or auto. Raises ValueError if there are none."""
    if kind == "cpu":
        return _usable_cpus()
    inventory = node.inventory
    present = "gpu" if inventory.has_gpus else inventory.kind
    # An AMD GPU may be integrated graphics, and only torch can say whether it will use that.
    if inventory.count and (kind == present or (kind == "auto" and inventory.kind != "amd")):
        return inventory.count * _ranks_per_device(node, runtime)
    if kind in ("tpu", "neuron"):
        device = "TPU" if kind == "tpu" else "NeuronCore"
        raise ValueError(f"this host has no {device} that the ranks could use")
    if kind == "auto" and not accelerators_present() and not os.path.exists("/dev/dri"):
        return _usable_cpus()
    if count := _ask_torch(kind, node.command.python, node.environ):
        return count
    if kind == "auto":
        return _usable_cpus()
    if kind in _DEVICE_KINDS:
        raise ValueError(f"this host has no {kind.upper()} that the ranks could use")
    hint = did_you_mean(kind, _DEVICE_KINDS) or "; give a number, auto, gpu, tpu, neuron or cpu"
    raise ValueError(f"{kind!r} is not a kind of device on this host{hint}")


def _ranks_per_device(node: _Node, runtime: str | None) -> int:
    """On some TPU generations, torch-xla runs more than one process on each chip."""
    may_divide_chips = PROCESSES_PER_CHIP.get(node.inventory.family, 1) > 1
    if may_divide_chips and not runtime and node.script is not None:
        runtime = detect(node.script, node.command.target is not None, node.inventory, node.environ)
    return RUNTIMES[runtime].ranks_per_device(node.inventory) if runtime else 1


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _ask_torch(kind: str, python: str, environ: Mapping[str, str]) -> int:
    try:
        argv = [python, "-c", _ASK_TORCH, kind]
        return decode(int, asyncio.run(run_for_json("the count of devices", argv, environ, _TORCH_SECONDS)))
    except (OSError, ValueError, asyncio.TimeoutError) as error:
        debug(f"torch did not count the devices: {error!r}")
        return 0
