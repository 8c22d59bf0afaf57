"""The HBM of each accelerator, its runtime's overhead, and the chips in cloud machine types.

Sizes are in GiB per device.
"""

from typing import Literal, NamedTuple

DeviceKind = Literal["cpu", "gpu", "tpu", "neuron"]


class Runtime(NamedTuple):
    """The memory that an accelerator's runtime takes for itself."""

    kind: DeviceKind
    fixed: float  # before any tensor
    group: float  # for each process group


# A context with cuBLAS is a round figure, higher on GPUs with more multiprocessors. NCCL's buffers grow
# with its channels: a group on NVLink A100s was measured at 0.53 to 0.67, and PCIe needs far fewer channels.
CUDA_PCIE = Runtime("gpu", 0.4, 0.2)
CUDA_NVLINK = Runtime("gpu", 0.6, 0.6)
# Measured on MI250X: about 1 with the first RCCL communicator, and 0.65 for each further one.
ROCM = Runtime("gpu", 0.4, 0.65)
# XLA's limit already leaves out what the runtime reserves, and collectives are part of the program.
XLA = Runtime("tpu", 0, 0)
# AWS documents 96 MiB of microcode per physical NeuronCore, and later chips pair them into logical ones. The
# figure for collectives is from one inf2 NeuronCore's allocation report, which showed 367 MiB.
NEURON = Runtime("neuron", 96 / 1024, 0.35)
NEURON_PAIRED = NEURON._replace(fixed=2 * NEURON.fixed)


class Chip(NamedTuple):
    runtime: Runtime
    usable: float  # the total in torch's OOM message, or XLA's limit
    most: float  # the most of any model sold under the name, with ECC off; if in doubt, the nominal size
    per_host: int = 8


CHIPS = {
    "t4": Chip(CUDA_PCIE, 14.56, 16),
    "v100": Chip(CUDA_NVLINK, 15.77, 32),
    "v100-16gb": Chip(CUDA_NVLINK, 15.77, 16),
    "v100-32gb": Chip(CUDA_NVLINK, 31.73, 32),
    "a10": Chip(CUDA_PCIE, 22.06, 24),
    "a10g": Chip(CUDA_PCIE, 22.06, 24),
    "a30": Chip(CUDA_PCIE, 23.5, 24),
    "a40": Chip(CUDA_PCIE, 44.34, 48),
    "l4": Chip(CUDA_PCIE, 22.03, 24),
    "l20": Chip(CUDA_PCIE, 44.39, 48),
    "l40": Chip(CUDA_PCIE, 44.39, 48),
    "l40s": Chip(CUDA_PCIE, 44.39, 48),
    "rtx3090": Chip(CUDA_PCIE, 23.56, 24, 1),
    "rtx4090": Chip(CUDA_PCIE, 23.52, 24, 1),
    "rtx5090": Chip(CUDA_PCIE, 31.36, 32, 1),
    "a5000": Chip(CUDA_PCIE, 23.56, 24, 4),
    "a6000": Chip(CUDA_PCIE, 47.4, 48, 4),
    "rtx6000-ada": Chip(CUDA_PCIE, 47.37, 48, 4),
    "rtxpro6000": Chip(CUDA_PCIE, 94.97, 96),
    "a100": Chip(CUDA_NVLINK, 39.4, 80),
    "a100-40gb": Chip(CUDA_NVLINK, 39.4, 40),
    "a100-80gb": Chip(CUDA_NVLINK, 79.2, 80),
    "a800": Chip(CUDA_NVLINK, 79.2, 80),
    "a800-40gb": Chip(CUDA_NVLINK, 39.4, 40),
    "h100": Chip(CUDA_NVLINK, 79.2, 79.7),
    "h100-80gb": Chip(CUDA_NVLINK, 79.2, 79.7),
    "h100-nvl": Chip(CUDA_NVLINK, 93.1, 94),
    "h100-96gb": Chip(CUDA_NVLINK, 95, 96),
    "h800": Chip(CUDA_NVLINK, 79.2, 79.7),
    "h20": Chip(CUDA_NVLINK, 95, 141),
    "h20-96gb": Chip(CUDA_NVLINK, 95, 95.6),
    "h20-141gb": Chip(CUDA_NVLINK, 139.8, 141),
    "h200": Chip(CUDA_NVLINK, 139.8, 141),
    "gh200": Chip(CUDA_NVLINK, 95, 144, 1),
    "gh200-96gb": Chip(CUDA_NVLINK, 95, 95.6, 1),
    "gh200-144gb": Chip(CUDA_NVLINK, 142, 144, 1),
    # The larger GPUs of a GB200 and a GB300 also go by the names B200 and B300.
    "b200": Chip(CUDA_NVLINK, 178.35, 186),
    "gb200": Chip(CUDA_NVLINK, 184.3, 186, 4),
    "b300": Chip(CUDA_NVLINK, 267.69, 288),
    "gb300": Chip(CUDA_NVLINK, 276.5, 288, 4),
    "mi100": Chip(ROCM, 31.98, 32),
    "mi210": Chip(ROCM, 63.98, 64),
    # Each half of these two cards is a device.
    "mi250": Chip(ROCM, 63.98, 64),
    "mi250x": Chip(ROCM, 63.98, 64),
    # The host shares this memory, and a kernel setting limits the GPU's part.
    "mi300a": Chip(ROCM, 96, 128, 4),
    "mi300x": Chip(ROCM, 191.69, 192),
    "mi325x": Chip(ROCM, 255.98, 256),
    "mi350x": Chip(ROCM, 287.98, 288),
    "mi355x": Chip(ROCM, 287.98, 288),
    "rx7900xtx": Chip(ROCM, 23.98, 24, 1),
    "v2": Chip(XLA, 7.48, 8),
    "v3": Chip(XLA, 15.48, 16),
    "v4": Chip(XLA, 30.75, 32, 4),
    "v5e": Chip(XLA, 15.75, 16),
    "v5p": Chip(XLA, 95.74, 96, 4),
    "v6e": Chip(XLA, 31.25, 32),
    "v7x": Chip(XLA, 94.75, 96),
    "inf2": Chip(NEURON, 16, 16, 24),
    "trn1": Chip(NEURON, 16, 16, 32),
    "trn2": Chip(NEURON_PAIRED, 24, 24, 64),
    "trn3": Chip(NEURON_PAIRED, 36, 36, 64),
}
CHIP_ALIASES = {
    "rtxa5000": "a5000",
    "rtxa6000": "a6000",
    "rtx6000ada": "rtx6000-ada",
    "rtxpro-6000": "rtxpro6000",
    "a800-80gb": "a800",
    "h800-80gb": "h800",
    "h100nvl": "h100-nvl",
    "h100-94gb": "h100-nvl",
    "h20-3e": "h20-141gb",
    "h200-141gb": "h200",
    "h200-nvl": "h200",
    # The driver names these two after the CPU's memory.
    "gh200-120gb": "gh200",
    "gh200-480gb": "gh200",
    "gh200-144g": "gh200-144gb",
    "rx-7900-xtx": "rx7900xtx",
    "7900-xtx": "rx7900xtx",
    "7900xtx": "rx7900xtx",
    "v5litepod": "v5e",
    "v5-lite": "v5e",
    "v6-lite": "v6e",
    "trillium": "v6e",
    "7x": "v7x",
    "ironwood": "v7x",
    "trn1n": "trn1",
    "trn2u": "trn2",
    "inferentia2": "inf2",
    "trainium": "trn1",
    "trainium1": "trn1",
    "trainium2": "trn2",
    "trainium3": "trn3",
}


def runtime_of(kind: DeviceKind, gib: float) -> Runtime:
    """The runtime of a device known only by its size, which tells PCIe GPUs from most with NVLink."""
    if kind == "gpu":
        return CUDA_NVLINK if gib > 48 else CUDA_PCIE
    if kind == "neuron":
        return NEURON_PAIRED if gib > 16 else NEURON
    return XLA


# The chip in each cloud machine type, and how many devices the machine has.

_ONE_GPU = {f"{size}xlarge": 1 for size in ("", 2, 4, 8, 16)}
_G5_SIZES = {**_ONE_GPU, "12xlarge": 4, "24xlarge": 4, "48xlarge": 8}


def _gpus(*counts: int) -> dict[str, int]:
    return {f"{count}g": count for count in counts}


def _tpus(*counts: int) -> dict[str, int]:
    return {f"{count}t": count for count in counts}


# Each family's chip, and the devices in each size. Neuron's are in neuron_specs.py.
_AWS: dict[str, tuple[str, dict[str, int]]] = {
    "p3": ("v100-16gb", {"2xlarge": 1, "8xlarge": 4, "16xlarge": 8}),
    "p3dn": ("v100-32gb", {"24xlarge": 8}),
    "p4d": ("a100-40gb", {"24xlarge": 8}),
    "p4de": ("a100-80gb", {"24xlarge": 8}),
    "p5": ("h100", {"4xlarge": 1, "48xlarge": 8}),
    "p5e": ("h200", {"48xlarge": 8}),
    "p5en": ("h200", {"48xlarge": 8}),
    "p6-b200": ("b200", {"48xlarge": 8}),
    "p6-b300": ("b300", {"48xlarge": 8}),
    "p6e-gb200": ("gb200", {"36xlarge": 4}),
    "g4dn": ("t4", {**_ONE_GPU, "12xlarge": 4, "metal": 8}),
    "g5": ("a10g", _G5_SIZES),
    "g6": ("l4", _G5_SIZES),
    "g6e": ("l40s", _G5_SIZES),
}
_GOOGLE: dict[str, tuple[str, dict[str, int]]] = {
    "a2-highgpu": ("a100-40gb", _gpus(1, 2, 4, 8)),
    "a2-megagpu": ("a100-40gb", _gpus(16)),
    "a2-ultragpu": ("a100-80gb", _gpus(1, 2, 4, 8)),
    "a3-highgpu": ("h100", _gpus(1, 2, 4, 8)),
    "a3-edgegpu": ("h100", _gpus(8)),
    "a3-megagpu": ("h100", _gpus(8)),
    "a3-ultragpu": ("h200", _gpus(8)),
    "a4-highgpu": ("b200", _gpus(8)),
    "a4x-highgpu": ("gb200", _gpus(4)),
    "g2-standard": ("l4", {"4": 1, "8": 1, "12": 1, "16": 1, "32": 1, "24": 2, "48": 4, "96": 8}),
    "g4-standard": ("rtxpro6000", {"48": 1, "96": 2, "192": 4, "384": 8}),
    "ct4p-hightpu": ("v4", _tpus(4)),
    "ct5lp-hightpu": ("v5e", _tpus(1, 4, 8)),
    "ct5p-hightpu": ("v5p", _tpus(4)),
    "ct6e-standard": ("v6e", _tpus(1, 4, 8)),
    "tpu7x-standard": ("v7x", {"4t": 8}),
}
_AZURE = {
    "nd40rs-v2": ("v100-32gb", 8),
    "nd96asr-v4": ("a100-40gb", 8),
    "nd96amsr-a100-v4": ("a100-80gb", 8),
    "nd96isr-h100-v5": ("h100", 8),
    "nd96isr-h200-v5": ("h200", 8),
    "nd96isr-mi300x-v5": ("mi300x", 8),
    "nd128isr-ndr-gb200-v6": ("gb200", 4),
    "nc24ads-a100-v4": ("a100-80gb", 1),
    "nc48ads-a100-v4": ("a100-80gb", 2),
    "nc96ads-a100-v4": ("a100-80gb", 4),
    "nc40ads-h100-v5": ("h100-nvl", 1),
    "nc80adis-h100-v5": ("h100-nvl", 2),
}

# A family without a size stands for its chip alone, with a count of 0.
INSTANCES: dict[str, tuple[str, int]] = {
    **{family: (chip, 0) for family, (chip, _) in (_AWS | _GOOGLE).items()},
    "ct4p": ("v4", 0),
    "ct5lp": ("v5e", 0),
    "ct5p": ("v5p", 0),
    "ct6e": ("v6e", 0),
    **{f"{name}.{size}": (chip, n) for name, (chip, sizes) in _AWS.items() for size, n in sizes.items()},
    **{f"{name}-{size}": (chip, n) for name, (chip, sizes) in _GOOGLE.items() for size, n in sizes.items()},
    **_AZURE,
}
