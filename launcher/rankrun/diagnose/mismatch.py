"""Finds the positions at which the members of a group issued different calls."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from rankrun.core.snapshots import Call
from rankrun.diagnose.wait_graph import Process, WaitGraph

_BYTES = {"8": 1, "16": 2, "32": 4, "64": 8, "128": 16}
_ONLY_COPY = ("broadcast", "all_gather", "gather", "scatter", "all_to_all")
# torch makes NCCL's other collectives out of transfers, which a peer may answer with transfers of its own.
_PAIRED_BY_ORDER = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "barrier"}

# What the calls differ in. Calls with other "views" of as many bytes may be meant. So may a "barrier" that is
# answered by an all-reduce of one number, which is what NCCL's barrier is. The group stays in step.
About = Literal["operation", "data", "reduction", "views", "barrier"]
HARMLESS = ("views", "barrier")
_Gist = tuple[str, str, str, str]


@dataclass(frozen=True)
class Mismatch:
    """It is `proven` if it cannot end well. It is `complete` once every member that can has got there.

    Unlike calls have `paired` if they may have answered each other: NCCL pairs calls by their order alone.
    """

    group: str
    position: int
    about: About
    calls: dict[Process, Call]
    proven: bool
    complete: bool
    paired: bool = False

    @property
    def unaligns(self) -> bool:
        """Whether the group's later positions mean nothing."""
        return self.about == "operation" and not self.paired


def mismatches(wait_graph: WaitGraph) -> Iterator[Mismatch]:
    """The first of each kind in each group, and the first that is stuck."""
    for key, group in wait_graph.groups.items():
        if group.pace in ("host", "device"):
            yield from _in_group(wait_graph, key)


def are_alike(calls: Iterable[Call]) -> bool:
    """Whether they can be one position of a group."""
    return _difference(set(map(_gist, calls)), on_device=False) in (None, *HARMLESS)


def _in_group(wait_graph: WaitGraph, group: str) -> Iterator[Mismatch]:
    members = [p for p in wait_graph.members(group).values() if p and group in p.view.tracks]
    # Most ranks have the very same calls, so one of each kind is enough.
    views = {(id(p.view.calls), id(p.view.tracks[group])): p.view for p in members}.values()
    kinds = {
        (t.first, tuple(_gist(view.calls[i]) for i in t.calls))
        for view in views
        for t in [view.tracks[group]]
    }
    by_position: dict[int, set[_Gist]] = {}
    for first, gists in kinds:
        for position, gist in enumerate(gists, first):
            by_position.setdefault(position, set()).add(gist)
    found: set[About] = set()
    stuck_from = min((wait.first for p in members for wait in p.waits if wait.group == group), default=None)
    for position in sorted(position for position, gists in by_position.items() if len(gists) > 1):
        about = _difference(by_position[position], wait_graph.groups[group].pace == "device")
        is_first_stuck = about == "operation" and stuck_from is not None and position >= stuck_from
        if not about or (about in found and not is_first_stuck):
            continue
        stuck_from = None if is_first_stuck else stuck_from
        found.add(about)
        calls = {p: call for p in members if (call := p.call_at(group, position))}
        yield (mismatch := _judge(wait_graph, group, position, about, calls))
        if mismatch.unaligns:
            return


def _judge(
    wait_graph: WaitGraph, group: str, position: int, about: About, calls: dict[Process, Call]
) -> Mismatch:
    absent = wait_graph.absence(group, position)
    complete = not absent.vacant and all(process.is_over for process in absent.processes)
    proven = about not in HARMLESS
    if about != "operation" and about != "barrier" and len({c.operation for c in calls.values()}) > 1:
        # JAX's programs go by their names. Those that differ in name alone may well do the same.
        about, proven = "operation", len({call.terms for call in calls.values() if call.terms}) > 1
    elif about == "operation" and wait_graph.groups[group].pace == "device":
        # The host only queues its calls, and traced ones may never run. Only one that is stuck is proof.
        proven = complete and any(
            wait.group == group and wait.first <= position and wait.hold != "none"
            for process in calls
            for wait in process.waits
            if wait.known or wait.hold != "possible"
        )
    families = {call.family.partition(" ")[0] for call in calls.values()}
    paired = about in ("operation", "barrier") and not proven and families <= _PAIRED_BY_ORDER
    return Mismatch(group, position, about, calls, proven, complete, paired)


def _difference(gists: Collection[_Gist], on_device: bool) -> About | None:
    families, terms, forms, reductions = ({t for t in texts if t} for texts in zip(*gists, strict=True))
    if len(families) > 1:
        is_one_number = all(text.endswith(" 1") and _size(text) in (1, 4) for text in terms)
        pairs_up = on_device and families == {"barrier", "all_reduce"} and is_one_number
        return "barrier" if pairs_up else "operation"
    if len(terms) > 1:
        sizes, only_copies = {_size(text) for text in terms}, "".join(families).startswith(_ONLY_COPY)
        widths = {_size(f"{text} 1") for text in terms if not text.startswith("uint8")}
        if len(sizes) > 1 or (sizes == {None} and (len(widths) > 1 or not only_copies)):
            return "data"
        if sum(not text.startswith("uint8") for text in terms) > 1:  # raw bytes agree with any type
            return "views" if only_copies else "data"
    if len(reductions) > 1:
        return "reduction"
    if len(forms) > 1:
        # Elements are added up by their place in memory, so a transposed shape gives nonsense.
        axes = {tuple(sorted(text.strip("[]").split(", "))) for text in forms}
        return "data" if len(axes) == 1 else "views"
    return None


def _gist(call: Call) -> _Gist:
    return call.family, call.terms, call.form, call.reduction


def _size(terms: str) -> int | None:
    dtype, _, count = terms.partition(" ")
    width = _BYTES.get(dtype.partition("_")[0].lstrip("abcdefghijklmnopqrstuvwxyz"), 1)
    return width * int(count) if count.isdecimal() else None
