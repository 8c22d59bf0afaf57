"""Which accelerators a host shows in /dev and on its PCI bus, whether or not we can read them."""

from pathlib import Path

NODES = {
    "dev/nvidia[0-9]*": "nvidia",
    "dev/dxg": "nvidia",  # WSL
    "dev/kfd": "amd",
    "dev/neuron[0-9]*": "neuron",
    "dev/accel[0-9]*": "tpu",
}
GOOGLE_VENDOR = "0x1ae0"
# Google's network and disk controllers share the vendor, so the device id decides.
TPU_DEVICES = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def accelerators_present(root: Path = Path("/")) -> set[str]:
    kinds = {kind for pattern, kind in NODES.items() if any(root.glob(pattern))}
    if any(map(_is_tpu, root.glob("sys/bus/pci/devices/*"))):
        kinds.add("tpu")
    return kinds


def _is_tpu(function: Path) -> bool:
    try:
        vendor = (function / "vendor").read_text().strip()
        return vendor == GOOGLE_VENDOR and (function / "device").read_text().strip() in TPU_DEVICES
    except OSError:
        return False
