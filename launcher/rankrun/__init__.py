"""A launcher for distributed ML jobs. The public Python API is `rankrun.flags`."""

from rankrun import flags

__version__ = "0.1.0"
__all__ = ["__version__", "flags"]
