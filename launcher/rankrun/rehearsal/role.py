"""Whom a rehearsed process plays."""

import os
import signal
from dataclasses import dataclass

# At which a rank says where it is, and ends.
STOP_SIGNAL = signal.SIGRTMIN + 5
# In a job of this many ranks all are rehearsed. In a larger one, the first and the last always are.
ALL_PLAY_UP_TO = 4


@dataclass(frozen=True)
class Role:
    """A rank is a process: one device in torch, and one host's devices in JAX.

    `device` is the name as the user gave it, such as v6e-16, and `chip` the name in the memory check's table.
    `folder` is shared by the whole rehearsal, and removed after it.
    """

    rank: int
    world_size: int
    ranks_per_host: int
    cores: int  # in the whole job
    device: str
    chip: str
    kind: str  # cpu, gpu, tpu or neuron
    usable_bytes: int
    steps: int
    allows_network: bool
    folder: str

    @property
    def local_rank(self) -> int:
        return self.rank % self.ranks_per_host

    @property
    def last_stack(self) -> str:
        """Written at `STOP_SIGNAL` even from within native code, where the rank cannot answer."""
        return os.path.join(self.folder, f"{self.rank}.stack")

    def journal_of(self, rank: int) -> str:
        return os.path.join(self.folder, f"{rank}.journal")
