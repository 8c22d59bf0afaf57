"""The probe for JAX, on whichever backend JAX picks for the job."""

import atexit
import json
import os
import re
from collections.abc import Collection

import jax
import numpy as np
from jax.experimental import multihost_utils

from rankrun.inrank.compat.jax import arguments_from_launcher
from rankrun.ranks.probes import CannotProbeError, ProbeResult, Progress

_ELEMENTS = 1 << 18
_TIMEOUT_SECONDS = 3600
# Matches a third-party backend that is not registered. If a standard one is missing, the host is at fault.
_UNREGISTERED = re.compile(
    r"Backend '(?!(cuda|rocm|gpu|tpu|neuron)')\w+' is not in the list of known backends"
)


def check_usable() -> None:
    pass


def release() -> None:
    atexit._run_exitfuncs()  # JAX closes its backends there


def serve_store(port: int) -> tuple[object, int]:
    raise CannotProbeError("JAX's process 0 hosts its own coordinator")


def initialize(progress: Progress) -> tuple[int, int]:
    """Joins the other ranks. Returns this process's index, and the number of processes."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    progress("store", "JAX")
    # The probe uses the spare port, because an address that the user chose may have a running coordinator.
    own = {"coordinator_address": json.loads(os.environ["RANKRUN_JAX"])["spare"]}
    os.environ.pop("JAX_COORDINATOR_BIND_ADDRESS", None)
    jax.distributed.initialize(**arguments_from_launcher() | own, initialization_timeout=_TIMEOUT_SECONDS)
    progress("connecting", "JAX")
    try:
        return jax.process_index(), jax.process_count()
    except RuntimeError as error:
        if _UNREGISTERED.search(str(error)):
            raise CannotProbeError("the script may register its own backend, as for Pathways") from error
        raise


def probe(traits: Collection[str], progress: Progress) -> ProbeResult:
    index, world = initialize(progress)
    progress("collective", "JAX")
    pattern = np.arange(_ELEMENTS, dtype=np.int32)
    # The broadcast is a sum to which only one process contributes, so the gather checks all the others.
    received = multihost_utils.broadcast_one_to_all(pattern if index == 0 else np.zeros_like(pattern))
    indexes = multihost_utils.process_allgather(np.int32(index))
    is_correct = bool(np.array_equal(received, pattern)) and sorted(np.ravel(indexes)) == list(range(world))
    return ProbeResult(is_correct, world, on_cpu=jax.default_backend() == "cpu")
