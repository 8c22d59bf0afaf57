"""The user's private state folder, which several hosts may share."""

import os
from collections.abc import Mapping


def state_folder(environ: Mapping[str, str]) -> str:
    """Raises ValueError if there can be none."""
    if folder := os.path.expanduser(environ.get("RANKRUN_STATE_DIR", "")):
        return folder
    state = environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):  # as the XDG specification asks
        state = os.path.join(environ.get("HOME") or os.path.expanduser("~"), ".local", "state")
    if not os.path.isabs(state):
        raise ValueError("this user has no home folder")
    return os.path.join(state, "rankrun")


def make_private(folder: str) -> None:
    """Makes a folder directly in the state folder, and that one too."""
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    os.makedirs(folder, 0o700, exist_ok=True)
