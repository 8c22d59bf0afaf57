"""JAX on CPU, whose processes communicate over gloo."""

import importlib.util
import os
from collections.abc import Callable, Collection

import jax
import numpy as np
from jax.experimental import multihost_utils

from rankrun.runtimes import Unprobeable
from rankrun_preflight.reachability.probe import Stage

_ELEMENTS = 1 << 18
_PATIENCE_SECONDS = 3600


def check_usable() -> None:
    has_accelerator = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if has_accelerator and os.environ.get("JAX_PLATFORMS") != "cpu":
        raise Unprobeable("there is no probe for JAX on accelerators")


def serve_store(port: int) -> tuple[object, int]:
    raise Unprobeable("JAX's process 0 hosts its own coordinator")


def probe(traits: Collection[str], progress: Callable[[Stage, str], None]) -> bool:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    host = os.environ["MASTER_ADDR"]
    jax.config.update("jax_platforms", "cpu")
    progress("store", "JAX")
    jax.distributed.initialize(
        coordinator_address=f"{f'[{host}]' if ':' in host else host}:{os.environ['MASTER_PORT']}",
        num_processes=size,
        process_id=rank,
        cluster_detection_method="deactivate",  # detection would ask a cloud's metadata server
        initialization_timeout=_PATIENCE_SECONDS,
    )
    progress("collective", "JAX")
    pattern = np.arange(_ELEMENTS, dtype=np.int32)
    # A broadcast is a sum to which only one process contributes; the gather hears from them all.
    received = multihost_utils.broadcast_one_to_all(pattern if rank == 0 else np.zeros_like(pattern))
    ranks = multihost_utils.process_allgather(np.int32(rank))
    return bool(np.array_equal(received, pattern)) and sorted(np.ravel(ranks)) == list(range(size))
