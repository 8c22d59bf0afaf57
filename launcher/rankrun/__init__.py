"""A launcher for distributed ML jobs. The public Python API is what `__all__` lists.

PYTEST_DONT_REWRITE keeps pytest from warning when a plug-in's package was imported before it started.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rankrun._version import __version__

if TYPE_CHECKING:
    from rankrun import flags, memory
    from rankrun._spawn.caller import SpawnError, spawn

__all__ = ["SpawnError", "__version__", "flags", "memory", "spawn"]


def __getattr__(name: str) -> Any:
    """Imports each part on first use, since every rank that reads a flag and every pytest run loads this."""
    if name not in __all__:
        raise AttributeError(f"module 'rankrun' has no attribute {name!r}")
    if name in ("flags", "memory"):
        return import_module(f"rankrun.{name}")
    return getattr(import_module("rankrun._spawn.caller"), name)
