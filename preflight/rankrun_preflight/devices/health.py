"""Faults that a host's GPUs and InfiniBand ports report. A job may run despite any, so all are warnings."""

from collections.abc import Callable, Iterator, Sequence

from rankrun_preflight.findings import Finding
from rankrun_preflight.hardware import Accelerator, GpuHealth, Inventory, Port, counted
from rankrun_preflight.ranksets import name_ranks

# The findings that blame a host's hardware, and not the job or the host's set-up.
HARDWARE_FAULTS = frozenset(
    {
        "gpu-lost",
        "gpu-ecc-errors",
        "gpu-remap-pending",
        "gpu-remap-failed",
        "gpu-throttled",
        "infiniband-down",
    }
)

_RESET = "reset it (nvidia-smi -r, as root) or reboot the host, or leave the host out of the job."


def gpu_findings(units: Sequence[Accelerator]) -> Iterator[Finding]:
    """The findings on the GPUs that the job would use."""

    def having(fault: Callable[[GpuHealth], object]) -> dict[int, GpuHealth]:
        return {unit.index: unit.health for unit in units if fault(unit.health)}

    if gpus := having(lambda health: health.remap_failed):
        message = (
            f"{name_ranks(gpus, 'GPU')} could not replace a faulty row of memory\n"
            "The faulty memory stays in use. Look for Xid 64 in dmesg."
        )
        yield Finding(
            "gpu-remap-failed", "warning", message, "leave the host out, and have the GPU replaced."
        )
    if gpus := having(lambda health: health.ecc_errors):
        errors = counted(sum(health.ecc_errors for health in gpus.values()), "uncorrectable ECC error")
        message = (
            f"{name_ranks(gpus, 'GPU')} had {errors} since the driver was loaded\n"
            "Such an error kills the process that meets it. Look for Xid 48, 94 or 95 in dmesg."
        )
        yield Finding("gpu-ecc-errors", "warning", message, _RESET)
    if gpus := having(lambda health: health.repair_pending):
        message = (
            f"faulty memory of {name_ranks(gpus, 'GPU')} is waiting to be replaced\n"
            "A row remapping or a page retirement is pending, and takes effect only at a reset."
        )
        yield Finding("gpu-remap-pending", "warning", message, _RESET)
    if gpus := having(lambda health: health.slowdowns):
        causes = " and ".join(dict.fromkeys(cause for health in gpus.values() for cause in health.slowdowns))
        message = (
            f"the hardware is throttling {name_ranks(gpus, 'GPU')}, because of {causes}\n"
            "That cuts the clocks by half or more, and the other ranks wait for the slowest."
        )
        fix = "check the host's cooling and power supply, or leave it out of the job."
        yield Finding("gpu-throttled", "warning", message, fix)


def port_findings(inventory: Inventory) -> Iterator[Finding]:
    """The findings on inactive ports that NCCL would use.

    Many hosts have ports without a cable, so it takes a sign that a port is meant to work. The symmetry check
    compares the number of active ports between hosts.
    """
    if inventory.settings.rdma_off:
        return
    allowed = [port for port in inventory.ports if port.is_allowed]
    inactive = [port for port in allowed if not port.is_active]
    working = len(allowed) - len(inactive)
    result = (
        f"NCCL is left with {counted(working, 'active port') if working else 'TCP sockets'} on this host."
    )
    if down := [port for port in inactive if port.was_used and port.state == "DOWN"]:
        fix = (
            "check the cable and the switch port (ibstat shows the state), or leave the host out of the job."
        )
        yield Finding("infiniband-down", "warning", f"{_subject(down)} gone down\n{result}", fix)

    def is_expected(port: Port) -> bool:
        # A port in any other state than DOWN has a link, and waits for the subnet manager.
        return port.is_named or (port.is_infiniband and (port.state != "DOWN" or not working))

    if unready := [port for port in inactive if is_expected(port) and port not in down]:
        lines = [f"{_subject(unready)} not become active", *map(_describe, unready), result]
        fix = (
            "check the cable and the subnet manager (ibstat shows the state). "
            "If a port is not meant for the job, exclude it with NCCL_IB_HCA."
        )
        yield Finding("infiniband-inactive", "warning", "\n".join(lines), fix)


def _subject(ports: Sequence[Port]) -> str:
    kind = "InfiniBand" if any(port.is_infiniband for port in ports) else "RoCE"
    names = ", ".join(port.name for port in ports)
    return f"the {kind} port {names} has" if len(ports) == 1 else f"the {kind} ports {names} have"


def _describe(port: Port) -> str:
    physical = f", physical state {port.physical_state}" if port.physical_state else ""
    return f"{port.name}: state {port.state}{physical}{'; NCCL_IB_HCA names it' if port.is_named else ''}"
