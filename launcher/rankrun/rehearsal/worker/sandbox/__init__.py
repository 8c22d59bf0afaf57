"""The sandbox, which keeps a rehearsed script from changing real files and from reaching the network.

It has two layers. Python's own functions are patched, so that the script works as usual against an overlay
and a private network. The kernel, through Landlock and seccomp, denies whatever gets past the patches. This
guards against accidents, not against hostile code.

When the sandbox denies something, its error must say "rehearsal": `rewriting.note_caught` looks for that.
"""

import os
import sys
from typing import Any

from rankrun.rehearsal.worker import recorder
from rankrun.rehearsal.worker.imports import after_import
from rankrun.rehearsal.worker.sandbox import kernel, network, overlay, patches, subprocesses
from rankrun.rehearsal.worker_config import WorkerConfig

# Compilers and other native code write to these directories, where Python cannot redirect them.
_CACHE_VARIABLES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "TPU_LOG_DIR",
)


def enter(config: WorkerConfig) -> None:
    """Enters the sandbox. No other thread may exist yet, since the kernel would not restrict it."""
    directory = os.path.realpath(config.directory)
    _move_temporary_files(os.path.join(directory, "tmp"))
    network.disable_trackers_by_environment(os.path.join(directory, "trackers"), config.allows_network)
    subprocesses.mask_job_commands(os.path.join(directory, f"{config.rank}.bin"))

    version = kernel.restrict_writes_to(directory)
    needs_truncate_filter = 0 < version < kernel.LANDLOCK_WITH_TRUNCATE
    is_filtered = kernel.install_seccomp_filter(
        network=not config.allows_network, truncate=needs_truncate_filter
    )
    if not version:
        recorder.note(
            "this kernel has no Landlock, so native code can change real files, "
            "and child processes are refused"
        )
    elif needs_truncate_filter and not is_filtered:
        recorder.note("this kernel cannot stop native code from truncating a real file")
    if not is_filtered and not config.allows_network:
        recorder.note("this kernel accepts no seccomp filter, so only Python code is kept off the network")
    _patch_python(directory, config.allows_network, bool(version))


def _move_temporary_files(directory: str) -> None:
    os.makedirs(directory, exist_ok=True)
    os.environ["TMPDIR"] = directory
    os.environ.update({name: os.path.join(directory, name.lower()) for name in _CACHE_VARIABLES})
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["tempdir"] = None


def _patch_python(directory: str, allows_network: bool, has_landlock: bool) -> None:
    overlay.start(directory)
    patches.patch_standard_library()
    patches.patch_native_libraries()
    subprocesses.install(allowlist_only=not has_landlock)
    network.disable_trackers_on_import()
    if allows_network:
        network.block_uploads()
    else:
        after_import("socket", network.block)
    if not has_landlock:
        patches.deny_unpatched_writes()
    setup = _SpawnSetup(directory, allows_network, has_landlock)
    after_import("multiprocessing.spawn", setup.install)


class _SpawnSetup:
    """Patches an interpreter that multiprocessing has spawned, as that unpickles its preparation data.

    The child inherits the kernel's restrictions, but not the Python patches.
    """

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {__name__} as sandbox"
        return exec, (f"{code}; sandbox._patch_python{self._arguments!r}", {})

    def install(self, spawn: Any) -> None:
        prepare = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: prepare(name) | {"rankrun_sandbox": self}
