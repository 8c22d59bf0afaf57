"""What the benchmark measures, and what it measures on."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Device:
    """A device as one rank sees it. Ranks of a host that share a device report the same `identity`."""

    rank: int
    name: str  # such as "GPU 3" or "CPU"
    model: str
    identity: str = ""
    free_bytes: int | None = None
    uuid: str = ""

    @property
    def is_cpu(self) -> bool:
        return self.name == "CPU"


@dataclass(frozen=True)
class Host:
    """The ranks that count as one host. `label` tells apart nodes that have the same host name."""

    name: str
    label: str
    devices: tuple[Device, ...]

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(device.rank for device in self.devices))


@dataclass(frozen=True)
class Matmul:
    """The fastest of several products of two square matrices. It `is_correct` if all of them were."""

    device: Device
    size: int
    dtype: str
    seconds: float
    is_correct: bool

    @property
    def flops(self) -> float:
        return 2 * self.size**3 / self.seconds


@dataclass(frozen=True)
class AllReduce:
    """The fastest of several all-reduces of `size` bytes. `wrong_ranks` got a wrong sum."""

    devices: int
    size: int
    seconds: float
    wrong_ranks: tuple[int, ...] = ()

    @property
    def algorithm_bandwidth(self) -> float:
        return self.size / self.seconds

    @property
    def bus_bandwidth(self) -> float:
        """The bytes a second through each device's link, as nccl-tests defines it."""
        return self.algorithm_bandwidth * 2 * (self.devices - 1) / self.devices


# Two indexes into the hosts, the lower one first.
Pair = tuple[int, int]


@dataclass
class Results:
    """The best measurements so far. Hosts are keyed by their index.

    Each `slow_` field maps the confirmed outliers to the usual value, with which they were compared.
    """

    hosts: Sequence[Host]
    backend: str
    matmuls: dict[Device, Matmul] = field(default_factory=dict)
    within: dict[int, AllReduce] = field(default_factory=dict)
    pairs: dict[Pair, AllReduce] = field(default_factory=dict)
    overall: AllReduce | None = None
    slow_devices: dict[Device, float] = field(default_factory=dict)
    slow_within: dict[int, float] = field(default_factory=dict)
    slow_hosts: dict[int, float] = field(default_factory=dict)
    slow_links: dict[Pair, float] = field(default_factory=dict)

    @property
    def devices(self) -> list[Device]:
        return [device for host in self.hosts for device in host.devices]
