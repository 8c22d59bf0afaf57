"""Patches a module as soon as the script has imported it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankrun.inrank import import_hooks
from rankrun.rehearsal.worker import recorder
from rankrun_preflight.guard import Guard


def after_import(name: str, patch: Callable[[Any], None]) -> None:
    """Calls `patch` with the module once it is imported, or at once if it already is.

    A patch that fails, as it may on an unknown version of the library, becomes a note in the report.
    """
    has_run = False

    def patch_once(module: ModuleType) -> None:
        nonlocal has_run
        if has_run:  # the module was reloaded, and what the patch wraps elsewhere must not be wrapped twice
            return
        has_run = True
        with Guard(f"patching {module.__name__}") as guard:
            patch(module)
        if guard.fault:
            recorder.note(f"this version of {module.__name__} could not be patched ({guard.error!r})")

    import_hooks.after_import(name, patch_once)
