"""The benchmark's ranks: processes that open the job's devices, and measure what the coordinator asks for.

`worker` is an agent's handle on one, and `worker_main` is the process. Each framework has a module here that
implements `Backend`, and only the workers import those.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from rankrun_preflight.benchmark import AllReduce, Device, Matmul

# The matrix holds whole numbers up to this size. Every sum of products is then exact even in float16, which
# holds whole numbers up to 2048: eleven standard deviations for the largest matrix.
LARGEST_ENTRY = 2
# The CPU checks the product by multiplying it with a vector (Freivalds' method), this many rows at a time.
ROWS_AT_ONCE = 256

Action = Literal["open", "matmul", "all-reduce", "disconnect", "release"]


@dataclass(frozen=True)
class Task:
    """One step of the benchmark. `number` differs for each, and `group` has the ranks of an all-reduce."""

    action: Action
    number: int
    size: int = 0
    group: tuple[int, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """What a rank reports after its start and after each task.

    If it is `broken`, its `error` says nothing about the hardware.
    """

    rank: int
    backend: str = ""
    devices: tuple[Device, ...] = ()
    matmuls: tuple[Matmul, ...] = ()
    all_reduce: AllReduce | None = None
    error: str = ""
    broken: bool = False


class Product(Protocol):
    """The square of a random matrix, on one device. Every method waits for the device."""

    dtype: str

    def multiply(self) -> None:
        """Computes the product again."""

    def verify(self) -> bool:
        """Whether the latest product agrees with a computation on the CPU. It is kept for `is_unchanged`."""

    def is_unchanged(self) -> bool:
        """Whether the latest product equals the one that was verified."""


class Group(Protocol):
    """Some ranks, which all call the same methods in the same order. Every method waits for the devices."""

    devices: int

    def allocate(self, size: int) -> None:
        """Gives each device a message of `size` bytes."""

    def all_reduce(self) -> None:
        """Sums the messages."""

    def verify(self) -> bool:
        """Whether an all-reduce of known messages gives the right sum on this rank."""

    def largest(self, value: float) -> float:
        """The largest of the ranks' values."""


class Backend(Protocol):
    """A rank's use of its framework. Making one joins the other ranks, and opens the rank's devices."""

    name: str
    devices: Sequence[Device]

    def __init__(self, traits: Collection[str]) -> None: ...

    def product(self, device: int, size: int) -> Product:
        """Prepares a product on the device with this index in `devices`."""

    def connect(self, ranks: Sequence[int], name: str) -> Group:
        """Forms a group. No other group has this `name`."""

    def disconnect(self) -> None:
        """Closes the last group, once all its ranks have finished."""

    def release(self) -> None:
        """Releases the devices as an exiting job would."""
