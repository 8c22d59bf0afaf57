"""The devices check: what a job asks of a host, against what the host has."""

from collections.abc import Iterator

from rankrun_preflight.devices.findings import (
    Demand,
    limit_findings,
    neuron_findings,
    taken_count,
    unit_findings,
)
from rankrun_preflight.findings import CheckResult, Finding, Severity
from rankrun_preflight.hardware.facts import NOUNS, Inventory, Problem, counted
from rankrun_preflight.hardware.limits import Limits
from rankrun_preflight.hardware.tpu import LOCK_FILE, OWNERS_PER_CHIP

__all__ = ["CODES", "Demand", "check_devices"]

NAME = "devices"
CODES = (
    "device-missing",
    "too-many-ranks",
    "devices-idle",
    "device-held",
    "device-memory-low",
    "device-mask-invalid",
    "driver-mismatch",
    "gpu-lost",
    "gpu-prohibited",
    "tpu-indivisible",
    "tpu-lock-held",
    "tpu-lock-stale",
    "shm-small",
    "memlock-low",
    "open-files-low",
    "cpus-few",
    "neuron-tp-unsupported",
    "neuron-heads-uneven",
    "neuron-workers-unsupported",
)
_FIXES = {
    "device-mask-invalid": "name each device once, counting from 0, or unset the variable.",
    "driver-mismatch": "reboot the host, or reload the nvidia kernel modules.",
    "tpu-lock-held": "wait for that process or stop it. Removing the file does not free the chips.",
    "tpu-lock-stale": f"if nobody is using the TPU, run sudo rm {LOCK_FILE}.",
}


def check_devices(inventory: Inventory, limits: Limits, demand: Demand) -> CheckResult:
    concerned = _is_concerned(inventory, demand)
    findings = list(_device_findings(inventory, demand)) if concerned else []
    driven = taken_count(inventory, demand) if concerned and demand.runtime != "none" else 0
    findings += neuron_findings(inventory, demand)
    findings += limit_findings(limits, inventory, demand, driven)
    if concerned and inventory.unread:
        if not findings:
            return CheckResult.unchecked(NAME, inventory.unread)
        return CheckResult.of(NAME, findings, inventory.unread)
    cpus = counted(limits.cpus, "CPU") if limits.cpus else "CPU"
    return CheckResult.of(NAME, findings, inventory.describe() if concerned and inventory.count else cpus)


def _is_concerned(inventory: Inventory, demand: Demand) -> bool:
    # Without torch-xla, torch leaves TPUs alone, and NeuronCores too unless it has their own backend.
    foreign = ("tpu",) if demand.has_neuron_backend else ("tpu", "neuron")
    out_of_reach = demand.runtime == "torch" and inventory.kind in foreign
    return demand.may_use_device and (demand.needs_device or not out_of_reach)


def _device_findings(inventory: Inventory, demand: Demand) -> Iterator[Finding]:
    for problem in inventory.problems:
        # libtpu takes no lock under torch-xla, or when each rank is given a part of the host's chips.
        lock_free = demand.runtime == "xla" or (demand.runtime == "jax" and demand.nproc > 1)
        if not (problem.code.startswith("tpu-lock") and lock_free):
            severity = _severity(problem.certain and demand.certain and _stops(problem, inventory, demand))
            yield Finding(problem.code, severity, problem.message, _FIXES[problem.code])
    if inventory.count:
        yield from unit_findings(inventory, demand)
        misfits = [*_too_many(inventory, demand)] or [*_indivisible(inventory, demand)]
        yield from misfits or _idle(inventory, demand)
    elif demand.certain and not inventory.unread and not inventory.problems:
        yield from _missing(inventory, demand)


def _stops(problem: Problem, inventory: Inventory, demand: Demand) -> bool:
    if problem.code == "driver-mismatch":
        return demand.runtime == "torch" and demand.needs_own_gpus and demand.nproc * demand.nnodes > 1
    if problem.code != "device-mask-invalid":
        return True
    if inventory.kind == "neuron":
        # torch-xla's parser is published, and the Neuron runtime's own is not.
        return (
            demand.runtime in ("xla", "neuron") and inventory.exact and problem.sound_entries < demand.nproc
        )
    # Naming a card that does not exist is also a way to ask for the CPU.
    return inventory.exact and not inventory.count and bool(_insistence(inventory, demand))


def _insistence(inventory: Inventory, demand: Demand) -> str:
    """Why the job cannot fall back to the CPU; empty if it can."""
    if demand.runtime == "torch":
        return "The script's backend does not run on the CPU."
    variable = inventory.settings.jax_insists if demand.runtime == "jax" else inventory.settings.xla_insists
    return variable and f"{variable} rules out the CPU."


def _missing(inventory: Inventory, demand: Demand) -> Iterator[Finding]:
    reason = _insistence(inventory, demand)
    if not reason and demand.runtime != "neuron":
        return  # JAX and torch-xla are at home on a CPU host
    wanted = {"torch": "a GPU", "neuron": "a NeuronCore"}.get(demand.runtime, "an accelerator")
    headline = f"the job needs {wanted}, and this host has none"
    fix = "run it on a host that has one, and pass the devices into any container."
    if (inventory.masked or inventory.has_gpus) and demand.runtime in ("torch", "jax"):
        headline = f"the job needs {wanted}, and {inventory.mask} hides every GPU"
        fix = f"unset {inventory.mask}, or ask the scheduler for GPUs."
    details = reason or "Without one it can only compile."
    yield Finding("device-missing", _severity(bool(reason)), f"{headline}\n{details}", fix)


def _too_many(inventory: Inventory, demand: Demand) -> Iterator[Finding]:
    if demand.nproc <= inventory.count * OWNERS_PER_CHIP.get(inventory.family, 1):
        return
    noun = NOUNS[inventory.kind]
    if not inventory.has_gpus:
        certain, details = True, f"A {noun} belongs to one process at a time."
    elif inventory.settings.nccl_shares_gpus:
        return
    else:
        certain = demand.runtime == "torch" and demand.needs_own_gpus
        details = "Ranks can share a GPU, but NCCL refuses two that do."
    fix = f"use --nproc-per-node {inventory.count}"
    if inventory.masked:
        fix += f", or name more devices in {inventory.mask}"
    yield Finding(
        "too-many-ranks",
        _severity(certain and demand.certain and inventory.exact),
        f"{demand.nproc} ranks on a host with {counted(inventory.count, noun)}"
        f"{' visible' if inventory.masked else ''}\n{details}",
        f"{fix}.",
    )


def _indivisible(inventory: Inventory, demand: Demand) -> Iterator[Finding]:
    if demand.tpu_rank_counts and demand.nproc not in demand.tpu_rank_counts:
        *others, last = map(str, demand.tpu_rank_counts)
        result = (
            "would open every chip" if demand.runtime == "jax" else "would wait for ranks that never start"
        )
        yield Finding(
            "tpu-indivisible",
            _severity(demand.certain and inventory.exact),
            f"{inventory.describe()} cannot be divided among {demand.nproc} ranks\nEach {result}.",
            f"use --nproc-per-node {' or '.join(filter(None, [', '.join(others), last]))}.",
        )


def _idle(inventory: Inventory, demand: Demand) -> Iterator[Finding]:
    # A lone process may drive any number of devices by itself.
    lone = demand.nproc * demand.nnodes == 1 and not demand.needs_device
    chosen = inventory.kind == "neuron" and inventory.settings.any_free_cores
    if demand.runtime == "none" or lone or chosen or not inventory.exact:
        return
    taken = taken_count(inventory, demand)
    # What others are using is not idle.
    idle = inventory.count - taken - sum(bool(u.holders or u.fault) for u in inventory.units[taken:])
    if idle > 0:
        count = f"a divisor of {inventory.count}" if demand.drives_many else str(inventory.count)
        yield Finding(
            "devices-idle",
            "warning",
            f"{idle} of {counted(inventory.count, NOUNS[inventory.kind])} would stay idle "
            f"with {counted(demand.nproc, 'rank')} on the host",
            f"set --nproc-per-node to {count}, or name the devices that you mean to use in {inventory.mask}.",
        )


def _severity(certain: bool) -> Severity:
    return "error" if certain else "warning"
