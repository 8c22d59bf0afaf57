"""Says in a few words what a process is doing."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rankrun.core.snapshots import Call
from rankrun.diagnose.wait_graph import Process, Waiter, WaitGraph
from rankrun_preflight.findings import Finding, Location, Severity
from rankrun_preflight.ranksets import format_ranks, host_names, name_hosts, name_ranks

# By a part of a frame, which is "file:line:function". The first that is anywhere in the stack counts.
_ACTIVITIES = (
    (
        "compiling",
        ("/torch/_dynamo/", "/torch/_inductor/", "/jax/_src/compiler.py", "neuronxcc", "libneuronxla"),
    ),
    (
        "loading a checkpoint",
        (":load_state", ":from_pretrained", ":load_checkpoint", ":restore", ":_load$", ":load_file"),
    ),
    ("saving", (":save$", ":_save", ":save_", ":_legacy_save", "/checkpoint/", ":savez", ":dump$")),
    ("waiting for its data loader", ("/torch/utils/data/", "/grain/", "/datasets/")),
    ("downloading", ("/huggingface_hub/", "/urllib", "/requests/", "/httpx/")),
    ("importing", ("<frozen importlib",)),
)
# Callers that say more than the operation that they issue.
_TELLING = ("sync_global_devices", "process_allgather", "broadcast_one_to_all", "assert_equal", "save")


def describe(call: Call, with_data: bool = False) -> str:
    """Such as "all_reduce of float32[4] (in backward)"."""
    text = call.operation + (f" of {call.detail}" if with_data and call.detail else "")
    if with_data and call.reduction not in ("", "sum"):
        text += f" with {call.reduction.upper()}"
    if call.family in ("rendezvous", "barrier") and call.detail:
        text = f"{call.operation} ({call.detail})"
    if call.operation.startswith("`_"):  # a library's private name says nothing
        return f"{call.called}()" if call.called else "a computation across processes"
    is_plain = not call.called or call.called.lstrip("i") in call.operation or call.operation[0] == "`"
    return text if is_plain and call.called not in _TELLING else f"{text}, from {call.called}()"


def waiting_in(wait_graph: WaitGraph, each: Waiter) -> str:
    group, members = wait_graph.groups[each.wait.group], wait_graph.members(each.wait.group)
    claim = each.process.claims[group.world]
    if each.call.family == "transfer":
        peer = min(members.keys() - {claim.rank}, default=claim.rank)
        tag = each.wait.group.rpartition("/")[0].rpartition("#")[2]
        direction = "to" if each.call.operation == "send" else "from"
        return f"in {each.call.operation} {direction} rank {peer}" + f", tag {tag}" * (tag != "0")
    among = f" among {wait_graph.name_members(each.wait.group)}" if len(members) < claim.size else ""
    return f"in {describe(each.call)}{among}"


def doing(wait_graph: WaitGraph, process: Process) -> str:
    view = process.view
    if each := wait_graph.longest_wait(process):
        return waiting_in(wait_graph, each)
    if view.condition in ("exiting", "ended"):
        return "ended with an error" if view.handling or process.has_fallen else "finished"
    if view.claims and all(claim.state == "left" for claim in view.claims):
        at_the_barrier = any("/jax/_src/distributed.py" in frame for frame in view.stack)
        return "finished the script, waiting to shut down" if at_the_barrier else "left the process group"
    if view.condition == "stopped":
        return f"stopped by a signal (resume it with: kill -CONT {view.pid})"
    if view.condition == "debugging":
        return "at a debugger's prompt"
    if view.awaits_child:
        return "waiting for a child process"
    return _activity(view.stack) + " in native code, holding the GIL" * (view.condition == "silent")


@functools.lru_cache(maxsize=64)
def _activity(stack: tuple[str, ...]) -> str:
    frames = "$".join(stack) + "$"
    return next((name for name, signs in _ACTIVITIES if any(sign in frames for sign in signs)), "running")


@functools.lru_cache(maxsize=256)
def shorts(sites: tuple[str, ...]) -> tuple[str, ...]:
    """Thousands of ranks have the same few."""
    return tuple(map(short, sites))


def short(site: str) -> str:
    return site.rpartition("/")[2]


# Sides: ranks that do the same thing at the same line. A message has a row for each, up to a screenful.

_MAX_ROWS = 8
_MAX_LOCATIONS = 8


@dataclass(eq=False)
class Side:
    """`site` is the user's lines, innermost first."""

    doing: str
    site: tuple[str, ...]
    ranks: list[int] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)


def sides(described: Iterable[tuple[int, Process | None, str, tuple[str, ...]]]) -> list[Side]:
    """From each rank, its process, its doing and its site."""
    found: dict[tuple[str, tuple[str, ...]], Side] = {}
    for rank, process, text, site in described:
        # Hosts may keep the code in different folders.
        key = (text, shorts(site))
        side = found.get(key) or found.setdefault(key, Side(text, site))
        side.ranks.append(rank)
        side.processes += [process] if process else []
    return sorted(found.values(), key=lambda side: min(side.ranks))


def sides_of_ranks(wait_graph: WaitGraph, ranks: Iterable[int]) -> list[Side]:
    return sides((rank, *whereabouts(wait_graph, rank)) for rank in ranks)


def whereabouts(wait_graph: WaitGraph, rank: int) -> tuple[Process | None, str, tuple[str, ...]]:
    """A rank is spoken for by its process that has most to do with the others."""
    processes = wait_graph.by_rank.get(rank)
    if not processes:
        return None, "finished" if rank in wait_graph.ended else "running, out of the watch's sight", ()
    process = max(reversed(processes), key=_involvement) if processes[1:] else processes[0]
    if process.view.condition == "ended" and rank not in wait_graph.ended:
        return None, "running, out of the watch's sight", ()
    waiter = wait_graph.longest_wait(process)
    return process, doing(wait_graph, process), wait_graph.site_of(process, waiter.call if waiter else None)


def table(wait_graph: WaitGraph, shown: Sequence[Side]) -> list[str]:
    count = len(shown) if len(shown) == _MAX_ROWS + 1 else _MAX_ROWS  # one more takes no more room
    cells = [
        (
            name_ranks(side.ranks) + _indexes(side),
            f"({name_hosts(wait_graph.hosts[rank] for rank in side.ranks)})",
            side.doing,
            _where(wait_graph, side),
        )
        for side in shown[:count]
    ]
    widths = [max(len(row[column]) for row in cells) for column in range(2)]
    width = max((len(row[2]) for row in cells if row[3]), default=0)
    rows = [f"{a:{widths[0]}}  {b:{widths[1]}}  {c:{width}}  {d}".rstrip() for a, b, c, d in cells]
    if rest := [rank for side in shown[count:] for rank in side.ranks]:
        rows.append(f"and {name_ranks(rest)}, in {len(shown) - count} more places")
    return rows


def finding(
    wait_graph: WaitGraph,
    code: str,
    severity: Severity,
    paragraphs: Iterable[Iterable[str]],
    fix: str,
    ranks: Iterable[int],
    sites: Iterable[str],
) -> Finding:
    """The first paragraph is the headline."""
    headline, *rest = filter(None, map("\n".join, paragraphs))
    at_fault = tuple(sorted(set(ranks)))
    hosts = host_names(wait_graph.hosts[rank] for rank in at_fault)
    message = "\n".join([headline, "\n\n".join(rest)])
    return Finding(code, severity, message, fix, at_fault, hosts, locations(sites))


def locations(sites: Iterable[str]) -> tuple[Location, ...]:
    places = (site.rpartition(":") for site in dict.fromkeys(sites))
    known = [Location(file, int(line)) for file, _, line in places if line.isdecimal()]
    return tuple(known[:_MAX_LOCATIONS])


def _involvement(process: Process) -> tuple[bool, ...]:
    view = process.view
    return view.condition != "ended", bool(process.waits), not view.awaits_child, bool(process.claims)


def _indexes(side: Side) -> str:
    """Where the runtime numbers its processes otherwise. The script's own logs go by those numbers."""
    indexes = {process.index for process in side.processes}
    return f", process index {format_ranks(indexes)}" if not indexes <= set(side.ranks) else ""


def _where(wait_graph: WaitGraph, side: Side) -> str:
    if not side.site:
        return ""
    excerpt = wait_graph.excerpts.get(side.site[0])
    return f"{short(side.site[0])}  {excerpt.text if excerpt else ''}"
