"""Asks a live run for a fresh scene. It goes through files, so that it works from a login node."""

import contextlib
import os
import time

from rankrun.runs.catalogue import StoredRun
from rankrun.runs.layout import REQUEST, SCENE
from rankrun.writing import write_whole

PATIENCE_SECONDS = 6
_POLL_SECONDS = 0.1


def ask(run: StoredRun) -> tuple[StoredRun, bool]:
    """The run as it is afterwards, and whether it answered."""
    if run.state not in ("live", "silent"):
        return run, False
    before = _stamp(run.folder)
    try:
        write_whole(os.path.join(run.folder, REQUEST), f"{os.urandom(8).hex()}\n")
    except OSError:  # a read-only folder still has the last scene
        return run, False
    deadline = time.monotonic() + PATIENCE_SECONDS
    while run.state in ("live", "silent") and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        run = StoredRun.open(run.folder)  # it lists the folder, which makes NFS notice new files
        if _stamp(run.folder) not in (before, b""):
            return run, True
    return run, False


def _stamp(folder: str) -> bytes:
    with contextlib.suppress(OSError), open(os.path.join(folder, SCENE), "rb") as file:
        return file.read(64)
    return b""
