"""The platforms that a job can run on, with one module for each.

A platform is in one of the two tables here, or in both:

- `DETECTORS`: the platform has started a launcher on each node, and its environment variables tell the
  launcher its node rank and its peers.
- `STARTERS`: the user runs one command, and rankrun starts the launchers through the platform. See `base`.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

from rankrun.core.membership import DetectionHints, Membership
from rankrun.platforms import kubernetes, mpi, sagemaker, slurm, tpu_pod
from rankrun.platforms.base import Starter

# Returns None if the platform did not start this process. Raises ValueError for malformed variables.
Detector = Callable[[Mapping[str, str], DetectionHints], Membership | None]

# They are tried in this order, innermost first, because mpirun may run under SLURM.
DETECTORS: dict[str, Detector] = {
    "mpi": mpi.detect,
    "slurm": slurm.detect,
    "tpu-pod": tpu_pod.detect,
    "sagemaker": sagemaker.detect,
    "kubernetes": kubernetes.detect,
}
# It is no error to select one of these and detect nothing: a TPU slice may be a single host.
MAY_GO_UNDETECTED = frozenset({"tpu-pod"})


@dataclass(frozen=True)
class StarterEntry:
    """Where to find a platform's `Starter`, and what selects it apart from `--platform NAME`."""

    module: str  # imported only when the platform is selected
    options: tuple[str, ...] = ()  # the keys of the options that name its hosts
    variable: str = ""  # an environment variable that selects it if no option selects a platform
    python: str = sys.executable  # the default for --remote-python

    def load(self) -> Starter:
        return cast(Starter, importlib.import_module(self.module))


STARTERS = {
    "ssh": StarterEntry("rankrun.platforms.ssh", options=("hosts", "hostfile")),
    "ray": StarterEntry("rankrun.platforms.ray"),
    "slurm": StarterEntry("rankrun.platforms.slurm", variable="SLURM_JOB_ID"),
    "tpu-pod": StarterEntry("rankrun.platforms.tpu_pod", options=("tpu",), python="python3"),
}
# The platform that each of those options selects.
HOST_OPTIONS = {key: name for name, entry in STARTERS.items() for key in entry.options}

# The values of --platform. "local" detects nothing and starts nothing.
PLATFORMS = ("local", *(name for name in STARTERS if name not in DETECTORS), *DETECTORS)
ALIASES = {"tpu": "tpu-pod", "k8s": "kubernetes"}
