"""The facts of the mesh test, in which hosts dial each other on random ports and send a payload."""

import ipaddress
from dataclasses import dataclass
from typing import Literal

# Who dials whom, by position. The payload goes the same way.
Pair = tuple[int, int]
# `unsure` says nothing about the network: one of the two launchers was busy, or at fault.
Outcome = Literal["ok", "silent", "rejected", "stalled", "unsure"]
Transport = Literal["gloo", "nccl", "unknown"]


@dataclass(frozen=True)
class Station:
    """Where one launcher listens for the test. Without an `address` it takes no part.

    Launchers with the same `network` share a loopback. `origin` says how the address was chosen, and `guess`
    why the framework might choose another. It is `proven` if the control connection uses it too.
    `cured_with` is the interface that gloo was given in place of loopback.
    """

    network: str = ""
    address: str = ""
    port: int = 0
    transport: Transport = "unknown"
    origin: str = ""
    guess: str = ""
    proven: bool = False
    cured_with: str = ""

    def __post_init__(self) -> None:
        if self.address:
            ipaddress.ip_address(self.address)
        if not 0 <= self.port < 1 << 16:
            raise ValueError("no such port")

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.address)


@dataclass(frozen=True)
class Attempt:
    """`pace` is the seconds that a MiB took, and `echo` those that a small exchange took."""

    source: int
    target: int
    outcome: Outcome
    pace: float = 0.0
    echo: float = 0.0

    @property
    def pair(self) -> Pair:
        return self.source, self.target

    @property
    def failed(self) -> bool:
        return self.outcome not in ("ok", "unsure")


def is_loopback(address: str) -> bool:
    return bool(address) and ipaddress.ip_address(address).is_loopback
