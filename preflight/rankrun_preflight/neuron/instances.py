"""The Neuron instance families, and how many cores each instance has."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    physical_cores: int  # on one device
    device_gib: int
    default_core_size: int = 1


FAMILIES = {
    "inf2": Family(2, 32),
    "trn1": Family(2, 32),
    "trn2": Family(8, 96, default_core_size=2),
    "trn3": Family(8, 144, default_core_size=2),
}
DEVICE_COUNTS = {
    ("inf2", "xlarge"): 1,
    ("inf2", "8xlarge"): 1,
    ("inf2", "24xlarge"): 6,
    ("inf2", "48xlarge"): 12,
    ("trn1", "2xlarge"): 1,
    ("trn1", "32xlarge"): 16,
    ("trn2", "3xlarge"): 1,
    ("trn2", "48xlarge"): 16,
}


def family_of(name: str) -> str:
    """Of a name such as "ml.trn1n.32xlarge", "Trn1" or "Trainium1"; empty if it is no known family's."""
    short = name.lower().replace("trainium", "trn").replace("inferentia", "inf")
    match = re.search(r"\b(?:inf|trn)\d(?!\d)", short)
    return match[0] if match and match[0] in FAMILIES else ""


def cores_of(instance_type: str, logical_core_size: int) -> int | None:
    family = family_of(instance_type)
    devices = DEVICE_COUNTS.get((family, instance_type.strip().lower().rpartition(".")[2]))
    return devices and devices * FAMILIES[family].physical_cores // logical_core_size
