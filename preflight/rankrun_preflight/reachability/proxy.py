"""Whether a proxy would catch the gRPC connection to JAX's coordinator. torch's store uses none."""

import contextlib
import ipaddress
from collections.abc import Mapping

from rankrun_preflight.findings import Finding

# gRPC reads only these spellings, in this order.
_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy")
_EXEMPTIONS = ("no_grpc_proxy", "no_proxy")
_THIS_HOST = ("localhost", "127.0.0.1", "::1")


def proxy_findings(environ: Mapping[str, str]) -> list[Finding]:
    """`environ` is a rank's own. A proxy's address may hold a password, so it is never shown."""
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
