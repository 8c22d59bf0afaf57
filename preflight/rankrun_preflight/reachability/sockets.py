"""Finds out whether NCCL fell back to TCP sockets although the hosts have InfiniBand, and why.

The evidence is the log that NCCL wrote during the probe.
"""

import ctypes
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rankrun_preflight.findings import Finding
from rankrun_preflight.hardware import read_ports
from rankrun_preflight.ranksets import host_names, name_hosts
from rankrun_preflight.reachability.probe import ProbeState

VERBS_LIBRARIES = ("libibverbs.so", "libibverbs.so.1")
# Each cause, and its fix.
_CAUSES = {
    "disabled": (
        "NCCL_IB_DISABLE=1 is set",
        "unset NCCL_IB_DISABLE, also in /etc/nccl.conf and ~/.nccl.conf.",
    ),
    "chosen": ("NCCL_NET=Socket is set", "unset NCCL_NET, also in /etc/nccl.conf and ~/.nccl.conf."),
    "no-library": ("libibverbs cannot be loaded", "install rdma-core (libibverbs1 and ibverbs-providers)."),
    "no-device-files": (
        "there is no /dev/infiniband",
        "pass it into the container (--device /dev/infiniband for Docker, an RDMA resource for Kubernetes), "
        "or load the ib_uverbs module.",
    ),
    "excluded": ("NCCL_IB_HCA excludes every active port", "correct NCCL_IB_HCA; ibstat lists the ports."),
    "unknown": (
        "NCCL found no adapter that it can open",
        "check that ibv_devinfo lists the adapters. It needs ibverbs-providers, and /dev/infiniband.",
    ),
}
_NETWORK = re.compile(r"NCCL INFO Using network (\S+)")
_NODES = re.compile(r" nNodes (\d+) ")
# NCCL logs the variables that it reads, including those from its configuration files.
_SETTING = re.compile(r"NCCL INFO (NCCL_\w+) set (?:by environment )?to (\S+?)\.?$", re.MULTILINE)


def why_sockets(log: str, environ: Mapping[str, str], root: Path = Path("/")) -> str:
    """Returns the cause if this rank's NCCL reaches other hosts by sockets, on a host with InfiniBand.

    It is "none" if the host has no InfiniBand, and empty if NCCL needs no network or has a better one.
    """
    # Hosts that NVLink joins count as one node. Older releases do not log the number.
    nodes = _NODES.findall(log) or [environ.get("GROUP_WORLD_SIZE", "1")]
    if set(_NETWORK.findall(log)) != {"Socket"} or set(nodes) == {"1"}:
        return ""
    settings = {**environ, **dict(_SETTING.findall(log))}
    active = [port for port in read_ports(settings, root) if port.is_infiniband and port.is_active]
    if not active:
        return "none"
    signs = {
        "disabled": settings.get("NCCL_IB_DISABLE") == "1",
        "chosen": settings.get("NCCL_NET", "").lower() == "socket",
        "no-library": not _can_load_verbs(settings),
        "no-device-files": not any(root.glob("dev/infiniband/uverbs*")),
        "excluded": not any(port.is_allowed for port in active),
    }
    return next((cause for cause, is_present in signs.items() if is_present), "unknown")


def _can_load_verbs(settings: Mapping[str, str]) -> bool:
    """Tries what NCCL tries, since its releases report the failure in different words."""
    for name in filter(None, (settings.get("NCCL_IBVERBS_LIB"), *VERBS_LIBRARIES)):
        with suppress(OSError):
            ctypes.CDLL(name)
            return True
    return False


def socket_findings(states: Sequence[ProbeState]) -> list[Finding]:
    """Warns unless some host has no InfiniBand, which leaves sockets as the only common network."""
    at_fault = [state for state in states if state.why_sockets in _CAUSES]
    if not at_fault or any(state.why_sockets == "none" for state in states):
        return []
    hosts_by_cause: dict[str, list[str]] = {}
    for state in at_fault:
        hosts_by_cause.setdefault(state.why_sockets, []).append(state.host)
    lines = [
        "NCCL uses TCP sockets between the hosts, although they have InfiniBand",
        "Collectives across hosts are many times slower that way.",
        *(f"On {name_hosts(hosts)}, {_CAUSES[cause][0]}." for cause, hosts in hosts_by_cause.items()),
    ]
    fix = " Also ".join(_CAUSES[cause][1] for cause in hosts_by_cause)
    ranks, hosts = tuple(sorted(s.rank for s in at_fault)), host_names(s.host for s in at_fault)
    return [Finding("nccl-uses-sockets", "warning", "\n".join(lines), fix, ranks, hosts)]
