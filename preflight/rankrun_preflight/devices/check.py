"""The devices check: compares what a job asks of a host with the host's accelerators and limits."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rankrun_preflight.devices.health import gpu_findings, port_findings
from rankrun_preflight.findings import CheckResult, Finding, Severity
from rankrun_preflight.hardware import (
    DEVICE_NOUNS,
    NEURON_FAMILIES,
    PROCESSES_PER_CHIP,
    TPU_LOCK_FILE,
    Accelerator,
    Holder,
    Inventory,
    Limits,
    Problem,
    byte_size,
    counted,
    neuron_cores_of,
    neuron_family_of,
)
from rankrun_preflight.ranksets import name_ranks

NAME = "devices"
_FIXES = {
    "device-mask-invalid": "name each device once, counting from 0, or unset the environment variable.",
    "driver-mismatch": "reboot the host, or reload the nvidia kernel modules.",
    "tpu-lock-held": "wait for that process or stop it. Removing the file does not free the chips.",
    "tpu-lock-stale": f"if nobody is using the TPU, run sudo rm {TPU_LOCK_FILE}.",
}


@dataclass(frozen=True)
class RuntimeFacts:
    """How the job's framework uses devices. The defaults describe a program that we know nothing about."""

    is_framework: bool = False
    uses_torch: bool = False
    uses_process_groups: bool = False  # a rank has one device, and a torch.distributed process group
    uses_torch_xla: bool = False
    supports_gpus: bool = False
    requires_accelerator: bool = False  # it cannot train on the CPU
    device_noun: str = "an accelerator"  # what a message calls the device that it needs
    takes_tpu_lock: bool = True  # libtpu takes its lock file in this job
    why_not_cpu: str = ""  # why the job cannot fall back to the CPU; empty if it can


@dataclass(frozen=True)
class DeviceRequest:
    """What a job asks of one host."""

    nproc: int
    nnodes: int = 1
    runtime: RuntimeFacts = RuntimeFacts()
    needs_device: bool = False  # sure to use the host's accelerator, under the masks that we see
    needs_own_gpus: bool = True  # whether a torch job is sure to fail if ranks share a GPU
    may_use_device: bool = True  # false for what is certainly a CPU job
    drives_many: bool = False  # a rank drives count // nproc devices
    has_neuron_backend: bool = False  # torch may use NeuronCores by itself, without torch-xla
    tpu_rank_counts: tuple[int, ...] = ()  # the rank counts that this host's TPU is known to support
    tp: int = 1
    heads: int | None = None
    kv_heads: int | None = None
    named_device: str = ""  # the instance type to check against on a host without Neuron devices
    checks_host: bool = False  # there is no script, so the health of all the host's hardware matters

    @property
    def certain(self) -> bool:
        """Whether a fault in the devices is sure to stop the job."""
        return self.needs_device and self.may_use_device and self.runtime.is_framework


def check_devices(inventory: Inventory, limits: Limits, request: DeviceRequest) -> CheckResult:
    relevant = _may_use_accelerator(inventory, request)
    findings = list(_device_findings(inventory, request)) if relevant else []
    driven = _taken_count(inventory, request) if relevant and request.runtime.is_framework else 0
    if relevant:
        findings += _health_findings(inventory, request)
    findings += _neuron_findings(inventory, request)
    findings += _limit_findings(limits, inventory, request, driven)
    if relevant and inventory.unread:
        if not findings:
            return CheckResult.unchecked(NAME, inventory.unread)
        return CheckResult.of(NAME, findings, inventory.unread)
    cpus = counted(limits.cpus, "CPU") if limits.cpus else "CPU"
    return CheckResult.of(NAME, findings, inventory.describe() if relevant and inventory.count else cpus)


def _may_use_accelerator(inventory: Inventory, request: DeviceRequest) -> bool:
    # Without torch-xla, torch cannot use TPUs, nor NeuronCores unless it has the native Neuron backend.
    foreign = ("tpu",) if request.has_neuron_backend else ("tpu", "neuron")
    out_of_reach = request.runtime.uses_process_groups and inventory.kind in foreign
    return request.may_use_device and (request.needs_device or not out_of_reach)


def _device_findings(inventory: Inventory, request: DeviceRequest) -> Iterator[Finding]:
    for problem in inventory.problems:
        if request.runtime.takes_tpu_lock or not problem.code.startswith("tpu-lock"):
            severity = _severity(
                problem.certain and request.certain and _stops_the_job(problem, inventory, request)
            )
            yield Finding(problem.code, severity, problem.message, _FIXES[problem.code])
    if inventory.count:
        yield from _unit_findings(inventory, request)
        misfits = [*_too_many(inventory, request)] or [*_indivisible(inventory, request)]
        yield from misfits or _idle(inventory, request)
    elif request.certain and not inventory.unread and not inventory.problems:
        yield from _missing(inventory, request)


def _health_findings(inventory: Inventory, request: DeviceRequest) -> Iterator[Finding]:
    taken = inventory.count if request.checks_host else _taken_count(inventory, request)
    yield from gpu_findings(inventory.units[:taken])
    if request.checks_host or (inventory.has_gpus and request.nnodes > 1):
        yield from port_findings(inventory)


def _stops_the_job(problem: Problem, inventory: Inventory, request: DeviceRequest) -> bool:
    if problem.code == "driver-mismatch":
        return (
            request.runtime.uses_process_groups
            and request.needs_own_gpus
            and request.nproc * request.nnodes > 1
        )
    if problem.code != "device-mask-invalid":
        return True
    if inventory.kind == "neuron":
        # torch-xla's parser is published, and the Neuron runtime's own is not.
        return request.runtime.uses_torch_xla and inventory.exact and problem.sound_entries < request.nproc
    # Naming a GPU that does not exist is also a way to ask for the CPU.
    return inventory.exact and not inventory.count and bool(request.runtime.why_not_cpu)


def _missing(inventory: Inventory, request: DeviceRequest) -> Iterator[Finding]:
    reason = request.runtime.why_not_cpu
    if not reason and not request.runtime.requires_accelerator:
        return  # JAX and torch-xla also run on a CPU host
    wanted = request.runtime.device_noun
    headline = f"the job needs {wanted}, and this host has none"
    fix = "run it on a host that has one, and pass the devices into any container."
    if (inventory.masked or inventory.has_gpus) and request.runtime.supports_gpus:
        headline = f"the job needs {wanted}, and {inventory.mask} hides every GPU"
        fix = f"unset {inventory.mask}, or ask the scheduler for GPUs."
    details = reason or "Without one it can only compile."
    yield Finding("device-missing", _severity(bool(reason)), f"{headline}\n{details}", fix)


def _too_many(inventory: Inventory, request: DeviceRequest) -> Iterator[Finding]:
    if request.nproc <= inventory.count * PROCESSES_PER_CHIP.get(inventory.family, 1):
        return
    noun = DEVICE_NOUNS[inventory.kind]
    if not inventory.has_gpus:
        certain, details = True, f"A {noun} belongs to one process at a time."
    elif inventory.settings.nccl_shares_gpus:
        return
    else:
        certain = request.runtime.uses_process_groups and request.needs_own_gpus
        details = "Ranks can share a GPU, but NCCL refuses two that do."
    fix = f"use --nproc-per-node {inventory.count}"
    if inventory.masked:
        fix += f", or name more devices in {inventory.mask}"
    yield Finding(
        "too-many-ranks",
        _severity(certain and request.certain and inventory.exact),
        f"{request.nproc} ranks on a host with {counted(inventory.count, noun)}"
        f"{' visible' if inventory.masked else ''}\n{details}",
        f"{fix}.",
    )


def _indivisible(inventory: Inventory, request: DeviceRequest) -> Iterator[Finding]:
    if request.tpu_rank_counts and request.nproc not in request.tpu_rank_counts:
        result = (
            "would wait for ranks that never start"
            if request.runtime.uses_torch_xla
            else "would open every chip"
        )
        yield Finding(
            "tpu-indivisible",
            _severity(request.certain and inventory.exact),
            f"{inventory.describe()} cannot be divided among {request.nproc} ranks\nEach {result}.",
            f"use --nproc-per-node {_either(request.tpu_rank_counts)}.",
        )


def _idle(inventory: Inventory, request: DeviceRequest) -> Iterator[Finding]:
    # A single process may drive any number of devices by itself.
    lone = request.nproc * request.nnodes == 1 and not request.needs_device
    chosen = inventory.kind == "neuron" and inventory.settings.any_free_cores
    if not request.runtime.is_framework or lone or chosen or not inventory.exact:
        return
    taken = _taken_count(inventory, request)
    # What others are using is not idle.
    idle = inventory.count - taken - sum(bool(u.holders or u.fault) for u in inventory.units[taken:])
    if idle > 0:
        count = f"a divisor of {inventory.count}" if request.drives_many else str(inventory.count)
        yield Finding(
            "devices-idle",
            "warning",
            f"{idle} of {counted(inventory.count, DEVICE_NOUNS[inventory.kind])} would stay idle "
            f"with {counted(request.nproc, 'rank')} on the host",
            f"set --nproc-per-node to {count}, or name the devices that you mean to use in {inventory.mask}.",
        )


def _severity(certain: bool) -> Severity:
    return "error" if certain else "warning"


# Single devices that are lost, prohibited, held by another process, or nearly full.

_MAX_ROWS = 6


def _taken_count(inventory: Inventory, request: DeviceRequest) -> int:
    """How many units the ranks take, starting from the first."""
    if request.drives_many and 0 < request.nproc <= inventory.count:
        return inventory.count - inventory.count % request.nproc
    return min(request.nproc, inventory.count)


def _unit_findings(inventory: Inventory, request: DeviceRequest) -> Iterator[Finding]:
    taken = inventory.units[: _taken_count(inventory, request)]
    elsewhere = f"or choose others with {inventory.mask}."
    severity: Severity = "error" if _too_few_left(inventory, request) else "warning"
    # One lost GPU can stop CUDA from starting on any that is visible.
    if lost := [unit for unit in inventory.units if unit.fault == "lost"]:
        message = f"the driver has lost {_named(lost, inventory)}\nLook for Xid 79 in dmesg."
        yield Finding("gpu-lost", severity, message, "reboot the host, or leave it out of the job.")
    if prohibited := [unit for unit in taken if unit.fault == "prohibited"]:
        message = f"the compute mode of {_named(prohibited, inventory)} allows no process"
        yield Finding("gpu-prohibited", severity, message, f"run nvidia-smi -c DEFAULT as root, {elsewhere}")
    if _finds_free_cores(inventory, request):
        return
    if held := [unit for unit in taken if _is_held(unit)]:
        if request.certain and inventory.exact and _takes_a_held_unit(taken, inventory):
            severity = "error"
        lines = [f"another process holds {_named(held, inventory)}", *_holder_rows(held, inventory)]
        yield Finding("device-held", severity, "\n".join(lines), f"wait for it or stop it, {elsewhere}")
    if full := [unit for unit in taken if unit not in held and _is_mostly_used(unit)]:
        least = min(full, key=lambda unit: unit.free_bytes or 0)
        headline = (
            f"most of the memory of {_named(full, inventory)} is in use: "
            f"{'as little as ' if len(full) > 1 else ''}{byte_size(least.free_bytes or 0)} "
            f"free of {byte_size(least.total_bytes or 0)}"
        )
        rows = _holder_rows(full, inventory) or ["No process is visible; it may be in another container."]
        fix = f"stop what uses it, {elsewhere}"
        yield Finding("device-memory-low", "warning", "\n".join([headline, *rows]), fix)


def _is_held(unit: Accelerator) -> bool:
    return unit.exclusive and bool(unit.holders)


def _is_mostly_used(unit: Accelerator) -> bool:
    return unit.free_bytes is not None and 2 * unit.free_bytes < (unit.total_bytes or 0)


def _finds_free_cores(inventory: Inventory, request: DeviceRequest) -> bool:
    """Whether NEURON_RT_NUM_CORES lets the ranks take any free NeuronCores. torch-xla always sets a mask."""
    wanted = inventory.settings.any_free_cores * request.nproc
    free = sum(not unit.holders for unit in inventory.units)
    chooses = inventory.kind == "neuron" and (request.drives_many or not request.runtime.uses_torch_xla)
    return chooses and 0 < wanted <= free


def _too_few_left(inventory: Inventory, request: DeviceRequest) -> bool:
    """Whether the job fails whichever units its ranks choose."""
    if not request.certain or not inventory.exact:
        return False
    if inventory.has_gpus:
        # A holder that we cannot see may be an MPS server, which shares its GPU.
        blocked = sum(
            bool(unit.fault) or (_is_held(unit) and all(holder.command for holder in unit.holders))
            for unit in inventory.units
        )
        may_share = (
            not request.runtime.uses_process_groups
            or not request.needs_own_gpus
            or inventory.settings.nccl_shares_gpus
        )
        needed = 1 if may_share else request.nproc
    else:
        blocked = _surely_held(inventory.units, inventory)
        needed = math.ceil(request.nproc / PROCESSES_PER_CHIP.get(inventory.family, 1))
    return blocked > 0 and inventory.count - blocked < needed


def _takes_a_held_unit(taken: Sequence[Accelerator], inventory: Inventory) -> bool:
    if inventory.has_gpus or inventory.settings.any_free_cores:
        return False
    in_place = inventory.order_known or len(taken) == inventory.count
    return in_place and _surely_held(taken, inventory) > 0


def _surely_held(units: Sequence[Accelerator], inventory: Inventory) -> int:
    """A lower bound on the held units: one for each held device whose units are all among these."""
    cores = Counter(unit.index // inventory.cores_per_device for unit in units)
    held = {unit.index // inventory.cores_per_device for unit in units if _is_held(unit)}
    return sum(cores[device] == inventory.cores_per_device for device in held)


def _holder_rows(units: Sequence[Accelerator], inventory: Inventory) -> list[str]:
    by_holder: dict[Holder, list[Accelerator]] = {}
    for unit in units:
        for holder in unit.holders:
            by_holder.setdefault(holder, []).append(unit)
    rows = [f"{_named(held, inventory)}: {holder}" for holder, held in by_holder.items()]
    if len(rows) > _MAX_ROWS:
        rows[_MAX_ROWS - 1 :] = [f"and {len(rows) - _MAX_ROWS + 1} more processes"]
    return rows


def _named(units: Sequence[Accelerator], inventory: Inventory) -> str:
    return name_ranks((unit.index for unit in units), DEVICE_NOUNS[inventory.kind])


# Limits that are too low for a job. What a job really needs is never known, so these are only warnings.

MIB = 1 << 20
SHM_PER_RANK = 32 * MIB
MIN_SHM = 128 * MIB  # above Docker's default
MIN_MEMLOCK = 128 * MIB
MIN_FILES_WITH_DEVICES = 1024
CONFINED_TO_ONE_IN = 4  # a job with at most a quarter of the host's CPUs counts as confined


def _limit_findings(
    limits: Limits, inventory: Inventory, request: DeviceRequest, driven: int
) -> Iterator[Finding]:
    """The findings on the host's limits. `driven` is how many accelerators the ranks are likely to use."""
    if driven:
        yield from _shared_memory(limits, inventory, request)
        yield from _locked_memory(limits, inventory, request)
    yield from _open_files(limits, request, driven)
    yield from _cpus(limits, inventory, request, driven)


def _shared_memory(limits: Limits, inventory: Inventory, request: DeviceRequest) -> Iterator[Finding]:
    if limits.shm_bytes is None or limits.shm_free_bytes is None or request.nproc == 1:
        return
    if request.runtime.is_framework and not request.runtime.uses_torch and not inventory.has_gpus:
        return  # such a job, as under JAX, uses neither NCCL nor torch's data loader
    wanted = max(MIN_SHM, SHM_PER_RANK * request.nproc)
    if limits.shm_free_bytes < wanted:
        full = limits.shm_bytes >= wanted
        yield Finding(
            "shm-small",
            "warning",
            f"/dev/shm has {byte_size(limits.shm_free_bytes)} free of {byte_size(limits.shm_bytes)}, "
            f"for {request.nproc} ranks\n"
            "NCCL and data loader workers pass data through it, and die of a bus error when it fills.",
            "remove what earlier jobs left in /dev/shm."
            if full
            else "start the container with --shm-size=8g, or mount an emptyDir of medium Memory there.",
        )


def _locked_memory(limits: Limits, inventory: Inventory, request: DeviceRequest) -> Iterator[Finding]:
    turned_off = inventory.has_gpus and inventory.settings.rdma_off
    uses_rdma = limits.has_rdma and request.nnodes > 1 and inventory.kind != "tpu" and not turned_off
    if uses_rdma and limits.memlock_bytes is not None and limits.memlock_bytes < MIN_MEMLOCK:
        yield Finding(
            "memlock-low",
            "warning",
            f"a process may lock only {byte_size(limits.memlock_bytes)} of memory\n"
            "InfiniBand and EFA lock their buffers, so the first collective across hosts may fail.",
            "lift the hard limit: --ulimit memlock=-1 for Docker, LimitMEMLOCK=infinity for slurmd or sshd.",
        )


def _open_files(limits: Limits, request: DeviceRequest, driven: int) -> Iterator[Finding]:
    ranks = request.nproc * request.nnodes
    # Rank 0 keeps one socket to each rank for the store, and one more for collectives.
    wanted = max(64 + 2 * ranks, MIN_FILES_WITH_DEVICES if driven else 0)
    if limits.open_files is not None and limits.open_files < wanted:
        yield Finding(
            "open-files-low",
            "warning",
            f"a process may open only {limits.open_files} files, "
            f"and a job of {counted(ranks, 'rank')} may need {wanted}",
            "lift the hard limit: --ulimit nofile=65536 for Docker, LimitNOFILE=65536 for slurmd or sshd.",
        )


def _cpus(limits: Limits, inventory: Inventory, request: DeviceRequest, driven: int) -> Iterator[Finding]:
    if limits.cpus is None:
        return
    confined = limits.cpus * CONFINED_TO_ONE_IN <= (limits.host_cpus or 0)
    # A rank that feeds a device keeps one CPU busy by itself, and its data loader needs another.
    starved = limits.cpus < driven or (confined and limits.cpus == driven)
    if not starved and not (confined and limits.cpus < request.nproc):
        return
    who = counted(request.nproc, "rank")
    if driven:
        who += f" feeding {counted(driven, DEVICE_NOUNS[inventory.kind])}"
    message = f"only {counted(limits.cpus, 'CPU')} for {who}"
    fix = "use a host with more CPUs, or fewer ranks."
    if limits.cpus < (limits.host_cpus or 0):
        message += (
            f"\nThe host has {limits.host_cpus}; CPU affinity or a cgroup limit keeps the job off the rest."
        )
        fix = (
            "ask for more: --cpus-per-task for SLURM, --bind-to none for mpirun, or a container's CPU limit."
        )
    yield Finding("cpus-few", "warning", message, fix)


# Whether a Neuron instance and a model support a TP degree and a number of workers. AWS's lists disagree with
# each other and with neuronx-distributed, so these are only warnings.

# By family and logical NeuronCore size. AWS publishes no list for the pairs that are absent.
TP_DEGREES = {
    ("inf2", 1): (1, 2, 4, 8, 12, 24),
    ("trn1", 1): (1, 2, 4, 8, 16, 32),
    ("trn2", 2): (1, 2, 4, 8, 16, 32, 64),
    ("trn2", 1): (1, 2, 4, 8, 16, 32, 64, 128),
}
WORKER_COUNTS = {("trn1", 1): (1, 2, 8, 32), ("trn2", 2): (1, 4, 16, 32, 64)}


def _neuron_findings(inventory: Inventory, request: DeviceRequest) -> Iterator[Finding]:
    """The findings on this host's Neuron devices, or else on the instance type that the job names."""
    if inventory.kind == "neuron":
        if not request.may_use_device or (request.runtime.uses_process_groups and not request.needs_device):
            return
        family, size, cores = inventory.family, inventory.logical_core_size, inventory.count or None
        name = inventory.instance_type or family or "Neuron"
    elif family := neuron_family_of(request.named_device):
        default = NEURON_FAMILIES[family].default_core_size
        size = min(inventory.settings.logical_core_size or default, default)
        name, cores = request.named_device.strip(), neuron_cores_of(request.named_device, size)
    else:
        return
    listed = TP_DEGREES.get((family, size), ())
    degrees = [degree for degree in listed if not cores or degree <= cores]
    yield from _tp_findings(name, degrees, request)
    counts = WORKER_COUNTS.get((family, size), ())
    # One TP group alone is as valid as its degree, except that trn1 spreads a group of 4 over a whole host.
    one_group = request.nproc == request.tp and request.tp in degrees and (family, request.tp) != ("trn1", 4)
    if not request.may_use_device or request.drives_many or one_group:
        return
    if cores and request.nproc > cores and inventory.kind == "neuron":
        return  # too-many-ranks says it better
    counts = tuple(count for count in counts if not cores or count <= cores)
    if counts and request.nproc not in counts:
        yield Finding(
            "neuron-workers-unsupported",
            "warning",
            f"{name} is not known to support {request.nproc} workers on a host\n"
            "Collectives need a group of NeuronCores that are wired to each other.",
            f"use --nproc-per-node {_either(counts)}.",
        )


def _tp_findings(name: str, degrees: list[int], request: DeviceRequest) -> Iterator[Finding]:
    if request.tp < 1:
        return
    candidates = degrees or range(1, min(request.heads or request.kv_heads or 1, 128) + 1)
    fix = f"use a TP degree of {_either(tp for tp in candidates if not _uneven_heads(tp, request))}."
    if degrees and request.tp not in degrees:
        message = f"{name} is not known to support a TP degree of {request.tp}"
        yield Finding("neuron-tp-unsupported", "warning", message, fix)
    elif heads := _uneven_heads(request.tp, request):
        message = (
            f"a TP degree of {request.tp} does not split the model's {heads} evenly\n"
            "This works only if the script pads or copies heads."
        )
        yield Finding("neuron-heads-uneven", "warning", message, fix)


def _uneven_heads(tp: int, request: DeviceRequest) -> str:
    if request.heads and request.heads % tp:
        return f"{request.heads} attention heads"
    # With fewer KV heads than ranks, each is copied to a whole number of ranks.
    if request.kv_heads and request.kv_heads % tp and tp % request.kv_heads:
        return f"{request.kv_heads} KV heads"
    return ""


def _either(numbers: Iterable[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last
