"""This host's addresses, and how gloo and NCCL choose among them."""

import contextlib
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_NCCL_DEFAULT_ORDER = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")


@dataclass(frozen=True)
class Interface:
    name: str
    address: str


def read_interfaces() -> list[Interface]:
    """One entry for each address, IPv4 first, as `getifaddrs` gives them to the frameworks."""
    import psutil

    found = psutil.net_if_addrs()
    return [
        Interface(name, entry.address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in found.items()
        for entry in entries
        if entry.family == family
    ]


def hostname_address() -> str:
    """Gloo's default: the first address of the host's name that can be bound. It may wait for DNS."""
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(
            socket.gethostname(), 0, type=socket.SOCK_STREAM
        ):
            with contextlib.suppress(OSError), socket.socket(family, kind) as trial:
                trial.bind(address)
                return str(address[0])
    return ""


def address_of(name: str, interfaces: Sequence[Interface]) -> str:
    return next((interface.address for interface in interfaces if interface.name == name), "")


def nccl_candidates(environ: Mapping[str, str], interfaces: Sequence[Interface]) -> list[Interface]:
    """The interfaces that NCCL would consider, each once. It starts up over the first."""
    family = environ.get("NCCL_SOCKET_FAMILY")
    usable = [i for i in interfaces if family != ("AF_INET" if ":" in i.address else "AF_INET6")]
    chosen = environ.get("NCCL_SOCKET_IFNAME", "")
    for rule in (chosen,) if len(chosen) > 1 else _NCCL_DEFAULT_ORDER:
        if names := dict.fromkeys(i.name for i in usable if _matches(rule, i.name)):
            return [Interface(name, address_of(name, usable)) for name in names]
    return []


def _matches(rule: str, name: str) -> bool:
    excludes, rule = rule.startswith("^"), rule.removeprefix("^")
    exact, words = rule.startswith("="), filter(None, rule.removeprefix("=").split(","))
    return excludes != any(name == word if exact else name.startswith(word) for word in words)
