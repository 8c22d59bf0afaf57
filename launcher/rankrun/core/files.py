"""The user's private state folder, which several hosts may share."""

import hashlib
import os
import re
from collections.abc import Mapping

# Writes files so that a reader never sees half of one.


def write_whole(path: str, text: str, mode: int = 0o600) -> None:
    """Hosts that share a home folder write at once; a reader sees one whole file."""
    draft = f"{path}.{os.urandom(8).hex()}.part"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def write_output(path: str, text: str) -> None:
    """For a file that the user named, which may also be a link or a device such as /dev/stdout."""
    if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
        with open(path, "a" if path.startswith("/dev/") else "w", encoding="utf-8") as file:
            file.write(text)
        return
    os.makedirs(os.path.dirname(path) or os.curdir, exist_ok=True)
    write_whole(path, text, 0o666)


MAX_KEYED_FILES = 200
# The folder may be shared with other files, which pruning must never touch.
_KEYED_FILE = r"[0-9a-f]{32}\.json(\.[0-9a-f]{16}\.part)?"


class NoHome(OSError, ValueError):
    """To a writer it is storage that cannot be used, and to a reader a setting that is missing."""


def state_folder(environ: Mapping[str, str]) -> str:
    """Raises `NoHome` if there can be none."""
    if folder := os.path.expanduser(environ.get("RANKRUN_STATE_DIR", "")):
        return folder
    state = environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):  # as the XDG specification asks
        state = os.path.join(environ.get("HOME") or os.path.expanduser("~"), ".local", "state")
    if not os.path.isabs(state):
        raise NoHome("this user has no home folder")
    return os.path.join(state, "rankrun")


def make_private(folder: str) -> None:
    """Makes a folder directly in the state folder, and that one too."""
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    os.makedirs(folder, 0o700, exist_ok=True)


def keyed_path(environ: Mapping[str, str], folder: str, key: str) -> str:
    """The JSON file for `key` in that folder of the state folder. Raises ValueError if there can be none."""
    name = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:32]
    return os.path.join(state_folder(environ), folder, f"{name}.json")


def write_keyed(path: str, text: str) -> None:
    """Writes to a `keyed_path`, and removes the oldest of its kind."""
    folder = os.path.dirname(path)
    make_private(folder)
    write_whole(path, text)
    kept = [os.path.join(folder, name) for name in os.listdir(folder) if re.fullmatch(_KEYED_FILE, name)]
    if len(kept) > MAX_KEYED_FILES:
        for old in sorted(kept, key=os.path.getmtime)[:-MAX_KEYED_FILES]:
            os.unlink(old)
