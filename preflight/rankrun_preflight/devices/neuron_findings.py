"""Whether an instance and a model support a TP degree and a worker count.

AWS's lists disagree with each other and with neuronx-distributed, so all of this only warns.
"""

from collections.abc import Iterable, Iterator

from rankrun_preflight.devices.demand import Demand
from rankrun_preflight.devices.facts import Inventory
from rankrun_preflight.findings import Finding
from rankrun_preflight.neuron.instances import FAMILIES, cores_of, family_of

# By family and logical core size. A pair that is absent has no published list.
TP_DEGREES = {
    ("inf2", 1): (1, 2, 4, 8, 12, 24),
    ("trn1", 1): (1, 2, 4, 8, 16, 32),
    ("trn2", 2): (1, 2, 4, 8, 16, 32, 64),
    ("trn2", 1): (1, 2, 4, 8, 16, 32, 64, 128),
}
WORKER_COUNTS = {("trn1", 1): (1, 2, 8, 32), ("trn2", 2): (1, 4, 16, 32, 64)}


def neuron_findings(inventory: Inventory, demand: Demand) -> Iterator[Finding]:
    """About this host's Neuron devices, or else about the instance that the job names."""
    if inventory.kind == "neuron":
        if not demand.may_use_device or (demand.runtime == "torch" and not demand.needs_device):
            return
        family, size, cores = inventory.family, inventory.logical_core_size, inventory.count or None
        name = inventory.instance_type or family or "Neuron"
    elif family := family_of(demand.named_device):
        default = FAMILIES[family].default_core_size
        size = min(inventory.settings.logical_core_size or default, default)
        name, cores = demand.named_device.strip(), cores_of(demand.named_device, size)
    else:
        return
    listed = TP_DEGREES.get((family, size), ())
    degrees = [degree for degree in listed if not cores or degree <= cores]
    yield from _tp_findings(name, degrees, demand)
    counts = WORKER_COUNTS.get((family, size), ())
    # One TP group alone is as valid as its degree, except that trn1 spreads a group of 4 over a whole host.
    one_group = demand.nproc == demand.tp and demand.tp in degrees and (family, demand.tp) != ("trn1", 4)
    if not demand.may_use_device or demand.drives_many or one_group:
        return
    if cores and demand.nproc > cores and inventory.kind == "neuron":
        return  # too-many-ranks says it better
    counts = tuple(count for count in counts if not cores or count <= cores)
    if counts and demand.nproc not in counts:
        yield Finding(
            "neuron-workers-unsupported",
            "warning",
            f"{name} is not known to support {demand.nproc} workers on a host\n"
            "Collectives need a group of cores that are wired to each other.",
            f"use --nproc-per-node {_either(counts)}.",
        )


def _tp_findings(name: str, degrees: list[int], demand: Demand) -> Iterator[Finding]:
    if demand.tp < 1:
        return
    candidates = degrees or range(1, min(demand.heads or demand.kv_heads or 1, 128) + 1)
    fix = f"use a TP degree of {_either(tp for tp in candidates if not _uneven_heads(tp, demand))}."
    if degrees and demand.tp not in degrees:
        message = f"{name} is not known to support a TP degree of {demand.tp}"
        yield Finding("neuron-tp-unsupported", "warning", message, fix)
    elif heads := _uneven_heads(demand.tp, demand):
        message = (
            f"a TP degree of {demand.tp} does not split the model's {heads} evenly\n"
            "This works only if the script pads or copies heads."
        )
        yield Finding("neuron-heads-uneven", "warning", message, fix)


def _uneven_heads(tp: int, demand: Demand) -> str:
    if demand.heads and demand.heads % tp:
        return f"{demand.heads} attention heads"
    # With fewer KV heads than ranks, each is copied to a whole number of ranks.
    if demand.kv_heads and demand.kv_heads % tp and tp % demand.kv_heads:
        return f"{demand.kv_heads} KV heads"
    return ""


def _either(numbers: Iterable[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last
