"""Judges --shared-dir and --output-dir from what each node wrote and saw."""

import errno
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from rankrun_preflight.findings import Finding, Severity
from rankrun_preflight.ranksets import Node, finding_on, name_nodes
from rankrun_preflight.symmetry.grouping import advice, group_nodes, shortfall

# Marker files, which show that a folder can be written and which hosts share it.

TOKEN = re.compile(r"[0-9a-f]{16}")
# An empty file would still fit on a full disk.
_MARKER_BYTES = 64 << 10
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class FolderFacts:
    """`reason` explains any state but "writable"."""

    path: str
    state: Literal["writable", "unwritable", "full", "unknown"]
    reason: str = ""
    free_bytes: int | None = None


class Markers:
    """One node's markers. A folder that is still to be made is stood in for by its nearest parent."""

    def __init__(self, token: str, node_rank: int) -> None:
        if not TOKEN.fullmatch(token):
            raise ValueError("malformed marker")
        self._token, self._node_rank = token, node_rank
        self._written: set[str] = set()
        self._removed = False

    def write(self, folder: str) -> FolderFacts:
        if "://" in folder:
            return FolderFacts(folder, "unknown", "it is no folder of the file system")
        home = _nearest_existing(folder)
        marker = self._marker(home, self._node_rank)
        try:
            # Two of the folders may be one.
            with suppress(FileExistsError), open(marker, "xb") as file:
                self._written.add(marker)
                file.write(bytes(_MARKER_BYTES))
        except OSError as error:
            reason = error.strerror or "it cannot be written"
            if not os.path.lexists(os.path.expanduser(folder)):
                reason = f"it cannot be made in {home}: {reason}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return FolderFacts(folder, "full", reason)
            # The job may outlast a passing fault of ours or of the server.
            passing = error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ETIMEDOUT)
            return FolderFacts(folder, "unknown" if passing else "unwritable", reason)
        finally:
            if self._removed:  # the check went on without waiting for this slow disk
                self.remove()
        return FolderFacts(folder, "writable", free_bytes=_free_bytes(home))

    def seek(self, folder: str, peers: Sequence[int], seconds: float) -> tuple[int, ...]:
        """The peers whose markers show within `seconds`, which allow for a client's cache."""
        deadline, unseen = time.monotonic() + seconds, set(peers)
        while True:
            home = _nearest_existing(folder)
            with suppress(OSError):
                os.scandir(home).close()  # opening a folder makes NFS ask the server again
            unseen = {peer for peer in unseen if not os.path.lexists(self._marker(home, peer))}
            if not unseen or time.monotonic() >= deadline:
                return tuple(peer for peer in peers if peer not in unseen)
            time.sleep(_POLL_SECONDS)

    def remove(self) -> None:
        self._removed = True
        for marker in list(self._written):
            with suppress(OSError):
                os.unlink(marker)

    def _marker(self, home: str, node_rank: int) -> str:
        return os.path.join(home, f".rankrun-{self._token}-{node_rank:d}")


def _nearest_existing(folder: str) -> str:
    path = os.path.join(os.getcwd(), os.path.expanduser(folder)).rstrip("/") or "/"
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _free_bytes(folder: str) -> int | None:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return None
    blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    return blocks * disk.f_frsize if disk.f_blocks else None  # a mounted bucket may report no size


_NEARLY_FULL_BYTES = 32 << 20
# Steps along the ring of nodes. The long ones bridge a whole rack that lacks the mount.
_STEPS = (1, 2, 3, 4, 16, 64, 256)


def match_folders(given: Mapping[Node, Sequence[FolderFacts]]) -> list[dict[Node, int]]:
    """For each folder, its position on each node that was given it. Mount points may differ by host."""
    paths = {node: [facts.path for facts in folders] for node, folders in given.items() if folders}
    by_position = len(set(map(len, paths.values()))) == 1 and len(set(map(frozenset, paths.values()))) > 1
    matched: dict[int | str, dict[Node, int]] = {}
    for node, of_node in paths.items():
        for position, path in enumerate(of_node):
            matched.setdefault(position if by_position else path, {})[node] = position
    return list(matched.values())


def pair_up(nodes: Collection[Node]) -> dict[Node, tuple[int, ...]]:
    """Whose markers each node looks for: at most 14, and each pair both ways."""
    ring = sorted(nodes, key=lambda node: node.node_rank)
    peers = {}
    for place, node in enumerate(ring):
        around = {ring[(place + way * step) % len(ring)].node_rank for step in _STEPS for way in (1, -1)}
        peers[node] = tuple(sorted(around - {node.node_rank}))
    return peers


def judge_writing(option: str, folder: Mapping[Node, FolderFacts], name_the_nodes: bool) -> list[Finding]:
    findings = []
    troubles = {node: trouble for node, facts in folder.items() if (trouble := _trouble(facts))}
    for (code, severity, what, remedy), nodes in group_nodes(troubles):
        facts = folder[nodes[0]]
        where = f" on {name_nodes(nodes)}" if name_the_nodes else ""
        detail = facts.reason or f"{_size(facts.free_bytes or 0)} free"
        message = f"{option} {facts.path} {what}{where}: {detail}"
        findings.append(finding_on(nodes, code, severity, message, advice(remedy, code)))
    return findings


def judge_sharing(path: str, seen: Mapping[Node, Collection[int]]) -> list[Finding]:
    """`seen` holds the node ranks whose markers each node found."""
    fix = advice("mount the same storage there on every host", "folder-not-shared")
    by_rank = {node.node_rank: node for node in seen}
    sights = {(node, by_rank[rank]) for node, ranks in seen.items() for rank in ranks if rank in by_rank}
    mutual = {(one, other) for one, other in sights if (other, one) in sights}
    # A marker that shows one way only may be an overlay, but also a slow cache.
    grades: tuple[tuple[set[tuple[Node, Node]], Severity, str], ...] = (
        (sights, "error", "is not the same storage"),
        (mutual, "warning", "shows new files one way only"),
    )
    for links, severity, what in grades:
        groups = [nodes for _, nodes in group_nodes(_islands(seen, links))]
        if odd := [node for nodes in groups[1:] for node in nodes]:
            shown = {
                node: "see each other's files" + f" (group {number})" * (number > 1)
                if len(nodes) > 1
                else "sees only its own files"
                for number, nodes in enumerate(groups, 1)
                for node in nodes
            }
            return shortfall(shown, odd, f"--shared-dir {path} {what}", "folder-not-shared", severity, fix)
    return []


def describe_room(folder: Collection[FolderFacts]) -> str:
    sizes = [facts.free_bytes for facts in folder if facts.free_bytes is not None]
    return f"{next(iter(folder)).path} has {_size(min(sizes))} free" if sizes else ""


def _trouble(facts: FolderFacts) -> tuple[str, Severity, str, str] | None:
    if facts.state == "unwritable":
        return "folder-unwritable", "error", "cannot be written", "check its path, mount and permissions"
    if facts.state == "full":
        return "folder-full", "error", "is full", "make room, or choose another folder"
    if facts.free_bytes is not None and facts.free_bytes < _NEARLY_FULL_BYTES:
        return "folder-full", "warning", "is nearly full", "make room, or choose another folder"
    return None


def _islands(nodes: Collection[Node], links: Collection[tuple[Node, Node]]) -> dict[Node, int]:
    neighbours: dict[Node, list[Node]] = {node: [] for node in nodes}
    for one, other in links:
        neighbours[one].append(other)
        neighbours[other].append(one)
    islands: dict[Node, int] = {}
    for start in nodes:
        reached = [start]
        while reached:
            if (node := reached.pop()) not in islands:
                islands[node] = start.node_rank
                reached += neighbours[node]
    return islands


def _size(size: int) -> str:
    return f"{size / (1 << 30):,.1f} GiB" if size >> 30 else f"{size / (1 << 20):.1f} MiB"
