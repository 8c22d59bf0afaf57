"""Reads a host's accelerators and limits, without initialising any device.

`inventory` asks the readers `nvidia`, `amd`, `tpu`, `neuron` and `infiniband`, which return the types in
`facts`. `specs` and `neuron_specs` are tables. Names are exported lazily, so that using a table imports no
reader.
"""

from typing import TYPE_CHECKING

from rankrun_preflight.exports import lazy_exports

if TYPE_CHECKING:
    from rankrun_preflight.hardware.facts import (
        CUDA_MASK,
        DEVICE_NOUNS,
        HIP_MASK,
        ROCR_MASK,
        Accelerator,
        GpuHealth,
        Holder,
        Inventory,
        Port,
        Problem,
        byte_size,
        counted,
        granted_gpus,
    )
    from rankrun_preflight.hardware.infiniband import read_ports
    from rankrun_preflight.hardware.inventory import has_new_holder, take_inventory
    from rankrun_preflight.hardware.kernel import (
        accelerators_present,
        control_groups,
        number_in,
        text_of,
        unknown_device_node,
    )
    from rankrun_preflight.hardware.limits import Limits, raise_soft_limits, read_limits
    from rankrun_preflight.hardware.neuron import visible_cores
    from rankrun_preflight.hardware.neuron_specs import (
        NEURON_FAMILIES,
        NeuronLayout,
        neuron_cores_of,
        neuron_family_of,
    )
    from rankrun_preflight.hardware.nvidia import Gpu, visible_gpus
    from rankrun_preflight.hardware.specs import (
        CHIP_ALIASES,
        CHIPS,
        INSTANCES,
        NEURON,
        ROCM,
        DeviceKind,
        Runtime,
        runtime_of,
    )
    from rankrun_preflight.hardware.tpu import PROCESSES_PER_CHIP, TPU_LOCK_FILE
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "facts": (
                "Accelerator",
                "CUDA_MASK",
                "HIP_MASK",
                "GpuHealth",
                "Holder",
                "Port",
                "Inventory",
                "DEVICE_NOUNS",
                "Problem",
                "ROCR_MASK",
                "byte_size",
                "counted",
                "granted_gpus",
            ),
            "infiniband": ("read_ports",),
            "inventory": ("has_new_holder", "take_inventory"),
            "kernel": (
                "accelerators_present",
                "control_groups",
                "number_in",
                "unknown_device_node",
                "text_of",
            ),
            "limits": ("Limits", "raise_soft_limits", "read_limits"),
            "neuron": ("visible_cores",),
            "neuron_specs": ("NeuronLayout", "NEURON_FAMILIES", "neuron_cores_of", "neuron_family_of"),
            "nvidia": ("Gpu", "visible_gpus"),
            "specs": (
                "CHIPS",
                "CHIP_ALIASES",
                "DeviceKind",
                "INSTANCES",
                "NEURON",
                "ROCM",
                "Runtime",
                "runtime_of",
            ),
            "tpu": ("PROCESSES_PER_CHIP", "TPU_LOCK_FILE"),
        },
    )

__all__ = [
    "CHIPS",
    "CHIP_ALIASES",
    "CUDA_MASK",
    "DEVICE_NOUNS",
    "HIP_MASK",
    "INSTANCES",
    "NEURON",
    "NEURON_FAMILIES",
    "PROCESSES_PER_CHIP",
    "ROCM",
    "ROCR_MASK",
    "TPU_LOCK_FILE",
    "Accelerator",
    "DeviceKind",
    "Gpu",
    "GpuHealth",
    "Holder",
    "Inventory",
    "Limits",
    "NeuronLayout",
    "Port",
    "Problem",
    "Runtime",
    "accelerators_present",
    "byte_size",
    "control_groups",
    "counted",
    "granted_gpus",
    "has_new_holder",
    "neuron_cores_of",
    "neuron_family_of",
    "number_in",
    "raise_soft_limits",
    "read_limits",
    "read_ports",
    "runtime_of",
    "take_inventory",
    "text_of",
    "unknown_device_node",
    "visible_cores",
    "visible_gpus",
]
