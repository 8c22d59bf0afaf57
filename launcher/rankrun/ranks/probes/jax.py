"""JAX, on whichever backend it picks for the job."""

import atexit
import json
import os
import re
from collections.abc import Collection

import jax
import numpy as np
from jax.experimental import multihost_utils

from rankrun.inrank.compat.jax.cluster import arguments_from_launcher
from rankrun.ranks.probes import Progress, Trial, Unprobeable

_ELEMENTS = 1 << 18
_PATIENCE_SECONDS = 3600
# A backend that JAX does not know by itself. One of its own that is missing is a fault of the host.
_UNREGISTERED = re.compile(
    r"Backend '(?!(cuda|rocm|gpu|tpu|neuron)')\w+' is not in the list of known backends"
)


def check_usable() -> None:
    pass


def release() -> None:
    atexit._run_exitfuncs()  # JAX closes its backends there


def serve_store(port: int) -> tuple[object, int]:
    raise Unprobeable("JAX's process 0 hosts its own coordinator")


def probe(traits: Collection[str], progress: Progress) -> Trial:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    progress("store", "JAX")
    # An address that the user chose may be that of a coordinator which is already at work.
    own = {"coordinator_address": json.loads(os.environ["RANKRUN_JAX"])["spare"]}
    os.environ.pop("JAX_COORDINATOR_BIND_ADDRESS", None)
    jax.distributed.initialize(**arguments_from_launcher() | own, initialization_timeout=_PATIENCE_SECONDS)
    progress("connecting", "JAX")
    try:
        index, world = jax.process_index(), jax.process_count()
    except RuntimeError as error:
        if _UNREGISTERED.search(str(error)):
            raise Unprobeable("the script may register its own backend, as for Pathways") from error
        raise
    progress("collective", "JAX")
    pattern = np.arange(_ELEMENTS, dtype=np.int32)
    # A broadcast is a sum to which only one process contributes; the gather hears from them all.
    received = multihost_utils.broadcast_one_to_all(pattern if index == 0 else np.zeros_like(pattern))
    indexes = multihost_utils.process_allgather(np.int32(index))
    right = bool(np.array_equal(received, pattern)) and sorted(np.ravel(indexes)) == list(range(world))
    return Trial(right, world, on_cpu=jax.default_backend() == "cpu")
