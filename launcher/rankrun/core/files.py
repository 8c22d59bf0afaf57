"""Atomic writes, and the user's private state directory, which several hosts may share."""

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping

MAX_KEYED_FILES = 200
# The directory may hold other files too, which pruning must never touch.
_KEYED_FILE = r"[0-9a-f]{32}\.json(\.[0-9a-f]{16}\.part)?"


def write_atomically(path: str, text: str, mode: int = 0o600, ignores_umask: bool = False) -> None:
    """Writes a file so that readers never see half of it, even if several hosts write it at once."""
    temporary = f"{path}.{os.urandom(8).hex()}.part"
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            if ignores_umask:
                with contextlib.suppress(OSError):  # some file systems have no modes
                    os.fchmod(descriptor, mode)
            file.write(text)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def write_output(path: str, text: str) -> None:
    """Writes a file that the user named, which may be a symbolic link or a device such as /dev/stdout."""
    if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
        with open(path, "a" if path.startswith("/dev/") else "w", encoding="utf-8") as file:
            file.write(text)
        return
    os.makedirs(os.path.dirname(path) or os.curdir, exist_ok=True)
    write_atomically(path, text, 0o666)


class NoHomeError(OSError, ValueError):
    """There is no state directory. Writers catch this as an OSError, and readers as a ValueError."""


def state_directory(environ: Mapping[str, str]) -> str:
    """Returns the path of rankrun's state directory. Raises `NoHomeError` if there can be none."""
    if directory := os.path.expanduser(environ.get("RANKRUN_STATE_DIR", "")):
        return directory
    state = environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):  # as the XDG specification asks
        state = os.path.join(environ.get("HOME") or os.path.expanduser("~"), ".local", "state")
    if not os.path.isabs(state):
        raise NoHomeError("this user has no home directory")
    return os.path.join(state, "rankrun")


def make_private_directory(directory: str) -> None:
    """Creates a subdirectory of the state directory, and the state directory too, for this user only."""
    os.makedirs(os.path.dirname(directory), 0o700, exist_ok=True)
    os.makedirs(directory, 0o700, exist_ok=True)


def keyed_path(environ: Mapping[str, str], directory: str, key: str) -> str:
    """Returns the JSON file for `key` in a subdirectory of the state directory. Raises `NoHomeError`."""
    name = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:32]
    return os.path.join(state_directory(environ), directory, f"{name}.json")


def write_keyed(path: str, text: str) -> None:
    """Writes a file at a `keyed_path`, and removes the oldest such files if there are too many."""
    directory = os.path.dirname(path)
    make_private_directory(directory)
    write_atomically(path, text)
    files = [
        os.path.join(directory, name) for name in os.listdir(directory) if re.fullmatch(_KEYED_FILE, name)
    ]
    if len(files) > MAX_KEYED_FILES:
        for old in sorted(files, key=os.path.getmtime)[:-MAX_KEYED_FILES]:
            os.unlink(old)
