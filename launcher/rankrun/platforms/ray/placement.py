"""Decides what to reserve on each Ray node, whether the cluster has it, and the order of the nodes.

These are pure functions, which do not import ray.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rankrun.runtimes import RUNTIMES
from rankrun_preflight.findings import Finding

# The resources that a placement group reserves on one node.
Bundle = dict[str, float]

# Ray's name for the devices that each word of --nproc-per-node counts.
ACCELERATORS = {"gpu": "GPU", "tpu": "TPU", "neuron": "neuron_cores"}
_SLICE_LABEL, _WORKER_LABEL = "ray.io/tpu-slice-name", "ray.io/tpu-worker-id"
_MAX_ROWS = 8


class Refusal(Exception):
    """A reason why the job cannot start on Ray."""

    def __init__(self, code: str, message: str, fix: str = "", hosts: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.finding = Finding(code, "error", message, fix, hosts=tuple(hosts))


def error_summary(error: BaseException) -> str:
    """The last lines of an error, since Ray wraps the cause in pages of traceback."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return "\n".join(lines[-3:]) or type(error).__name__


@dataclass(frozen=True)
class Request:
    """The options that the Ray transport needs. `nproc` and `runtime` are None unless they were given."""

    nnodes: int
    nproc: int | str | None = None
    resources: Mapping[str, float] = field(default_factory=dict)
    runtime: str | None = None
    join_timeout: float = 600
    shutdown_timeout: float = 30


@dataclass(frozen=True)
class Node:
    """A node of the Ray cluster."""

    host: str
    resources: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)
    id: str = ""

    def holds(self, bundle: Bundle) -> bool:
        return all(self.resources.get(name, 0) >= amount for name, amount in bundle.items())


def candidate_bundles(request: Request, nodes: Sequence[Node], may_grow: bool = False) -> list[Bundle]:
    """The bundles of which any one, reserved on every node, suits the job. Raises `Refusal`.

    There is more than one only if several TPU slices would do.
    """
    bundle = {name: amount for name, amount in request.resources.items() if amount}
    if "object_store_memory" in bundle:  # a placement group accepts it, and then a raylet crashes
        raise Refusal("ray-cannot-fit", "object_store_memory cannot be reserved", "change --ray-resources.")
    given = bool(bundle)
    kind = ACCELERATORS.get(str(request.nproc))
    if not given:
        kind = kind or _only_accelerator(request, nodes, may_grow)
    if kind and kind not in bundle:
        bundle[kind] = _device_count(kind, request, nodes, may_grow)
    bundle = bundle or {"CPU": _cpu_count(request, nodes)}
    if not may_grow and not fits(bundle, request.nnodes, nodes):
        raise Refusal(
            "ray-cannot-fit",
            f"the Ray cluster cannot fit this job\n{compare_with_cluster(bundle, request.nnodes, nodes)}",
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
    """The sort key that gives a node the same rank in every run, though Ray fills bundles in any order."""
    worker = node.labels.get(_WORKER_LABEL, "")
    name = [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", node.host)]
    return node.labels.get(_SLICE_LABEL, ""), int(worker) if worker.isdecimal() else -1, name, node.id


def describe_request(bundle: Bundle, nnodes: int) -> str:
    return f"{_count(nnodes, 'node')} with {_amounts(bundle)}"


def compare_with_cluster(bundle: Bundle, nnodes: int, nodes: Sequence[Node]) -> str:
    """A table of what the job asks for and what the cluster has."""
    names = dict.fromkeys([*bundle, "CPU", *ACCELERATORS.values()])
    hosts: dict[str, list[str]] = defaultdict(list)
    for node in sorted(nodes, key=host_order):
        has = {name: node.resources.get(name, 0) for name in names if name in {*bundle, *node.resources}}
        hosts[_amounts(has)].append(node.host)
    lines = [f"asked for  {describe_request(bundle, nnodes)}"]
    for has_text, group in sorted(hosts.items(), key=lambda item: -len(item[1]))[:_MAX_ROWS]:
        some = ", ".join(group[:3]) + (", ..." if len(group) > 3 else "")
        lines.append(f"it has     {_count(len(group), 'node')} with {has_text} ({some})")
    return "\n".join(lines)


def _only_accelerator(request: Request, nodes: Sequence[Node], may_grow: bool) -> str | None:
    """The cluster's kind of accelerator, if it has only one kind, and enough of it for the job."""
    kinds = [kind for kind in ACCELERATORS.values() if any(node.resources.get(kind) for node in nodes)]
    if request.nproc == "cpu" or len(kinds) != 1:
        return None
    # A TPU host's chips are all reserved, whatever the number of ranks.
    needed = request.nproc if isinstance(request.nproc, int) and kinds != ["TPU"] else 1
    return kinds[0] if _most(kinds[0], 1 if may_grow else request.nnodes, nodes) >= needed else None


def _device_count(kind: str, request: Request, nodes: Sequence[Node], may_grow: bool) -> float:
    """How many accelerators of this kind to reserve on each node."""
    ranks = request.nproc or 1
    if isinstance(ranks, int) and kind != "TPU" and not _one_rank_may_drive_all(request):
        return ranks
    most = _most(kind, request.nnodes, nodes) or _most(kind, 1, nodes)
    if not most and may_grow:
        raise Refusal(
            "ray-cannot-fit",
            f"no node of the Ray cluster has {kind} yet, so there is nothing to count",
            f"say how many each node has, as in --ray-resources {kind}=4, and the autoscaler will be asked.",
        )
    return most or 1


def _one_rank_may_drive_all(request: Request) -> bool:
    """Whether the job has one rank on each node, which may use all of the node's devices."""
    if request.runtime:
        return (request.nproc or 1) == 1 and not RUNTIMES[request.runtime].uses_process_groups
    # A job that gives no number of ranks is usually a JAX job, with one process on each host.
    return not request.nproc


def _cpu_count(request: Request, nodes: Sequence[Node]) -> float:
    """How many CPUs to reserve. Ray only counts them, so a job may have more ranks than it reserves CPUs."""
    most = _most("CPU", request.nnodes, nodes) or _most("CPU", 1, nodes) or 1
    return most if isinstance(request.nproc, str) else min(request.nproc or 1, most)


def _most(name: str, nnodes: int, nodes: Sequence[Node]) -> float:
    """The largest amount of a resource that `nnodes` nodes each have."""
    amounts = sorted((node.resources.get(name, 0) for node in nodes), reverse=True)
    return amounts[nnodes - 1] if nnodes <= len(amounts) else 0


def _slices(nodes: Iterable[Node]) -> Counter[str]:
    """The number of hosts in each TPU slice."""
    return Counter(
        node.labels[_SLICE_LABEL] for node in nodes if node.labels.get(_SLICE_LABEL) in node.resources
    )


def _amounts(resources: Mapping[str, float]) -> str:
    return ",".join(f"{name}={amount:.12g}" for name, amount in resources.items())


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
