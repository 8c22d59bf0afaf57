"""Fits a framework to the job when the script imports it. A script that never does pays nothing."""

import os
import sys

from . import gaps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

# A framework's module, and the module of ours with the function that takes it.
ADAPTERS = {
    "jax._src.distributed": ("jax.cluster", "adapt"),
    "torch.distributed.rendezvous": ("torch.store", "adapt"),
    "torch_xla._internal.pjrt": ("xla.spawn", "adapt"),
    "torch_xla.torch_xla": ("xla.spawn", "adapt_launch"),
}
# The same for the watch.
WATCHERS = {
    "jax._src.distributed": ("jax.worlds", "adapt_distributed"),
    "jax._src.interpreters.pxla": ("jax.recorder", "adapt"),
    "jax._src.xla_bridge": ("jax.worlds", "adapt_backends"),
    "torch.distributed.distributed_c10d": ("torch.recorder", "adapt"),
    "torch_xla._internal.pjrt": ("xla.recorder", "adapt_runtime"),
    "torch_xla.core.xla_model": ("xla.recorder", "adapt"),
}

# The script and its framework may change these.
AT_START = dict(os.environ)
_watched: "dict[str, tuple[str, str]]" = {}


class _Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in ADAPTERS and name not in _watched:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _adapt(module)


def install(watch: bool) -> None:
    _watched.update(WATCHERS if watch else {})
    sys.meta_path.insert(0, _Finder())


def uninstall() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]


def _adapt(module: "ModuleType") -> None:
    name = module.__name__
    # The watch comes first, so that it sees the arguments that an adapter fills in.
    steps = [table[name] for table in (_watched, ADAPTERS) if name in table]
    for ours, function in steps:
        with gaps.Guard(f"rankrun does not know this release's {name}, and leaves it as it is"):
            getattr(__import__(f"compat.{ours}", globals(), None, [function], 1), function)(module)
