"""Which address this node's ranks will listen on, and the cure if that is loopback."""

import contextlib
import hashlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rankrun.core.plan import Plan
from rankrun.runtimes.environment import NodePosition, Store, changes_for_rank
from rankrun.runtimes.setting import NodeContext
from rankrun_preflight.findings import CheckResult
from rankrun_preflight.reachability.mesh import MeshEndpoint, Transport, is_loopback
from rankrun_preflight.reachability.network import (
    Interface,
    address_of,
    hostname_address,
    nccl_candidates,
    proxy_findings,
    read_interfaces,
)

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_NCCL_OVERRIDES = ("NCCL_COMM_ID", "NCCL_CONF_FILE", "NCCL_OOB_NET_ENABLE")
_NCCL_FILES = ("/etc/nccl.conf", "~/.nccl.conf")


def locate(setting: NodeContext, control_address: str) -> MeshEndpoint:
    """The station, as yet without a port. `control_address` counts only if it is one of this host's."""
    interfaces, transport = read_interfaces(), _transport(setting)
    control = next((i for i in interfaces if i.address == control_address), Interface("", ""))
    station = MeshEndpoint(_network(), transport=transport)
    if setting.runtime == "torch" or transport == "gloo":  # beside NCCL, libraries make gloo groups too
        station = _for_gloo(station, setting, interfaces, control.name)
    if transport == "nccl":
        station = _for_nccl(station, setting, interfaces)
    elif transport == "unknown":
        guess = "the job may use another address, or other ports"
        station = replace(station, address=control.address, origin="the control connection", guess=guess)
    if station.address and ipaddress.ip_address(station.address).is_link_local and ":" in station.address:
        return replace(station, address="")  # it means nothing without an interface of the dialler's
    return replace(station, proven=station.address == control.address)


def _transport(setting: NodeContext) -> Transport:
    inventory, traits = setting.inventory, setting.traits
    has_gpus = inventory.has_gpus
    if setting.runtime == "torch":
        if has_gpus and ("nccl" in traits or "gloo" not in traits):
            return "nccl"
        return "gloo" if inventory.kind == "cpu" or "gloo" in traits else "unknown"
    if setting.runtime != "jax":
        return "unknown"
    if setting.wants_accelerator:
        return "nccl" if has_gpus else "unknown"
    on_cpu = setting.wants_cpu or not setting.environ.get("JAX_PLATFORMS")
    collectives = setting.environ.get("JAX_CPU_COLLECTIVES_IMPLEMENTATION", "gloo")
    return "gloo" if on_cpu and collectives == "gloo" else "unknown"


def _for_gloo(
    station: MeshEndpoint, setting: NodeContext, interfaces: Sequence[Interface], working: str
) -> MeshEndpoint:
    is_torch = setting.runtime == "torch"
    if is_torch and len(chosen := setting.environ.get(GLOO_INTERFACE, "")) > 1:
        address = address_of(chosen.split(",")[0], interfaces)
        return replace(station, address=address, origin=f"{GLOO_INTERFACE}={chosen}")
    # torch falls back to loopback for a name that does not resolve.
    address = hostname_address() or ("127.0.0.1" if is_torch else "")
    # A script may set the variable only where it is missing, and a cure would then overrule it.
    curable = is_torch and is_loopback(address) and "sets-network" not in setting.traits
    if curable and (cured := address_of(working, interfaces)) and not is_loopback(cured):
        return replace(station, address=cured, origin=f"{GLOO_INTERFACE}={working}", cured_with=working)
    return replace(station, address=address, origin="its hostname")


def _for_nccl(station: MeshEndpoint, setting: NodeContext, interfaces: Sequence[Interface]) -> MeshEndpoint:
    environ = setting.environ
    if not (candidates := nccl_candidates(environ, interfaces)):
        return replace(station, address="")
    overridden = any(map(environ.get, _NCCL_OVERRIDES)) or any(
        os.path.exists(os.path.expanduser(path)) for path in _NCCL_FILES
    )
    guess = "NCCL may choose another interface" if overridden or len(candidates) > 1 else ""
    origin = f"NCCL's choice of {candidates[0].name}"
    return replace(station, address=candidates[0].address, origin=origin, guess=guess)


def _network() -> str:
    """The same for processes that share a loopback, whatever their containers call the host."""
    identity = socket.gethostname()
    with contextlib.suppress(OSError):
        identity = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:16]


# Looks for a proxy in the way of this node's ranks, once rankrun's own exemption is counted.


def check_proxies(plan: Plan, setting: NodeContext, place: NodePosition) -> CheckResult:
    def check() -> CheckResult:
        if setting.runtime != "jax" or {"jax-distributed", "maxtext"}.isdisjoint(setting.traits):
            return CheckResult.of("reachability", [])
        environ = {**plan.environment, **changes_for_rank(plan, setting, place, Store(0, False, 0), 0, 0)}
        kept = {name: value for name, value in environ.items() if value is not None}
        return CheckResult.of("reachability", proxy_findings(kept))

    return CheckResult.attempt("reachability", check)
