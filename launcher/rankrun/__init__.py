"""A launcher for distributed ML jobs. The public Python API is what `__all__` lists."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rankrun import flags
from rankrun._version import __version__

if TYPE_CHECKING:
    from rankrun import memory
    from rankrun._spawn.caller import SpawnError, spawn

__all__ = ["SpawnError", "__version__", "flags", "memory", "spawn"]


def __getattr__(name: str) -> Any:
    """Imports `spawn` and `memory` on first use, so that a rank that only reads its flags starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'rankrun' has no attribute {name!r}")
    if name == "memory":
        return import_module("rankrun.memory")
    return getattr(import_module("rankrun._spawn.caller"), name)
