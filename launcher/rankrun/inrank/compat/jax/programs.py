"""Reads from a compiled program's HLO which processes it exchanges data with, and in which collectives.

A computation over global arrays often exchanges nothing, and it is then correct for one process to run it
alone.
"""

import ast
import re
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...recorder import Call

_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|(?:ragged-)?all-to-all|reduce-scatter|collective-(?:permute|broadcast))"
    r"(?:-start)?\("
)
_GROUPS = re.compile(
    r"(?:replica_groups|source_target_pairs)=(?:(?P<listed>\{[{}\d,]*\})"
    r"|\[\d+,(?P<width>\d+)\]<=(?P<iota>\[[\d,]+\](?:T\([\d,]+\))?)"
    r"|mesh\[(?P<mesh>[^]]*)\](?:, device_ids=\((?P<ids>\S+)\))? \{(?P<axes>[^}]*)\})"
)
_TYPE = re.compile(r"\w+\[[\d,]*\]")
_KINDS_SHOWN = 3
_EVERY_DEVICE = "every device"
_ACROSS_PARTITIONS = ("all-reduce", "all-gather", "reduce-scatter")


def cross_process_collectives(
    name: str, hlo: str, processes: "Sequence[int]", process: int
) -> "tuple[list[int], Call] | None":
    """The processes that the program connects to `process`, and its collectives as one call, or None.

    `processes` gives the process of each device. Raises ValueError for an unknown form of replica groups.
    """
    if "xla_megascale_runtime" in hlo:  # transfers between TPU slices, whose peers we cannot read
        return sorted(set(processes)), Call(f"`{name}`", "multislice", "", name, "an exchange between slices")
    found, partners = _find_collectives(hlo, processes)
    members = _connected_to(process, [each for key in {key for key, _, _ in found} for each in partners[key]])
    ours = sorted(
        (kind, types, count)
        for (groups_text, kind, types), count in found.items()
        if any(each & members for each in partners[groups_text])
    )
    if not ours:
        return None
    totals: Counter[tuple[str, str]] = Counter()
    for kind, types, count in ours:
        totals[kind, types] += count
    family = " ".join(sorted(kind for kind, _ in totals.elements()))
    terms = [
        f"{count} x {kind} {types}" if count > 1 else f"{kind} {types}"
        for (kind, types), count in totals.items()
    ]
    detail = ", ".join(terms[:_KINDS_SHOWN])
    if len(terms) > _KINDS_SHOWN:
        detail += ", ..."
    return sorted(members), Call(f"`{name}`", family, ", ".join(terms), name, detail)


def _find_collectives(
    hlo: str, processes: "Sequence[int]"
) -> "tuple[Counter[tuple[str, str, str]], dict[str, list[set[int]]]]":
    """Counts the collectives by replica groups, kind and result types, and maps replica groups to processes.

    The replica groups are keyed by their text. Groups that lie within one process are left out of the map.
    """
    partners = {_EVERY_DEVICE: [set(processes)] if len(set(processes)) > 1 else []}
    found: Counter[tuple[str, str, str]] = Counter()
    for line in hlo.splitlines():
        if ("replica_groups=" in line or "source_target_pairs=" in line) and (op := _COLLECTIVE.search(line)):
            if not (groups := _GROUPS.search(line)):
                raise ValueError(f"unknown replica groups in {op[2]}")
            # With a channel id and without global device ids, the single replica group spans all partitions.
            is_of_replicas = "channel_id=" in line and "use_global_device_ids=true" not in line
            has_all = is_of_replicas and groups[0] == "replica_groups={{0}}" and op[2] in _ACROSS_PARTITIONS
            key = _EVERY_DEVICE if has_all else groups[0]
            if key not in partners:
                of_groups = (
                    {processes[device] for device in each} for each in _device_groups(groups, len(processes))
                )
                partners[key] = [each for each in of_groups if len(each) > 1]
            found[key, op[2], " ".join(_TYPE.findall(op[1]))] += 1
    return found, partners


def _connected_to(process: int, sets: "list[set[int]]") -> "set[int]":
    """The processes that are linked to `process` through any chain of overlapping sets."""
    members, size = {process}, 0
    while size < len(members):
        size = len(members)
        for each in sets:
            if not members.isdisjoint(each):
                members |= each
    return members


def _device_groups(groups: "re.Match[str]", count: int) -> "list[list[int]]":
    """The device ids of each replica group, which HLO spells as a list, an iota or mesh axes."""
    if groups["listed"]:
        listed: list[list[int]] = ast.literal_eval(groups["listed"].replace("{", "[").replace("}", "]"))
        return listed or [list(range(count))]
    if groups["iota"]:
        return list(_iota(groups["iota"]).reshape(-1, int(groups["width"])).tolist())
    numpy = sys.modules["numpy"]
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", groups["mesh"])}
    ids = groups["ids"] or f"[{numpy.prod(list(sizes.values()))}]"
    order = _iota(ids) if ids.startswith("[") else numpy.array(ids.split(","), int)
    # Devices are in one group if they differ only along the named axes. 'x':(2)4 names a part of one axis.
    places = dict(zip(sizes, numpy.unravel_index(numpy.arange(order.size), list(sizes.values()))))  # noqa: B905
    for name, before, size in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", groups["axes"]):
        length = int(size or sizes[name])
        stride = sizes[name] // (int(before or 1) * length)
        places[name] = places[name] - places[name] // stride % length * stride
    by_rest: dict[Any, list[int]] = {}
    for device, *rest in zip(order.ravel().tolist(), *(place.tolist() for place in places.values())):  # noqa: B905
        by_rest.setdefault(tuple(rest), []).append(device)
    return list(by_rest.values())


def _iota(text: str) -> Any:
    """The array of device ids for an iota such as [2,4]T(1,0)."""
    numpy = sys.modules["numpy"]
    shape, _, transposition = text.partition("T")
    lengths = [int(length) for length in re.findall(r"\d+", shape)]
    ids = numpy.arange(numpy.prod(lengths)).reshape(lengths)
    return ids.transpose([int(axis) for axis in re.findall(r"\d+", transposition)]) if transposition else ids
