"""A launcher for distributed ML jobs. The public Python API is what `__all__` lists."""

from typing import TYPE_CHECKING, Any

from rankrun import flags

if TYPE_CHECKING:
    from rankrun.spawning.phase import SpawnError, spawn

__version__ = "0.1.0"
__all__ = ["SpawnError", "__version__", "flags", "spawn"]


def __getattr__(name: str) -> Any:
    """A rank that only reads its flags does not pay for `spawn`."""
    if name not in __all__:
        raise AttributeError(f"module 'rankrun' has no attribute {name!r}")
    from rankrun.spawning import phase

    return getattr(phase, name)
