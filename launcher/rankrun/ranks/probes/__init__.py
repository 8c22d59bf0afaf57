"""The helpers that import the job's framework, so that the launcher never has to.

Each framework has a module here that follows `Framework`. Only the sidecar imports those.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from rankrun_preflight.reachability.probe import Stage

# The variable that gives a trial rank the lowest rank of its node, and the number of ranks there.
NODE_RANKS = "RANKRUN_PROBE_NODE_RANKS"

Progress = Callable[[Stage, str], None]


class Unprobeable(Exception):
    """The probe cannot run here, which says nothing about the job."""


@dataclass(frozen=True)
class Trial:
    """What one rank found: whether its sum was right, among how many processes, and whether on the CPU."""

    right: bool
    world: int
    on_cpu: bool


class Framework(Protocol):
    def check_usable(self) -> None:
        """Raises `Unprobeable`. It must not open a device, since the sidecar forks afterwards."""

    def probe(self, traits: Collection[str], progress: Progress) -> Trial:
        """Sums across all ranks, as the one that the environment describes."""

    def release(self) -> None:
        """Gives the devices back as a job that ends would, after a probe that all its ranks have finished."""

    def serve_store(self, port: int) -> tuple[object, int]:
        """Returns the store, to be kept alive, and its port."""
