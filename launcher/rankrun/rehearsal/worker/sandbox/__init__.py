"""Keeps a rehearsed script from changing real files and from reaching the network.

Python's own functions are replaced so that the script works as usual. The kernel refuses what gets past them.
"""

import os
import sys
from typing import Any

from rankrun.rehearsal.role import Role
from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.imports import after_import
from rankrun.rehearsal.worker.sandbox import (
    backstop,
    diversion,
    landlock,
    libraries,
    network,
    overlay,
    programs,
    quota,
    seccomp,
    stores,
    trackers,
    uploads,
)

# What compilers and other native code write to, where Python cannot divert them.
_CACHES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "TPU_LOG_DIR",
)


def confine(role: Role) -> None:
    """For a process with one thread: the kernel restricts the calling thread, and all that it starts."""
    folder = os.path.realpath(role.folder)
    _move_temporary_files(os.path.join(folder, "tmp"))
    trackers.switch_off_by_environment(os.path.join(folder, "trackers"), role.allows_network)
    programs.mask_job_commands(os.path.join(folder, f"{role.rank}.bin"))

    version = landlock.restrict_writes_to(folder)
    denies_truncate = 0 < version < landlock.GUARDS_TRUNCATE
    is_filtered = seccomp.deny(network=not role.allows_network, truncate=denies_truncate)
    if not version:
        journal.note(
            "this kernel has no Landlock, so native code is not kept from real files, "
            "and child processes are refused"
        )
    elif denies_truncate and not is_filtered:
        journal.note("this kernel does not keep native code from truncating a real file")
    if not is_filtered and not role.allows_network:
        journal.note("this kernel takes no seccomp filter, so only Python code is kept off the network")
    _confine_python(folder, role.allows_network, bool(version))


def _move_temporary_files(folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    os.environ["TMPDIR"] = folder
    os.environ.update({name: os.path.join(folder, name.lower()) for name in _CACHES})
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["tempdir"] = None


def _confine_python(folder: str, allows_network: bool, has_landlock: bool) -> None:
    overlay.begin(folder)
    quota.begin(folder)
    diversion.install()
    libraries.install()
    after_import("tensorstore", stores.divert)
    programs.install(refuses_unknown=not has_landlock)
    trackers.switch_off_on_import()
    if allows_network:
        uploads.refuse()
    else:
        after_import("socket", network.block)
    if not has_landlock:
        backstop.install()
    heirloom = _Heirloom(folder, allows_network, has_landlock)
    after_import("multiprocessing.spawn", heirloom.hand_down)


class _Heirloom:
    """Confines a new interpreter of multiprocessing's, as it unpickles its instructions."""

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {__name__} as own"
        return exec, (f"{code}; own._confine_python{self._arguments!r}", {})

    def hand_down(self, spawn: Any) -> None:
        prepare = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: prepare(name) | {"rankrun_confinement": self}
