"""Lazy exports (PEP 562), so that importing a package loads only the modules whose names are used.

A package lists each name three times: as an import under `TYPE_CHECKING`, in `__all__`, and in the table that
it gives to `lazy_exports`. It assigns `__getattr__` in the `else` branch, where mypy does not see it, so that
a misspelt name is still a type error.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence


def lazy_exports(package: str, names_by_module: Mapping[str, Sequence[str]]) -> Callable[[str], object]:
    """Returns the `__getattr__` of `package`, which imports a submodule when one of its names is asked for.

    No name may equal that of a submodule, because importing the submodule would replace it.
    """
    modules = {name: module for module, names in names_by_module.items() for name in names}

    def get_export(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return get_export
