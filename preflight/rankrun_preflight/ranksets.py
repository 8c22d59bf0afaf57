"""Ranks, nodes and hosts: the names that mean a rank, and short forms such as "0-3,7" and "gpu[01-04]"."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rankrun_preflight.findings import Finding, Location, Severity

MAX_RANK = (1 << 20) - 1
HOST_NAME = re.compile(r"[\w.:%-]{1,255}")

# The environment variables that every rank gets. The scan's table lists those of other launchers too.
RANK_VARIABLE, WORLD_SIZE_VARIABLE = "RANK", "WORLD_SIZE"
LAUNCHER_VARIABLES = (RANK_VARIABLE, "LOCAL_RANK", WORLD_SIZE_VARIABLE)
# Patterns for the two halves of a setting's name that means a rank, such as `node_rank` or `process_id`.
RANK_NAME_PREFIXES = "node|machine|host|process|worker|local"
RANK_NAME_SUFFIXES = "rank|id|index"

_MAX_PARTS_SHOWN = 8
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")
_NUMBERED_HOST = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)")


def parse_ranks(text: str) -> frozenset[int]:
    """Parses a list such as "0-3,7". Raises ValueError with a message for the user."""
    spans = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        if not match:
            raise ValueError(f"{part.strip()!r} is not a rank or a range; write ranks like 0-3,7")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"the range {part.strip()} runs backwards")
        if last > MAX_RANK:
            raise ValueError(f"rank {last} is past the limit of {MAX_RANK}")
        spans.append((first, last))
    ranks: set[int] = set()
    covered = -1  # overlapping ranges are expanded once
    for first, last in sorted(spans):
        ranks.update(range(max(first, covered + 1), last + 1))
        covered = max(covered, last)
    return frozenset(ranks)


def format_ranks(ranks: Iterable[int]) -> str:
    """The ranks in the form that `parse_ranks` reads. It is never shortened."""
    return ",".join(_spans(ranks))


def name_ranks(ranks: Iterable[int], noun: str = "rank") -> str:
    """Names ranks in a message: "rank 2", "ranks 0-3,7" or "ranks 0,8,...,504". It always fits on a line."""
    unique = sorted(set(ranks))
    if len(unique) == 1:
        return f"{noun} {unique[0]}"
    spans = _spans(unique)
    if len(spans) > _MAX_PARTS_SHOWN and len({b - a for a, b in itertools.pairwise(unique)}) == 1:
        return f"{noun}s {unique[0]},{unique[1]},...,{unique[-1]}"
    return f"{noun}s {_shorten(spans, len(unique))}"


def name_hosts(hosts: Iterable[str]) -> str:
    """Names hosts in a message, as in "gpu[01-04],login". A long list is shortened."""
    unique = sorted(set(hosts))
    families: dict[tuple[str, int, str], list[int]] = {}
    parts = []
    for host in unique:
        if match := _NUMBERED_HOST.fullmatch(host):
            families.setdefault((match[1], len(match[2]), match[3]), []).append(int(match[2]))
        else:
            parts.append(host)
    for (stem, width, tail), numbers in families.items():
        text = _shorten(_spans(numbers, width), len(numbers))
        parts.append(f"{stem}{text}{tail}" if len(numbers) == 1 else f"{stem}[{text}]{tail}")
    return _shorten(sorted(parts), len(unique))


def _spans(numbers: Iterable[int], width: int = 0) -> list[str]:
    spans: list[list[int]] = []
    for number in sorted(set(numbers)):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return [f"{a:0{width}}" if a == b else f"{a:0{width}}-{b:0{width}}" for a, b in spans]


def _shorten(parts: list[str], total: int) -> str:
    if len(parts) <= _MAX_PARTS_SHOWN:
        return ",".join(parts)
    return f"{','.join(parts[:_MAX_PARTS_SHOWN])},... ({total} in all)"


@dataclass(frozen=True)
class Node:
    """One launcher's share of the job. Several nodes may share a host."""

    host: str
    node_rank: int
    first_rank: int
    nproc: int

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.nproc)


def name_nodes(nodes: Sequence[Node]) -> str:
    return f"{name_ranks((n.node_rank for n in nodes), 'node')} ({name_hosts(n.host for n in nodes)})"


def host_names(hosts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(hosts)))


def finding_on(
    nodes: Sequence[Node],
    code: str,
    severity: Severity,
    message: str,
    fix: str = "",
    locations: tuple[Location, ...] = (),
) -> Finding:
    """A finding for which all ranks of these nodes are at fault."""
    ranks = tuple(sorted(rank for node in nodes for rank in node.ranks))
    return Finding(code, severity, message, fix, ranks, host_names(n.host for n in nodes), locations)
