"""`--numa-binding`: the CPUs near each rank's GPU, read from sysfs."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rankrun_preflight.ranksets import parse_ranks

MODES = ("node", "socket", "exclusive", "core-complex")


def cpus_by_gpu(
    mode: str, bus_ids: Sequence[str], allowed: set[int], sysfs: Path = Path("/sys")
) -> list[frozenset[int]]:
    """The CPUs to bind each GPU's rank to. Raises ValueError or OSError if the machine does not allow it."""
    topology = _Topology(sysfs)
    nodes = [topology.node_of(bus_id) for bus_id in bus_ids]
    bindings = []
    for gpu, node in enumerate(nodes):
        near = topology.cpus_of(node) & allowed
        position, sharers = nodes[:gpu].count(node), nodes.count(node)
        if mode == "socket":
            socket = topology.socket_of(min(topology.cpus_of(node)))
            cpus = {cpu for cpu in allowed if topology.socket_of(cpu) == socket}
        elif mode == "exclusive":
            cores = _partition(near, topology.core_of)
            if len(cores) < sharers:
                raise ValueError(f"NUMA node {node} has {len(cores)} usable CPU cores for {sharers} GPUs")
            each, spare = divmod(len(cores), sharers)
            start = position * each + min(position, spare)
            count = each + 1 if position < spare else each
            cpus = set().union(*cores[start : start + count])
        elif mode == "core-complex" and near:
            complexes = sorted(_partition(near, topology.last_cache_of), key=len, reverse=True)
            cpus = complexes[position % len(complexes)]
        else:
            cpus = set(near)
        if not cpus:
            raise ValueError(f"none of the CPUs near GPU {gpu} is in this process's CPU affinity")
        bindings.append(frozenset(cpus))
    return bindings


def _partition(cpus: frozenset[int], owner: Callable[[int], int]) -> list[set[int]]:
    groups: dict[int, set[int]] = {}
    for cpu in cpus:
        groups.setdefault(owner(cpu), set()).add(cpu)
    return [groups[key] for key in sorted(groups)]


class _Topology:
    """The machine's CPU topology. A core or a cache is identified by its lowest CPU."""

    def __init__(self, sysfs: Path) -> None:
        self._sysfs = sysfs
        self._cpus = sysfs / "devices/system/cpu"

    def node_of(self, bus_id: str) -> int:
        # A machine with one NUMA node reports -1.
        return max(0, int((self._sysfs / f"bus/pci/devices/{bus_id}/numa_node").read_text()))

    def cpus_of(self, node: int) -> frozenset[int]:
        return parse_ranks((self._sysfs / f"devices/system/node/node{node}/cpulist").read_text())

    def socket_of(self, cpu: int) -> int:
        return int((self._cpus / f"cpu{cpu}/topology/physical_package_id").read_text())

    def core_of(self, cpu: int) -> int:
        return min(parse_ranks((self._cpus / f"cpu{cpu}/topology/thread_siblings_list").read_text()))

    def last_cache_of(self, cpu: int) -> int:
        caches = (self._cpus / f"cpu{cpu}/cache").glob("index*")
        last = max(caches, key=lambda cache: int((cache / "level").read_text()))
        return min(parse_ranks((last / "shared_cpu_list").read_text()))
