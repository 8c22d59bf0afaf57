"""Reads the host's InfiniBand and RoCE ports from sysfs, and which of them NCCL_IB_HCA chooses."""

from collections.abc import Mapping
from pathlib import Path

from rankrun_preflight.hardware.facts import Port
from rankrun_preflight.hardware.kernel import number_in, text_of

PORT_LIST = "NCCL_IB_HCA"


def read_ports(environ: Mapping[str, str], root: Path = Path("/")) -> tuple[Port, ...]:
    directories = sorted(root.glob("sys/class/infiniband/*/ports/*"))
    ports = (_read_port(directory, environ.get(PORT_LIST, "")) for directory in directories)
    return tuple(port for port in ports if port.state)


def _read_port(directory: Path, port_list: str) -> Port:
    device, number = directory.parents[1].name, directory.name
    # The files read "4: ACTIVE" and "5: LinkUp".
    state = text_of(directory / "state").rpartition(": ")[2]
    is_active = state == "ACTIVE"
    has_one_port = len(list(directory.parent.iterdir())) == 1
    entries = [entry.strip() for entry in port_list.removeprefix("^").removeprefix("=").split(",")]
    is_spelled_out = any(entry.split(":")[:2] == [device, number] for entry in entries)
    return Port(
        name=f"{device}:{number}",
        state=state,
        physical_state="" if is_active else text_of(directory / "phys_state").rpartition(": ")[2],
        is_infiniband=text_of(directory / "link_layer") == "InfiniBand",
        is_allowed=_is_allowed(device, number, entries, port_list),
        is_named=not port_list.startswith("^") and (is_spelled_out or (has_one_port and device in entries)),
        # A counter takes a round trip to the adapter's firmware, so it is read only where it matters.
        was_used=not is_active and bool(number_in(directory / "counters/port_rcv_data")),
    )


def _is_allowed(device: str, number: str, entries: list[str], port_list: str) -> bool:
    """NCCL's rule: entries are prefixes of names unless the list starts with "=", and "^" negates it."""
    is_exact = port_list.removeprefix("^").startswith("=")

    def matches(entry: str) -> bool:
        name, port, *_ = [*entry.split(":"), ""]
        return (device == name if is_exact else device.startswith(name)) and port in ("", number)

    listed = [entry for entry in entries if entry]
    return (not listed or any(map(matches, listed))) != port_list.startswith("^")
