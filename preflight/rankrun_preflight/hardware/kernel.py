"""Reads /sys, /proc and /dev, where any file may be absent, forbidden or gone a moment later."""

import os
import pwd
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath

from rankrun_preflight.hardware.facts import Holder
from rankrun_preflight.redaction import Redactor


def text_of(file: Path) -> str:
    """The file's text, stripped; empty if it cannot be read."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def number_in(file: Path) -> int | None:
    text = text_of(file)
    return int(text) if re.fullmatch(r"[0-9]{1,20}", text) else None


def target_of(link: Path | str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""


def numbered(directory: Path, prefix: str = "") -> list[int]:
    """The sorted numbers n of the directory's entries that are called <prefix><n>."""
    try:
        names = os.listdir(directory)
    except OSError:
        return []
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(f"{prefix}([0-9]+)", name)))


def control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The directories of our cgroup and its ancestors, under both cgroup v1 and v2."""
    for line in text_of(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        level = PurePosixPath(group.lstrip("/"))
        yield from (mount / ancestor for ancestor in (level, *level.parents))


# Which processes have a device open or a file locked, read from /proc without opening either.

MAX_COMMAND = 72
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel
_LOCK = re.compile(r"^\d+: (?:POSIX|OFDLCK) +\w+ +\w+ +(-?\d+) (\w+:\w+:\d+) ", re.MULTILINE)


def holder(pid: int, environ: Mapping[str, str], root: Path, command: str = "") -> Holder:
    """The user and command of a process. `command` is what a tool has reported for it, if anything."""
    process = root / "proc" / str(pid)
    command = command or text_of(process / "cmdline").replace("\0", " ") or text_of(process / "comm")
    uid = re.search(r"^Uid:\s+(\d+)", text_of(process / "status"), re.MULTILINE)
    return Holder(pid, user_name(int(uid[1])) if uid else "", _presentable(command, environ))


def host_holder(pid: int, node_prefix: str, environ: Mapping[str, str], root: Path) -> Holder:
    """The holder of a pid that the driver reported. In a container, that pid may be an unrelated process."""
    on_host = target_of(root / "proc/self/ns/pid") == _HOST_PID_NAMESPACE
    if on_host or any(file.startswith(node_prefix) for file in _open_files(pid, root)):
        return holder(pid, environ, root)
    return Holder(pid)


def openers(nodes: Collection[str], root: Path) -> dict[str, list[int]]:
    """The pids that have each device node open. Only root sees other users' processes."""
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
    directory = root / "proc" / str(pid) / "fd"
    return {target_of(f"{directory}/{descriptor}") for descriptor in numbered(directory)}


def _presentable(command: str, environ: Mapping[str, str]) -> str:
    # Split at every space, so that a secret inside `sh -c "..."` is found too, and truncate only afterwards.
    words = Redactor(environ, command.split()).arguments
    if words and words[0].startswith("/"):
        words = (os.path.basename(words[0]), *words[1:])
    text = "".join(character if character.isprintable() else "?" for character in " ".join(words))
    return text if len(text) <= MAX_COMMAND else text[: MAX_COMMAND - 3] + "..."


# Which accelerators are in /dev and on the PCI bus, whether or not they can be read.


NODES = {
    "dev/nvidia[0-9]*": "nvidia",
    "dev/dxg": "nvidia",  # WSL
    "dev/kfd": "amd",
    "dev/neuron[0-9]*": "neuron",
    "dev/accel[0-9]*": "tpu",
}
# Gaudi, Jetson, Ascend and others, some of which run scripts that were written for CUDA.
OTHER_NODES = "accel/* nvgpu nvhost-gpu davinci[0-9]* cambricon* mtgpu* mxcd iluvatar* vfio/[0-9]*".split()
GOOGLE_VENDOR = "0x1ae0"
# Google's network and disk controllers have the same vendor id, so the device id decides.
TPU_DEVICES = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "v7x",
    "0x007c": "v8t",
    "0x0083": "v8i",
}
_V2_SUBSYSTEM = "0x004e"


def accelerators_present(root: Path = Path("/")) -> set[str]:
    return nodes_present(root) | ({"tpu"} if tpu_functions(root) else set())


def nodes_present(root: Path) -> set[str]:
    return {kind for pattern, kind in NODES.items() if any(root.glob(pattern))}


def unknown_device_node(root: Path) -> str:
    """A device node that may be an accelerator of an unknown kind; empty if there is none."""
    nodes = (node for pattern in OTHER_NODES for node in (root / "dev").glob(pattern))
    return next((f"/{node.relative_to(root)}" for node in nodes), "")


def tpu_functions(root: Path) -> dict[Path, str]:
    """The family of each PCI function that is a TPU, in bus order."""
    families = {}
    for function in sorted(root.glob("sys/bus/pci/devices/*")):
        if text_of(function / "vendor") != GOOGLE_VENDOR:
            continue
        if family := TPU_DEVICES.get(text_of(function / "device")):
            is_v2 = family == "v3" and text_of(function / "subsystem_device") == _V2_SUBSYSTEM
            families[function] = "v2" if is_v2 else family
    return families
