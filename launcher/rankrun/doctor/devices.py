"""Chooses the devices on which the doctor's jobs run. A GPU that another process uses is left alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rankrun.runtimes import RUNTIMES
from rankrun_preflight.hardware import CUDA_MASK, DEVICE_NOUNS, Accelerator, Inventory, counted
from rankrun_preflight.ranksets import name_ranks

# With three ranks, the one at fault is in the minority.
_CPU_RANKS = 3
# More GPUs would make NCCL slower to start, and test nothing new.
_MOST_GPUS = 4
# A process in another container is visible only by the HBM that it holds. The driver and a desktop hold less.
_IN_USE_BYTES = 2 << 30
_ON_THE_CPU = {CUDA_MASK: "", "JAX_PLATFORMS": "cpu"}


@dataclass(frozen=True)
class Selection:
    """The devices that the environment `variables` make visible to the framework.

    `gpus` is None if only the framework can count them. `others` says why the other devices are left out.
    """

    variables: Mapping[str, str]
    gpus: tuple[Accelerator, ...] | None = ()
    others: str = ""


@dataclass(frozen=True)
class Layout:
    """Where and with how many ranks the jobs run. `left_out` maps what cannot be tested to the reason."""

    ranks: int = _CPU_RANKS
    variables: Mapping[str, str] = field(default_factory=_ON_THE_CPU.copy)
    where: str = "the CPU"
    backend: str = "gloo"
    shares_a_gpu: bool = False
    left_out: Mapping[str, str] = field(default_factory=dict)

    def with_one_rank(self, reason: str) -> "Layout":
        return replace(self, ranks=1, shares_a_gpu=False, left_out={"several ranks": reason, **self.left_out})


def select_devices(
    inventory: Inventory, uuids: Sequence[str], runtime: str, environ: Mapping[str, str]
) -> Selection:
    """Selects the idle GPUs, or else the CPU.

    `uuids` are those of the inventory's GPUs. There are none if a GPU is lost, as CUDA may then not start.
    """
    if inventory.kind == "cpu":
        # Nothing is hidden: if the framework finds a GPU anyway, the device check has missed one.
        return Selection(_ON_THE_CPU, others=inventory.unread) if inventory.unread else Selection({})
    if not inventory.has_gpus:
        return Selection(_ON_THE_CPU, others=f"the doctor has no jobs for a {DEVICE_NOUNS[inventory.kind]}")
    if RUNTIMES[runtime].forces_cpu(environ):
        return Selection(
            _ON_THE_CPU, others="an environment variable such as JAX_PLATFORMS keeps the framework on the CPU"
        )
    if inventory.kind == "amd":
        return Selection({}, None)
    if not uuids:
        return Selection(_ON_THE_CPU, others="no GPU is usable; see the device check")
    # Reuse the user's own entries, which cannot name a GPU that the scheduler has not granted.
    entries = environ[CUDA_MASK].split(",") if CUDA_MASK in environ else uuids
    idle = {
        entry.strip(): unit for entry, unit in zip(entries, inventory.units, strict=False) if _is_idle(unit)
    }
    # CUDA shows a process only one MIG instance.
    most = 1 if any(uuid.startswith("MIG-") for uuid in uuids) else _MOST_GPUS
    rest = {
        "in use or unavailable": [unit for unit in inventory.units if not _is_idle(unit)],
        f"not needed; {CUDA_MASK} chooses which are tested": list(idle.values())[most:],
    }
    others = "; ".join(
        f"{_named(units)} {'is' if len(units) == 1 else 'are'} {why}" for why, units in rest.items() if units
    )
    variables = {CUDA_MASK: ",".join(list(idle)[:most])} if idle else _ON_THE_CPU
    return Selection(variables, tuple(idle.values())[:most], others)


def choose_layout(selection: Selection, supports_gpus: bool, seen: int) -> Layout:
    """Returns the jobs' layout, given how many of the selected GPUs the framework has `seen`."""
    if selection.gpus == ():
        missed = "the framework sees GPUs that rankrun cannot read" if seen else selection.others
        return Layout(left_out={"accelerators": missed} if missed else {})
    if not seen:
        reason = (
            "the framework sees no GPU" if supports_gpus else "they need a build of torch or JAX for GPUs"
        )
        return Layout(left_out={"accelerators": reason})
    count, gpus = min(seen, _MOST_GPUS), selection.gpus or ()
    where = _named(gpus[:count]) if gpus else counted(count, "GPU")
    left_out = {"other GPUs": selection.others} if selection.others else {}
    layout = Layout(count, selection.variables, where, "nccl", left_out=left_out)
    if count > 1:
        return layout
    if any(unit.exclusive for unit in gpus):
        return layout.with_one_rank("the GPU serves one process at a time")
    return replace(layout, ranks=2, shares_a_gpu=True)


def _named(units: Sequence[Accelerator]) -> str:
    return name_ranks((unit.index for unit in units), "GPU")


def _is_idle(unit: Accelerator) -> bool:
    used = (unit.total_bytes or 0) - (unit.free_bytes or 0)
    return not unit.holders and not unit.fault and used < _IN_USE_BYTES
