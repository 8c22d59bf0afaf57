"""Fits a framework to the job when the script imports it. A script that never does pays nothing."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

# A framework's module, and the module of ours whose `adapt` takes it.
ADAPTERS = {
    "jax._src.distributed": "jax_cluster",
    "torch.distributed.rendezvous": "torch_store",
    "torch_xla._internal.pjrt": "xla_spawn",
    "torch_xla.torch_xla": "xla_launch",
}

# The script and its framework may change these.
AT_START = dict(os.environ)


class _Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in ADAPTERS:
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


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def _adapt(module: "ModuleType") -> None:
    try:
        __import__(ADAPTERS[module.__name__], globals(), level=1).adapt(module)
    except Exception as error:  # a release that we do not know must not cost the job
        sys.stderr.write(f"rankrun: {module.__name__} is left as it is: {error!r}\n")
