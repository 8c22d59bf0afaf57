"""Removes the oldest run folders. It is on the path of each launch, so it opens only those that may go."""

import contextlib
import os
import time

from rankrun.runs.layout import OWN_FILE, RUN_ID, NewerFormatError, RunError, read_card
from rankrun.runs.liveness import life_of

MAX_RUNS = 100
MAX_REMOVED_AT_ONCE = 10
# A job on another host that is silent may only be suspended.
SILENCE_SECONDS = 7 * 24 * 3600


def prune(runs: str) -> None:
    with os.scandir(runs) as entries:
        folders = [e for e in entries if RUN_ID.fullmatch(e.name) and e.is_dir(follow_symlinks=False)]
    if len(folders) <= MAX_RUNS:
        return
    removed = 0
    # By the last change and not by name, or a long run would go as soon as it had ended.
    for folder in sorted(folders, key=_changed)[:-MAX_RUNS]:
        with contextlib.suppress(OSError):  # another launch may be at it too
            removed += _remove(folder.path)
        if removed == MAX_REMOVED_AT_ONCE:
            return


def _changed(folder: os.DirEntry[str]) -> tuple[float, str]:
    try:
        return folder.stat().st_mtime, folder.name
    except OSError:
        return 0, folder.name


def _remove(folder: str) -> bool:
    names = os.listdir(folder)
    if not all(map(OWN_FILE.fullmatch, names)):
        return False
    life, last_sign = life_of(folder)
    if life == "live" or (life == "silent" and time.time() - last_sign < SILENCE_SECONDS):
        return False
    try:
        read_card(folder)
    except NewerFormatError:  # it may show life in a way that we do not know
        return False
    except RunError:
        pass
    for name in names:
        os.unlink(os.path.join(folder, name))
    os.rmdir(folder)
    return True
