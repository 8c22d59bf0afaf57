"""Judges --shared-dir and --output-dir from what each node wrote and saw."""

from collections.abc import Collection, Mapping, Sequence

from rankrun_preflight.findings import Finding, Severity
from rankrun_preflight.hosts import Node, finding_on, name_nodes
from rankrun_preflight.symmetry.grouping import advice, group_nodes, shortfall
from rankrun_preflight.symmetry.markers import FolderFacts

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
