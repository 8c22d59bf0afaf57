"""This host's network addresses, how gloo and NCCL choose among them, and proxies that would block JAX."""

import contextlib
import ipaddress
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankrun_preflight.findings import Finding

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
    """Gloo's default address: the first one of the hostname that can be bound. This may wait for DNS."""
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(
            socket.gethostname(), 0, type=socket.SOCK_STREAM
        ):
            with contextlib.suppress(OSError), socket.socket(family, kind) as candidate:
                candidate.bind(address)
                return str(address[0])
    return ""


def address_of(name: str, interfaces: Sequence[Interface]) -> str:
    return next((interface.address for interface in interfaces if interface.name == name), "")


def nccl_candidates(environ: Mapping[str, str], interfaces: Sequence[Interface]) -> list[Interface]:
    """The interfaces that NCCL would consider, each once. It bootstraps over the first."""
    family = environ.get("NCCL_SOCKET_FAMILY")
    usable = [i for i in interfaces if family != ("AF_INET" if ":" in i.address else "AF_INET6")]
    chosen = environ.get("NCCL_SOCKET_IFNAME", "")
    for rule in (chosen,) if len(chosen) > 1 else _NCCL_DEFAULT_ORDER:
        if names := dict.fromkeys(i.name for i in usable if _matches(rule, i.name)):
            return [Interface(name, address_of(name, usable)) for name in names]
    return []


def _matches(rule: str, name: str) -> bool:
    """Whether an interface matches a value of NCCL_SOCKET_IFNAME."""
    excludes, rule = rule.startswith("^"), rule.removeprefix("^")
    exact, words = rule.startswith("="), filter(None, rule.removeprefix("=").split(","))
    return excludes != any(name == word if exact else name.startswith(word) for word in words)


# Whether a proxy would intercept the gRPC connection to JAX's coordinator. torch's store ignores proxies.

# gRPC reads only these spellings, in this order.
_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy")
_EXEMPTIONS = ("no_grpc_proxy", "no_proxy")
_THIS_HOST = ("localhost", "127.0.0.1", "::1")


def proxy_findings(environ: Mapping[str, str]) -> list[Finding]:
    """Warns of a proxy in a rank's environment. Its address may hold a password, so it is never shown."""
    proxy = next((name for name in _PROXIES if name in environ), "")
    if not environ.get(proxy):
        return []
    exemptions = next((name for name in _EXEMPTIONS if name in environ), _EXEMPTIONS[0])
    entries = [entry.strip() for entry in environ.get(exemptions, "").split(",") if entry.strip()]
    address = environ.get("JAX_COORDINATOR_ADDRESS", "")
    host = (address.rpartition(":")[0] or address).strip("[]")
    # Where JAX finds the coordinator by itself, any entry beyond the local host may be the right one.
    if any(_covers(entry, host) if host else entry not in _THIS_HOST for entry in entries):
        return []
    message = f"{proxy} would send the connection to JAX's coordinator through a proxy, where it may hang"
    fix = f"add {host or 'the hosts of the job'} to {exemptions}, or unset {proxy}."
    return [Finding("proxy-in-the-way", "warning", message, fix)]


def _covers(entry: str, host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return entry == "*" or host.lower().endswith(entry.lower())
