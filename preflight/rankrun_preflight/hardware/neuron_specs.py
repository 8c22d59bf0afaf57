"""The Neuron instance families, their NeuronCores, and how neuronx-distributed arranges ranks on them."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    physical_cores: int  # on one device
    device_gib: int
    default_core_size: int = 1


NEURON_FAMILIES = {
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


def neuron_family_of(name: str) -> str:
    """The family in a name such as "ml.trn1n.32xlarge", "Trn1" or "Trainium1"; empty if it is unknown."""
    short = name.lower().replace("trainium", "trn").replace("inferentia", "inf")
    match = re.search(r"\b(?:inf|trn)\d(?!\d)", short)
    return match[0] if match and match[0] in NEURON_FAMILIES else ""


def neuron_cores_of(instance_type: str, logical_core_size: int) -> int | None:
    """The logical NeuronCores of an instance type; None if it is unknown."""
    family = neuron_family_of(instance_type)
    devices = DEVICE_COUNTS.get((family, instance_type.strip().lower().rpartition(".")[2]))
    return devices and devices * NEURON_FAMILIES[family].physical_cores // logical_core_size


# A rank's position in the process groups that neuronx-distributed forms.

# neuronx-distributed treats Inferentia2 as Trainium1.
_STRIDED_FAMILIES = ("trn1", "inf2")
# The rows of a trn2 host in the order that TP groups take them: the outer two, then the inner two.
_ROW_ORDER = (0, 3, 1, 2)


@dataclass(frozen=True)
class ParallelRanks:
    """A rank's index along each parallel axis."""

    tp: int
    pp: int
    dp: int
    cp: int = 0

    def __str__(self) -> str:
        return f"tp {self.tp}, pp {self.pp}, dp {self.dp}" + (f", cp {self.cp}" if self.cp else "")


@dataclass(frozen=True)
class NeuronLayout:
    """A job's parallel degrees, and the Neuron hosts that it runs on."""

    world_size: int
    local_size: int
    tp: int = 1
    pp: int = 1
    cp: int = 1
    family: str = ""
    logical_core_size: int = 1

    def place_of(self, rank: int) -> ParallelRanks | None:
        """The rank's indexes. None if the degrees do not divide the world size, or cannot be arranged."""
        if min(self.local_size, self.tp, self.pp, self.cp) < 1 or not 0 <= rank < self.world_size:
            return None
        dp, left_over = divmod(self.world_size, self.tp * self.pp * self.cp)
        if left_over:
            return None
        if self.family in _STRIDED_FAMILIES and self.tp == 4:
            slot = self._strided_slot(rank, dp)
        elif self._is_folded():
            slot = self._folded_slot(rank)
        else:
            slot = rank
        if slot is None:
            return None
        # Slots count through tp first, then cp, dp and pp.
        group, tp_rank = divmod(slot, self.tp)
        replica, cp_rank = divmod(group, self.cp)
        pp_rank, dp_rank = divmod(replica, dp)
        return ParallelRanks(tp_rank, pp_rank, dp_rank, cp_rank)

    def _strided_slot(self, rank: int, dp: int) -> int | None:
        """The rank's slot where a TP group takes one rank from each quarter of a host."""
        stride = self.local_size // self.tp
        if not stride or dp % stride or self.cp > 1:
            return None
        offset = rank % (stride * self.tp)
        member, group = divmod(offset, stride)
        return rank - offset + group * self.tp + member

    def _is_folded(self) -> bool:
        """Whether a group is half a trn2 host, whose consecutive halves are not wired to each other."""
        if self.family != "trn2":
            return False
        if self.logical_core_size == 2:
            return self.tp == 32 and self.world_size >= 64
        return self.logical_core_size == 1 and self.tp == 64

    def _folded_slot(self, rank: int) -> int | None:
        if self.local_size not in (self.tp, 2 * self.tp) or self.world_size % self.local_size:
            return None
        width = self.local_size // len(_ROW_ORDER)
        row = rank % self.local_size // width
        return rank + (_ROW_ORDER.index(row) - row) * width
