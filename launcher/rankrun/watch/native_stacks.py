"""Gets the stack of a process whose GIL is held, from the `faulthandler` that its hook registered.

The signal goes to the hook's own thread. No thread of the script sees it, so no call is interrupted.
"""

import asyncio
import ctypes
import os
import platform
import re
from typing import Any

from rankrun.inside.hook import STACK_SIGNAL

_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_WRITING_SECONDS = 0.05


class Dump:
    """Raises OSError if the process's file for stacks cannot be opened."""

    def __init__(self, pid: int, thread: int, main_thread: int, descriptor: int) -> None:
        self._pid, self._thread, self._main_thread = pid, thread, main_thread
        self._path = f"/proc/{pid}/fd/{descriptor}"
        self._file = open(self._path, "rb", buffering=0)  # noqa: SIM115

    async def take(self) -> list[list[Any]]:
        """The main thread's frames, innermost first, or none."""
        try:
            if not (self._is_safe() and platform.machine() in _TGKILL):
                return []
            self._file.seek(0, os.SEEK_END)
            ctypes.CDLL(None).syscall(_TGKILL[platform.machine()], self._pid, self._thread, STACK_SIGNAL)
            await asyncio.sleep(_WRITING_SECONDS)
            threads = self._file.read().decode(errors="replace").split("\n\n")
        except (OSError, ValueError):
            return []
        main = next((text for text in threads if f"0x{self._main_thread:016x}" in text), "")
        return [[file, int(line), function] for file, line, function in _FRAME.findall(main)]

    def close(self) -> None:
        self._file.close()

    def _is_safe(self) -> bool:
        """The script may have closed the file, or reset the signal, which would then kill it."""
        with open(f"/proc/{self._pid}/status") as status:
            caught = next(int(line.split()[1], 16) for line in status if line.startswith("SigCgt:"))
        is_same_file = os.path.samestat(os.stat(self._path), os.fstat(self._file.fileno()))
        return is_same_file and bool(caught >> (STACK_SIGNAL - 1) & 1)
