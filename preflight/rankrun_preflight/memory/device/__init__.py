"""The memory of one core: by its name, or from this host."""

from collections.abc import Mapping
from pathlib import Path

from .core import GIB, Device
from .named import UnknownDeviceError, device_named
from .table import Kind

__all__ = ["GIB", "Device", "Kind", "UnknownDeviceError", "device_found", "device_named"]


def device_found(environ: Mapping[str, str], ranks_on_host: int, root: Path = Path("/")) -> Device | None:
    """None if the host has an accelerator that we cannot read: its RAM would be the wrong measure."""
    # The readers are slow to import, and an answer by name needs none of them.
    from .found import read_device

    return read_device(environ, ranks_on_host, root)
