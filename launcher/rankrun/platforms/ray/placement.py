"""What to reserve on each node, whether the cluster has it, and the order of the nodes. No ray in here."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rankrun_preflight.findings import Finding

# A reason why the job cannot start on Ray.


class Refusal(Exception):
    def __init__(self, code: str, message: str, fix: str = "", hosts: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.finding = Finding(code, "error", message, fix, hosts=tuple(hosts))


def last_words(error: BaseException) -> str:
    """Ray wraps a cause in pages of traceback."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return "\n".join(lines[-3:]) or type(error).__name__


Bundle = dict[str, float]

KINDS = {"gpu": "GPU", "tpu": "TPU", "neuron": "neuron_cores"}
_SLICE, _WORKER = "ray.io/tpu-slice-name", "ray.io/tpu-worker-id"
_SHOWN = 8


@dataclass(frozen=True)
class Request:
    nnodes: int
    nproc: int | str | None = None
    resources: Mapping[str, float] = field(default_factory=dict)
    runtime: str | None = None
    patience: float = 600
    grace: float = 30


@dataclass(frozen=True)
class Node:
    host: str
    resources: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)
    id: str = ""

    def holds(self, bundle: Bundle) -> bool:
        return all(self.resources.get(name, 0) >= amount for name, amount in bundle.items())


def choices(request: Request, nodes: Sequence[Node], may_grow: bool = False) -> list[Bundle]:
    """Bundles, any one of which will do for all the job's nodes: several if several TPU slices would."""
    bundle = {name: amount for name, amount in request.resources.items() if amount}
    if "object_store_memory" in bundle:  # Ray takes it in a placement group, and then a raylet crashes
        raise Refusal("ray-cannot-fit", "object_store_memory cannot be reserved", "change --ray-resources.")
    given = bool(bundle)
    kind = KINDS.get(str(request.nproc))
    if not given:
        kind = kind or _only_kind(request, nodes, may_grow)
    if kind and kind not in bundle:
        bundle[kind] = _devices(kind, request, nodes, may_grow)
    bundle = bundle or {"CPU": _cpus(request, nodes)}
    if not may_grow and not fits(bundle, request.nnodes, nodes):
        raise Refusal(
            "ray-cannot-fit",
            f"the Ray cluster cannot fit this job\n{comparison(bundle, request.nnodes, nodes)}",
            "ask for less with --nnodes, --nproc-per-node or --ray-resources, or add nodes to the cluster.",
        )
    slices = _slices(node for node in nodes if node.holds(bundle)) if "TPU" in bundle else {}
    if not slices or not slices.keys().isdisjoint(bundle):
        return [bundle]
    # Each host advertises its slice's name as a resource.
    whole = [{**bundle, name: 1.0} for name, size in sorted(slices.items()) if size == request.nnodes]
    if whole or given:
        return whole or [bundle]
    sizes = " or ".join(map(str, sorted(set(slices.values()))))
    raise Refusal(
        "ray-cannot-fit",
        f"no TPU slice in the Ray cluster has {_count(request.nnodes, 'host')}, and a job needs a whole one",
        f"use --nnodes {sizes}, or take any hosts with --ray-resources TPU={bundle['TPU']:g}.",
    )


def fits(bundle: Bundle, nnodes: int, nodes: Sequence[Node]) -> bool:
    return sum(node.holds(bundle) for node in nodes) >= nnodes


def host_order(node: Node) -> tuple[str, int, list[tuple[str, int]], str]:
    """Ray fills bundles in any order, and a node should keep its rank from one run to the next."""
    worker = node.labels.get(_WORKER, "")
    name = [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", node.host)]
    return node.labels.get(_SLICE, ""), int(worker) if worker.isdecimal() else -1, name, node.id


def asked(bundle: Bundle, nnodes: int) -> str:
    return f"{_count(nnodes, 'node')} with {_amounts(bundle)}"


def comparison(bundle: Bundle, nnodes: int, nodes: Sequence[Node]) -> str:
    names = dict.fromkeys([*bundle, "CPU", *KINDS.values()])
    hosts: dict[str, list[str]] = defaultdict(list)
    for node in sorted(nodes, key=host_order):
        has = {name: node.resources.get(name, 0) for name in names if name in {*bundle, *node.resources}}
        hosts[_amounts(has)].append(node.host)
    lines = [f"asked for  {asked(bundle, nnodes)}"]
    for has_text, group in sorted(hosts.items(), key=lambda item: -len(item[1]))[:_SHOWN]:
        some = ", ".join(group[:3]) + (", ..." if len(group) > 3 else "")
        lines.append(f"it has     {_count(len(group), 'node')} with {has_text} ({some})")
    return "\n".join(lines)


def _only_kind(request: Request, nodes: Sequence[Node], may_grow: bool) -> str | None:
    """The cluster's one kind of accelerator, if it has just one, and enough of it."""
    kinds = [kind for kind in KINDS.values() if any(node.resources.get(kind) for node in nodes)]
    if request.nproc == "cpu" or len(kinds) != 1:
        return None
    # TPU chips are reserved by the host, whatever the number of ranks.
    needed = request.nproc if isinstance(request.nproc, int) and kinds != ["TPU"] else 1
    return kinds[0] if _most(kinds[0], 1 if may_grow else request.nnodes, nodes) >= needed else None


def _devices(kind: str, request: Request, nodes: Sequence[Node], may_grow: bool) -> float:
    ranks = request.nproc or 1
    # An unknown runtime may be JAX, whose one process on each host is what no count usually means.
    one_drives_all = ranks == 1 and request.runtime != "torch" and bool(request.runtime or not request.nproc)
    if isinstance(ranks, int) and kind != "TPU" and not one_drives_all:
        return ranks
    most = _most(kind, request.nnodes, nodes) or _most(kind, 1, nodes)
    if not most and may_grow:
        raise Refusal(
            "ray-cannot-fit",
            f"no node of the Ray cluster has {kind} yet, so there is nothing to count",
            f"say how many each node has, as in --ray-resources {kind}=4, and the autoscaler will be asked.",
        )
    return most or 1


def _cpus(request: Request, nodes: Sequence[Node]) -> float:
    """Ray's CPUs are only bookkeeping, so more ranks than CPUs must not make a job unplaceable."""
    most = _most("CPU", request.nnodes, nodes) or _most("CPU", 1, nodes) or 1
    return most if isinstance(request.nproc, str) else min(request.nproc or 1, most)


def _most(name: str, nnodes: int, nodes: Sequence[Node]) -> float:
    """The most that each of `nnodes` nodes has."""
    amounts = sorted((node.resources.get(name, 0) for node in nodes), reverse=True)
    return amounts[nnodes - 1] if nnodes <= len(amounts) else 0


def _slices(nodes: Iterable[Node]) -> Counter[str]:
    return Counter(node.labels[_SLICE] for node in nodes if node.labels.get(_SLICE) in node.resources)


def _amounts(resources: Mapping[str, float]) -> str:
    return ",".join(f"{name}={amount:.12g}" for name, amount in resources.items())


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
