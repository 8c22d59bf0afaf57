"""Who has a device open or a file locked, read from /proc without touching either."""

import os
import pwd
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from rankrun_preflight.devices.facts import Holder
from rankrun_preflight.devices.kernel_files import numbered, target_of, text_of
from rankrun_preflight.redaction import Redactor

MAX_COMMAND = 72
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel
_LOCK = re.compile(r"^\d+: (?:POSIX|OFDLCK) +\w+ +\w+ +(-?\d+) (\w+:\w+:\d+) ", re.MULTILINE)


def holder(pid: int, environ: Mapping[str, str], root: Path, command: str = "") -> Holder:
    """`command` is what a tool reported for the process, if it did."""
    process = root / "proc" / str(pid)
    command = command or text_of(process / "cmdline").replace("\0", " ") or text_of(process / "comm")
    uid = re.search(r"^Uid:\s+(\d+)", text_of(process / "status"), re.MULTILINE)
    return Holder(pid, user_name(int(uid[1])) if uid else "", _presentable(command, environ))


def host_holder(pid: int, node_prefix: str, environ: Mapping[str, str], root: Path) -> Holder:
    """For a pid from the driver. Inside a container, the same number may belong to a bystander."""
    on_host = target_of(root / "proc/self/ns/pid") == _HOST_PID_NAMESPACE
    if on_host or any(file.startswith(node_prefix) for file in _open_files(pid, root)):
        return holder(pid, environ, root)
    return Holder(pid)


def openers(nodes: Collection[str], root: Path) -> dict[str, list[int]]:
    """The pids that have each node open. Only root sees other users' processes."""
    pids: dict[str, list[int]] = {node: [] for node in nodes}
    for pid in numbered(root / "proc"):
        for node in _open_files(pid, root).intersection(nodes):
            pids[node].append(pid)
    return pids


def locker(file: Path, root: Path) -> int | None:
    """The pid with a record lock on the file; 0 or less if the kernel does not name it."""
    try:
        status = file.stat()
    except OSError:
        return None
    identity = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    for pid, locked in _LOCK.findall(text_of(root / "proc/locks")):
        # On btrfs and overlays, stat gives another device number than /proc/locks does.
        same_inode = locked.endswith(f":{status.st_ino}")
        if locked == identity or (same_inode and str(file) in _open_files(int(pid), root)):
            return int(pid)
    return None


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def _open_files(pid: int, root: Path) -> set[str]:
    folder = root / "proc" / str(pid) / "fd"
    return {target_of(f"{folder}/{descriptor}") for descriptor in numbered(folder)}


def _presentable(command: str, environ: Mapping[str, str]) -> str:
    # Split at every space, so that a secret inside `sh -c "..."` is found too; clip only after that.
    words = Redactor(environ, command.split()).arguments
    if words and words[0].startswith("/"):
        words = (os.path.basename(words[0]), *words[1:])
    text = "".join(character if character.isprintable() else "?" for character in " ".join(words))
    return text if len(text) <= MAX_COMMAND else text[: MAX_COMMAND - 3] + "..."
