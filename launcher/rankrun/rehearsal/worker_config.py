"""The settings that the runner passes to each worker. Workers import this module, so it stays light."""

import os
import signal
from dataclasses import dataclass

# On this signal a worker records its current line and exits.
STOP_SIGNAL = signal.SIGRTMIN + 5
# Up to this world size every rank is rehearsed. In a larger job, the first and the last always are.
RUN_ALL_RANKS_UP_TO = 4


@dataclass(frozen=True)
class WorkerConfig:
    """The rank that a worker runs as, and the job around it.

    A rank is a process. It has one device in torch, and one host's devices in JAX. `device` is the name that
    the user gave, such as v6e-16, and `chip` is the name in the memory check's table. All workers share
    `directory`, which is removed after the rehearsal.
    """

    rank: int
    world_size: int
    ranks_per_host: int
    device_count: int  # in the whole job
    device: str
    chip: str
    kind: str  # cpu, gpu, tpu or neuron
    usable_bytes: int
    steps: int
    allows_network: bool
    directory: str

    @property
    def local_rank(self) -> int:
        return self.rank % self.ranks_per_host

    @property
    def stack_path(self) -> str:
        """Where faulthandler dumps the stack on `STOP_SIGNAL`, even if the worker is stuck in native code."""
        return os.path.join(self.directory, f"{self.rank}.stack")

    def trace_path(self, rank: int) -> str:
        return os.path.join(self.directory, f"{rank}.trace")
