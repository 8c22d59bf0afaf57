"""Turns off JAX's profiler, which writes files and opens ports from native code."""

from typing import Any

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.jax.internals import jax


def adapt() -> None:
    for module in (jax.profiler, jax._src.profiler):
        for name in ("start_trace", "stop_trace", "start_server", "stop_server"):
            setattr(module, name, _skip)


def _skip(*_: Any, **__: Any) -> None:
    journal.note("JAX's profiler was not started")
