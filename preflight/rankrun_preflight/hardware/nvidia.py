"""The NVIDIA GPUs that a job would see: those that NVML reports, in CUDA's order and filtered by its mask.

Reading them creates no CUDA context.
"""

import os
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from rankrun_preflight.hardware.facts import (
    CUDA_MASK,
    END_OF_MASK,
    Accelerator,
    GpuHealth,
    Inventory,
    Problem,
    counted,
)
from rankrun_preflight.hardware.kernel import host_holder, nodes_present

LIBRARY = "libnvidia-ml.so.1"
NOT_SUPPORTED, NO_PERMISSION, NO_DRIVER, NO_LIBRARY, GPU_IS_LOST, VERSION_MISMATCH = 3, 4, 9, 12, 15, 18
UNKNOWN_ERROR = 999
PROHIBITED_MODE, EXCLUSIVE_MODE = 2, 3
UNCORRECTED_ERRORS, SINCE_DRIVER_LOAD = 1, 0
# The reasons for lower clocks that are faults. The others, such as an idle GPU or a power cap, are normal.
HARDWARE_SLOWDOWN = 0x08
SLOWDOWN_CAUSES = {0x40: "overheating", 0x80: "the power supply's brake signal"}
_CLOCK_CHANGE_SECONDS = 0.05


@dataclass(frozen=True)
class Gpu:
    """A whole GPU, or one MIG instance of it. Its memory is 0 if NVML does not report it."""

    name: str
    uuid: str
    total_bytes: int
    free_bytes: int
    pci_bus_id: str  # as sysfs spells it: 0000:3b:00.0
    instances: tuple["Gpu", ...] = ()
    compute_mode: int = 0
    pids: tuple[int, ...] = ()
    lost: bool = False
    health: GpuHealth = field(default_factory=GpuHealth)


class NvmlError(Exception):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


def read_cards() -> list[Gpu]:
    """All the GPUs that CUDA numbers. Any error is raised, since a gap would shift the later indexes."""
    try:
        import pynvml
    except ImportError as error:
        raise NvmlError("nvidia-ml-py is not installed", NO_LIBRARY) from error
    try:
        pynvml.nvmlInit()
        try:
            cards = [_read_card(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
            return [card for card in cards if card]
        finally:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise NvmlError(f"NVML answered: {error}", _code(error)) from error


def _read_card(nvml: Any, index: int) -> Gpu | None:
    """One GPU; None if this process may not use it. NVML counts such GPUs, and CUDA does not."""
    handle = None
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        # NVML pads the PCI domain to eight digits, sysfs to four.
        domain, _, address = _text(nvml.nvmlDeviceGetPciInfo(handle).busId).lower().partition(":")
        bus_id = f"{domain.lstrip('0').zfill(4)}:{address}"
        health = _read_health(nvml, handle)  # MIG instances report none, but share their card's faults
        instances = tuple(_read_gpu(nvml, each, bus_id, health) for each in _mig_handles(nvml, handle))
        return replace(_read_gpu(nvml, handle, bus_id, health), instances=instances)
    except nvml.NVMLError as error:
        if handle is None and _code(error) == NO_PERMISSION:
            return None
        # A GPU that has fallen off the bus often has no handle, and gives only UNKNOWN_ERROR.
        if _code(error) != GPU_IS_LOST and not (handle is None and _code(error) == UNKNOWN_ERROR):
            raise
        return Gpu("", f"lost-{index}", 0, 0, "", lost=True)


def _read_gpu(nvml: Any, handle: object, bus_id: str, health: GpuHealth) -> Gpu:
    name, uuid = _text(nvml.nvmlDeviceGetName(handle)), _text(nvml.nvmlDeviceGetUUID(handle))
    gpu = Gpu(name, uuid, 0, 0, bus_id, health=health)
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        gpu = replace(gpu, total_bytes=memory.total, free_bytes=memory.free)
    except nvml.NVMLError as error:
        # A GPU that shares the host's memory, or a MIG GPU seen from a container.
        if _code(error) not in (NOT_SUPPORTED, NO_PERMISSION):
            raise
    with suppress(nvml.NVMLError):
        gpu = replace(gpu, compute_mode=nvml.nvmlDeviceGetComputeMode(handle))
    with suppress(nvml.NVMLError):  # older drivers lack the call
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        gpu = replace(gpu, pids=tuple(dict.fromkeys(process.pid for process in processes)))
    return gpu


def _read_health(nvml: Any, card: object) -> GpuHealth:
    def ask(function: str, *arguments: int) -> Any:
        """The answer, or None. Most GPUs lack some of these, and so do older drivers and bindings."""
        with suppress(nvml.NVMLError, AttributeError):
            return getattr(nvml, f"nvmlDeviceGet{function}")(card, *arguments)
        return None

    def clock_reasons() -> int:
        reasons = ask("CurrentClocksEventReasons")  # drivers before 535 have only the other name
        return int((ask("CurrentClocksThrottleReasons") if reasons is None else reasons) or 0)

    # GPUs before Ampere retire pages, and later ones remap rows.
    _, _, is_pending, has_failed = ask("RemappedRows") or (0, 0, ask("RetiredPagesPendingStatus"), False)
    reasons = clock_reasons()
    slowdowns = tuple(cause for bit, cause in SLOWDOWN_CAUSES.items() if reasons & bit)
    if reasons & HARDWARE_SLOWDOWN and not slowdowns:  # it also shows for a moment while the clocks change
        time.sleep(_CLOCK_CHANGE_SECONDS)
        slowdowns = ("heat or power draw",) if clock_reasons() & HARDWARE_SLOWDOWN else ()
    ecc_errors = ask("TotalEccErrors", UNCORRECTED_ERRORS, SINCE_DRIVER_LOAD) or 0
    return GpuHealth(ecc_errors, bool(is_pending), bool(has_failed), slowdowns)


def _mig_handles(nvml: Any, card: object) -> list[object]:
    handles = []
    with suppress(nvml.NVMLError):  # a GPU without MIG
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(nvml.NVMLError):  # an empty slot
                handles.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot))
    return handles


def _code(error: Exception) -> int | None:
    return getattr(error, "value", None)


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


# The GPUs as CUDA would show them to a job.

ORDER = "CUDA_DEVICE_ORDER"
# Without persistence mode, a healthy driver takes a second or two for each GPU.
DEADLINE = 30.0
_MAKER = re.compile(r"^(?:(?:NVIDIA|Tesla|GeForce) )+")
_BOARD = re.compile(r"[- ](?:SXM\d?|PCIE|\d+GB|HBM\de?)\b", re.IGNORECASE)


def visible_gpus(environ: Mapping[str, str]) -> list[Gpu]:
    """The GPUs that a process with this environment would see, in CUDA's order; none if NVML cannot say."""
    try:
        cards = _in_cuda_order(_read_in_time(), environ)
    except NvmlError:
        return []
    return [] if any(card.lost for card in cards) else _apply_mask(cards, environ)[0]


def in_bus_order(environ: Mapping[str, str]) -> bool:
    return environ.get(ORDER) == "PCI_BUS_ID"


def all_hidden(environ: Mapping[str, str]) -> bool:
    """Whether the mask hides all GPUs, whichever the host has."""
    return CUDA_MASK in environ and not re.match(r"\s*(\+?\d|GPU-|MIG-)", environ[CUDA_MASK])


def turned_off(environ: Mapping[str, str]) -> bool:
    """Whether the mask hides all GPUs on purpose, and not by a typo."""
    return CUDA_MASK in environ and bool(END_OF_MASK.fullmatch(environ[CUDA_MASK]))


def read_nvidia(environ: Mapping[str, str], root: Path) -> Inventory | None:
    has_nodes = "nvidia" in nodes_present(root)
    if turned_off(environ) or not (has_nodes or _has_library()):
        return None
    try:
        cards = _in_cuda_order(_read_in_time(), environ)
    except NvmlError as error:
        if error.code == VERSION_MISMATCH:
            return Inventory("nvidia", problems=(_mismatch(environ),), unread=str(error))
        absent = not has_nodes and error.code in (NO_DRIVER, NO_LIBRARY)
        return None if absent else Inventory("nvidia", unread=str(error))
    if not cards:
        return Inventory("nvidia", unread="NVML lists no GPU") if has_nodes else None
    if "MIG-GPU-" in environ.get(CUDA_MASK, ""):
        return Inventory("nvidia", unread=f"{CUDA_MASK} names MIG instances in their old form")
    gpus, problem = _apply_mask(cards, environ)
    # NVML's numbers are the ones that nvidia-smi shows.
    by_bus = _in_cuda_order(cards, {ORDER: "PCI_BUS_ID"})
    numbers = {gpu.uuid: number for number, card in enumerate(by_bus) for gpu in (card, *card.instances)}
    units = tuple(_unit(gpu, numbers[gpu.uuid], environ, root) for gpu in gpus)
    lost = any(card.lost for card in cards)
    alike = len({card.name for card in cards if not card.lost}) <= 1
    # A script may give each rank a MIG instance of its own, and CUDA may number around a lost GPU.
    exact = not any(card.instances for card in cards) and not (lost and CUDA_MASK in environ)
    by_index = CUDA_MASK in environ and not environ[CUDA_MASK].lstrip().startswith("GPU-")
    return Inventory(
        "nvidia",
        next((unit.name for unit in units if unit.name), ""),
        len(units),
        units=units,
        problems=(problem,) if problem else (),
        masked=CUDA_MASK in environ,
        exact=exact and (alike or in_bus_order(environ) or not by_index),
        order_known=False,  # the script chooses its GPU
    )


def _has_library() -> bool:
    """Whether NVML loads. On a host without the driver, this is much quicker than importing pynvml."""
    if "pynvml" in sys.modules:
        return True
    import ctypes

    try:
        ctypes.CDLL(LIBRARY)
    except OSError:
        return False
    return True


def _read_in_time() -> list[Gpu]:
    """Reads the GPUs in a thread, which can be abandoned if a hung driver blocks NVML for ever."""
    # This imports concurrent.futures and logging, which a host without GPUs need not wait for.
    from rankrun_preflight.threads import DeadlineError, run_with_deadline

    try:
        return run_with_deadline(read_cards, DEADLINE)
    except DeadlineError:
        raise NvmlError(f"NVML did not answer within {DEADLINE:.0f} s") from None


def _mismatch(environ: Mapping[str, str]) -> Problem:
    same_library = all(environ.get(n) == os.environ.get(n) for n in ("LD_LIBRARY_PATH", "LD_PRELOAD"))
    message = (
        "the NVIDIA library and the loaded driver are of different versions\n"
        "This follows a driver upgrade without a reboot. NCCL cannot start; CUDA alone sometimes can."
    )
    return Problem("driver-mismatch", message, certain=same_library)


def _in_cuda_order(cards: list[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    if any(card.lost for card in cards):
        return cards  # a lost GPU has no address or size to sort by
    cards = sorted(cards, key=lambda card: card.pci_bus_id)
    # CUDA puts the fastest GPU first, by an unpublished rule. Memory size stands in for speed.
    return cards if in_bus_order(environ) else sorted(cards, key=lambda card: -card.total_bytes)


def _apply_mask(cards: list[Gpu], environ: Mapping[str, str]) -> tuple[list[Gpu], Problem | None]:
    chosen, fault = _chosen_by(environ[CUDA_MASK], cards) if CUDA_MASK in environ else (cards, "")
    gpus = [gpu.instances[0] if gpu.instances else gpu for gpu in chosen]
    if not fault:
        return gpus, None
    left = counted(len(gpus), "GPU") if gpus else "no GPU"
    message = f"{CUDA_MASK} {fault}\nThe host has {counted(len(cards), 'GPU')}, and this mask leaves {left}."
    return gpus, Problem("device-mask-invalid", message, certain=True, sound_entries=len(gpus))


def _chosen_by(mask: str, cards: list[Gpu]) -> tuple[list[Gpu], str]:
    chosen: list[Gpu] = []
    entries = mask.rstrip(", ").split(",")
    for entry in map(str.strip, entries):
        gpu = _named_by(entry, cards)
        if gpu is None:
            on_purpose = END_OF_MASK.fullmatch(entry) and (entry or len(entries) == 1)
            return chosen, "" if on_purpose else f"names {entry[:48]!r}, which is not a GPU of this host"
        if gpu in chosen:
            return [], f"names GPU {entry[:48]} twice"
        chosen.append(gpu)
    return chosen, ""


def _named_by(entry: str, cards: list[Gpu]) -> Gpu | None:
    if digits := re.match(r"\+?0*(\d{1,9})", entry):
        index = int(digits[1])
        return cards[index] if index < len(cards) else None
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    gpus = [gpu for card in cards for gpu in (card, *card.instances)]
    matches = [gpu for gpu in gpus if gpu.uuid.lower().startswith(entry.lower())]
    return matches[0] if len(matches) == 1 else None


def _unit(gpu: Gpu, number: int, environ: Mapping[str, str], root: Path) -> Accelerator:
    holders = tuple(host_holder(pid, "/dev/nvidia", environ, root) for pid in gpu.pids)
    # An MPS server holds an exclusive GPU in order to share it among its clients.
    shared_out = any("nvidia-cuda-mps" in holder.command for holder in holders)
    return Accelerator(
        number,
        _BOARD.sub("", _MAKER.sub("", gpu.name)),
        gpu.total_bytes or None,
        gpu.free_bytes if gpu.total_bytes else None,
        holders,
        exclusive=gpu.compute_mode == EXCLUSIVE_MODE and not shared_out,
        fault=_fault(gpu),
        health=gpu.health,
    )


def _fault(gpu: Gpu) -> Literal["", "lost", "prohibited"]:
    if gpu.lost:
        return "lost"
    return "prohibited" if gpu.compute_mode == PROHIBITED_MODE else ""
