"""Checks --shared-dir and --output-dir.

Each node writes a marker file, which shows that it can write there, and then looks for the markers of some
peers, which shows which hosts share the directory. The coordinator judges what the nodes report.
"""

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
from rankrun_preflight.symmetry.grouping import advice, finding_against, group_nodes

# The random part of a marker's name. It comes from the network, so it must not be able to name a path.
TOKEN = re.compile(r"[0-9a-f]{16}")
# An empty file would still fit on a full disk.
_MARKER_BYTES = 64 << 10
_POLL_SECONDS = 0.1
_NEARLY_FULL_BYTES = 32 << 20
# How far along the ring of nodes a node's peers are. The long steps bridge a whole rack that lacks the mount.
_STEPS = (1, 2, 3, 4, 16, 64, 256)


@dataclass(frozen=True)
class DirectoryFacts:
    """What one node found when it wrote to a directory. `reason` explains any state but "writable"."""

    path: str
    state: Literal["writable", "unwritable", "full", "unknown"]
    reason: str = ""
    free_bytes: int | None = None


class Markers:
    """One node's marker files. If a directory does not exist yet, its nearest existing parent is used."""

    def __init__(self, token: str, node_rank: int) -> None:
        if not TOKEN.fullmatch(token):
            raise ValueError("malformed marker")
        self._token, self._node_rank = token, node_rank
        self._written: set[str] = set()
        self._removed = False

    def write(self, directory: str) -> DirectoryFacts:
        if "://" in directory:
            return DirectoryFacts(directory, "unknown", "it is not a directory in the file system")
        existing = _nearest_existing(directory)
        marker = self._marker(existing, self._node_rank)
        try:
            # Two of the paths may name the same directory.
            with suppress(FileExistsError), open(marker, "xb") as file:
                self._written.add(marker)
                file.write(bytes(_MARKER_BYTES))
        except OSError as error:
            reason = error.strerror or "it cannot be written"
            if not os.path.lexists(os.path.expanduser(directory)):
                reason = f"it cannot be created in {existing}: {reason}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return DirectoryFacts(directory, "full", reason)
            # A transient error, here or on the file server, may be over by the time the job writes.
            is_transient = error.errno in (
                errno.EMFILE,
                errno.ENFILE,
                errno.ENOMEM,
                errno.EAGAIN,
                errno.ETIMEDOUT,
            )
            return DirectoryFacts(directory, "unknown" if is_transient else "unwritable", reason)
        finally:
            if self._removed:  # the check went on without waiting for this slow disk
                self.remove()
        return DirectoryFacts(directory, "writable", free_bytes=_free_bytes(existing))

    def seek(self, directory: str, peers: Sequence[int], seconds: float) -> tuple[int, ...]:
        """The peers whose markers appear within `seconds`. The wait allows for the client's cache."""
        deadline, unseen = time.monotonic() + seconds, set(peers)
        while True:
            existing = _nearest_existing(directory)
            with suppress(OSError):
                os.scandir(existing).close()  # opening a directory makes NFS ask the server again
            unseen = {peer for peer in unseen if not os.path.lexists(self._marker(existing, peer))}
            if not unseen or time.monotonic() >= deadline:
                return tuple(peer for peer in peers if peer not in unseen)
            time.sleep(_POLL_SECONDS)

    def remove(self) -> None:
        self._removed = True
        for marker in list(self._written):
            with suppress(OSError):
                os.unlink(marker)

    def _marker(self, existing: str, node_rank: int) -> str:
        return os.path.join(existing, f".rankrun-{self._token}-{node_rank:d}")


def _nearest_existing(directory: str) -> str:
    path = os.path.join(os.getcwd(), os.path.expanduser(directory)).rstrip("/") or "/"
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _free_bytes(directory: str) -> int | None:
    try:
        disk = os.statvfs(directory)
    except OSError:
        return None
    blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    return blocks * disk.f_frsize if disk.f_blocks else None  # a mounted bucket may report no size


def match_directories(given: Mapping[Node, Sequence[DirectoryFacts]]) -> list[dict[Node, int]]:
    """For each directory, its position on each node that was given it. Mount points may differ by host."""
    paths = {
        node: [facts.path for facts in directories] for node, directories in given.items() if directories
    }
    by_position = len(set(map(len, paths.values()))) == 1 and len(set(map(frozenset, paths.values()))) > 1
    matched: dict[int | str, dict[Node, int]] = {}
    for node, of_node in paths.items():
        for position, path in enumerate(of_node):
            matched.setdefault(position if by_position else path, {})[node] = position
    return list(matched.values())


def choose_peers(nodes: Collection[Node]) -> dict[Node, tuple[int, ...]]:
    """Chooses the peers whose markers each node looks for. There are at most 14, and the choice is mutual."""
    ring = sorted(nodes, key=lambda node: node.node_rank)
    peers = {}
    for place, node in enumerate(ring):
        around = {ring[(place + way * step) % len(ring)].node_rank for step in _STEPS for way in (1, -1)}
        peers[node] = tuple(sorted(around - {node.node_rank}))
    return peers


def check_writable(
    option: str, directory: Mapping[Node, DirectoryFacts], name_the_nodes: bool
) -> list[Finding]:
    """Findings for the nodes on which the directory is unwritable, full or nearly full."""
    findings = []
    problems = {node: problem for node, facts in directory.items() if (problem := _problem(facts))}
    for (code, severity, what, remedy), nodes in group_nodes(problems):
        facts = directory[nodes[0]]
        where = f" on {name_nodes(nodes)}" if name_the_nodes else ""
        detail = facts.reason or f"{_size(facts.free_bytes or 0)} free"
        message = f"{option} {facts.path} {what}{where}: {detail}"
        findings.append(finding_on(nodes, code, severity, message, advice(remedy, code)))
    return findings


def check_shared(path: str, seen: Mapping[Node, Collection[int]]) -> list[Finding]:
    """Checks that the directory is shared. `seen` has the node ranks whose markers each node found."""
    fix = advice("mount the same storage there on every host", "folder-not-shared")
    by_rank = {node.node_rank: node for node in seen}
    sightings = {(node, by_rank[rank]) for node, ranks in seen.items() for rank in ranks if rank in by_rank}
    mutual = {(one, other) for one, other in sightings if (other, one) in sightings}
    # A marker that is visible in one direction only may mean an overlay mount, or merely a slow cache.
    grades: tuple[tuple[set[tuple[Node, Node]], Severity, str], ...] = (
        (sightings, "error", "is not the same storage"),
        (mutual, "warning", "shows new files in one direction only"),
    )
    for links, severity, what in grades:
        groups = [nodes for _, nodes in group_nodes(_components(seen, links))]
        if odd := [node for nodes in groups[1:] for node in nodes]:
            shown = {node: _describe_group(n, nodes) for n, nodes in enumerate(groups, 1) for node in nodes}
            return finding_against(
                shown, odd, f"--shared-dir {path} {what}", "folder-not-shared", severity, fix
            )
    return []


def describe_free_space(directory: Collection[DirectoryFacts]) -> str:
    sizes = [facts.free_bytes for facts in directory if facts.free_bytes is not None]
    return f"{next(iter(directory)).path} has {_size(min(sizes))} free" if sizes else ""


def _describe_group(number: int, nodes: Sequence[Node]) -> str:
    if len(nodes) == 1:
        return "sees only its own files"
    return "see each other's files" if number == 1 else f"see each other's files (group {number})"


def _problem(facts: DirectoryFacts) -> tuple[str, Severity, str, str] | None:
    if facts.state == "unwritable":
        return "folder-unwritable", "error", "cannot be written", "check its path, mount and permissions"
    if facts.state == "full":
        return "folder-full", "error", "is full", "free some space, or choose another directory"
    if facts.free_bytes is not None and facts.free_bytes < _NEARLY_FULL_BYTES:
        return "folder-full", "warning", "is nearly full", "free some space, or choose another directory"
    return None


def _components(nodes: Collection[Node], links: Collection[tuple[Node, Node]]) -> dict[Node, int]:
    """Labels each node with its connected component."""
    neighbours: dict[Node, list[Node]] = {node: [] for node in nodes}
    for one, other in links:
        neighbours[one].append(other)
        neighbours[other].append(one)
    components: dict[Node, int] = {}
    for start in nodes:
        reached = [start]
        while reached:
            if (node := reached.pop()) not in components:
                components[node] = start.node_rank
                reached += neighbours[node]
    return components


def _size(size: int) -> str:
    return f"{size / (1 << 30):,.1f} GiB" if size >> 30 else f"{size / (1 << 20):.1f} MiB"
