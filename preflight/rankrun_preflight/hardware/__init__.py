"""Reads a host's accelerators and limits, without initialising any device.

`inventory` asks the readers `nvidia`, `amd`, `tpu` and `neuron`, which return the types in `facts`. `specs`
and `neuron_specs` are tables. Names are exported lazily, so that using a table imports no reader.
"""

from typing import TYPE_CHECKING

from rankrun_preflight.exports import lazy_exports

if TYPE_CHECKING:
    from rankrun_preflight.hardware.facts import (
        CUDA_MASK,
        HIP_MASK,
        NOUNS,
        ROCR_MASK,
        Accelerator,
        Holder,
        Inventory,
        counted,
        granted_gpus,
    )
    from rankrun_preflight.hardware.inventory import has_new_holder, take_inventory
    from rankrun_preflight.hardware.kernel import accelerators_present, other_node, text_of
    from rankrun_preflight.hardware.limits import Limits, raise_soft_limits, read_limits
    from rankrun_preflight.hardware.neuron import visible_cores
    from rankrun_preflight.hardware.neuron_specs import Layout
    from rankrun_preflight.hardware.nvidia import visible_gpus
    from rankrun_preflight.hardware.specs import CHIPS
    from rankrun_preflight.hardware.tpu import OWNERS_PER_CHIP
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "facts": (
                "Accelerator",
                "CUDA_MASK",
                "HIP_MASK",
                "Holder",
                "Inventory",
                "NOUNS",
                "ROCR_MASK",
                "counted",
                "granted_gpus",
            ),
            "inventory": ("has_new_holder", "take_inventory"),
            "kernel": ("accelerators_present", "other_node", "text_of"),
            "limits": ("Limits", "raise_soft_limits", "read_limits"),
            "neuron": ("visible_cores",),
            "neuron_specs": ("Layout",),
            "nvidia": ("visible_gpus",),
            "specs": ("CHIPS",),
            "tpu": ("OWNERS_PER_CHIP",),
        },
    )

__all__ = [
    "CHIPS",
    "CUDA_MASK",
    "HIP_MASK",
    "NOUNS",
    "OWNERS_PER_CHIP",
    "ROCR_MASK",
    "Accelerator",
    "Holder",
    "Inventory",
    "Layout",
    "Limits",
    "accelerators_present",
    "counted",
    "granted_gpus",
    "has_new_holder",
    "other_node",
    "raise_soft_limits",
    "read_limits",
    "take_inventory",
    "text_of",
    "visible_cores",
    "visible_gpus",
]
