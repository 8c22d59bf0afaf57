"""Gives a JAX script imaginary devices, on which its programs are compiled and not executed."""

import os
from typing import Any

from rankrun.rehearsal.role import Role
from rankrun.rehearsal.worker import imports


def prepare(role: Role) -> None:
    # No real accelerator is opened, and no metadata server is asked for one.
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    imports.after_import("jax", _adapt_jax)
    imports.after_import("jax.experimental.multihost_utils", _adapt_multihost)
    imports.after_import("orbax.checkpoint", _adapt_orbax)


def _adapt_jax(jax: Any) -> None:
    try:
        from rankrun.rehearsal.worker.jax import coordination, devices, placement, profiling, programs

        for part in (devices, coordination, placement, programs, profiling):
            part.adapt()
    except Exception as error:
        reason = f"JAX {jax.__version__} cannot be rehearsed: {error!r}"

        def refuse() -> None:
            raise RuntimeError(reason)

        # Half adapted, the script would run for real and seem to pass.
        jax._src.xla_bridge.backends = refuse


def _adapt_multihost(module: Any) -> None:
    from rankrun.rehearsal.worker.jax import multihost

    multihost.adapt(module)


def _adapt_orbax(module: Any) -> None:
    from rankrun.rehearsal.worker.jax import checkpoints

    checkpoints.adapt(module)
