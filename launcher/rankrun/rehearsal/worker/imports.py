"""Runs our code on a module as soon as the script has imported it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rankrun.rehearsal.worker import journal

Adapter = Callable[[Any], None]

_adapters: dict[str, list[Adapter]] = {}


def after_import(name: str, adapter: Adapter) -> None:
    """At once, if the module is there. An adapter that breaks on an unknown release becomes a note."""
    if name in sys.modules:
        _adapt(sys.modules[name], adapter)
        return
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    _adapters.setdefault(name, []).append(adapter)


def spec_from_others(finder: object, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]  # type: ignore[arg-type]
    return next(
        filter(None, (other.find_spec(name, path) for other in later if hasattr(other, "find_spec"))), None
    )


def _adapt(module: ModuleType, adapter: Adapter) -> None:
    try:
        adapter(module)
    except Exception as error:
        journal.note(f"this release of {module.__name__} could not be adapted ({error!r})")


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        spec = spec_from_others(self, name, path) if name in _adapters else None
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
        for adapter in _adapters.pop(module.__name__, ()):
            _adapt(module, adapter)
