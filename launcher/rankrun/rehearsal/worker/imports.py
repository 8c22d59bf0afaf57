"""An import hook that patches a module as soon as the script has imported it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rankrun.rehearsal.worker import recorder
from rankrun_preflight.guard import Guard

Patch = Callable[[Any], None]

_patches: dict[str, list[Patch]] = {}


def after_import(name: str, patch: Patch) -> None:
    """Calls `patch` with the module once it is imported, or at once if it already is.

    A patch that fails, as it may on an unknown version of the library, becomes a note in the report.
    """
    if name in sys.modules:
        _apply(sys.modules[name], patch)
        return
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    _patches.setdefault(name, []).append(patch)


def spec_from_others(finder: object, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """The spec that the finders after `finder` in `sys.meta_path` give for a module."""
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]  # type: ignore[arg-type]
    return next(
        filter(None, (other.find_spec(name, path) for other in later if hasattr(other, "find_spec"))), None
    )


def _apply(module: ModuleType, patch: Patch) -> None:
    with Guard(f"patching {module.__name__}") as guard:
        patch(module)
    if guard.fault:
        recorder.note(f"this version of {module.__name__} could not be patched ({guard.error!r})")


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        spec = spec_from_others(self, name, path) if name in _patches else None
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for patch in _patches.pop(module.__name__, ()):
            _apply(module, patch)
