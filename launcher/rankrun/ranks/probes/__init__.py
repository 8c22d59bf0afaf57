"""The probe, a test collective among all ranks before the job starts, and torch's store.

Both need the job's framework, so they run in a child process, the probe server, and the launcher never
imports it. Each framework has a module here that implements `Framework`, and only the probe server imports
those.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from rankrun_preflight.reachability import ProbeStage

# This environment variable gives a probe rank the lowest rank of its node, and the number of ranks there.
NODE_RANKS = "RANKRUN_PROBE_NODE_RANKS"
# These errors come from how the probe picks its GPU, which the script may do differently.
GPU_CHOICE_ERRORS = ("Duplicate GPU", "using the same GPU", "out of memory", "busy or unavailable")

Progress = Callable[[ProbeStage, str], None]


class CannotProbeError(Exception):
    """The probe cannot run here, which says nothing about the job."""


@dataclass(frozen=True)
class ProbeResult:
    """What one rank found: whether its sum was correct, the world size, and whether it ran on the CPU."""

    is_correct: bool
    world: int
    on_cpu: bool


class Framework(Protocol):
    """The functions of a framework's module."""

    def check_usable(self) -> None:
        """Raises `CannotProbeError` if unusable.

        It must not open a device, because the server forks later.
        """

    def probe(self, traits: Collection[str], progress: Progress) -> ProbeResult:
        """Computes a sum across all ranks, as the rank that the environment variables describe."""

    def release(self) -> None:
        """Releases the devices as an exiting job would, after all ranks have finished the probe."""

    def serve_store(self, port: int) -> tuple[object, int]:
        """Starts a store. Returns it, for the caller to keep alive, and its port."""
