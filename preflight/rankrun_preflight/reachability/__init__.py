"""The reachability check: whether the hosts can reach each other, and all ranks can finish a collective.

`network` finds the addresses that the ranks would use, `mesh` judges test connections between the hosts, and
`probe` judges a test all-reduce. `sockets` judges the network that NCCL chose for it.
"""

from typing import TYPE_CHECKING

from rankrun_preflight.exports import lazy_exports

if TYPE_CHECKING:
    from rankrun_preflight.reachability.mesh import (
        MAX_PARTNERS,
        MeshAttempt,
        MeshEndpoint,
        MeshFault,
        MeshHost,
        MeshOutcome,
        Pair,
        Transport,
        first_pairs,
        is_loopback,
        loopback_faults,
        network_faults,
        second_pairs,
        slow_links,
        slow_pairs,
        working_pairs,
    )
    from rankrun_preflight.reachability.network import (
        Interface,
        address_of,
        hostname_address,
        nccl_candidates,
        proxy_findings,
        read_interfaces,
    )
    from rankrun_preflight.reachability.probe import (
        ProbeStage,
        ProbeState,
        check_reachability,
        downgraded,
        is_secondary,
    )
    from rankrun_preflight.reachability.sockets import socket_findings, why_sockets
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "mesh": (
                "MeshAttempt",
                "MeshFault",
                "MAX_PARTNERS",
                "MeshEndpoint",
                "MeshOutcome",
                "Pair",
                "MeshHost",
                "Transport",
                "first_pairs",
                "is_loopback",
                "loopback_faults",
                "network_faults",
                "second_pairs",
                "slow_pairs",
                "slow_links",
                "working_pairs",
            ),
            "network": (
                "Interface",
                "address_of",
                "hostname_address",
                "nccl_candidates",
                "proxy_findings",
                "read_interfaces",
            ),
            "probe": ("ProbeState", "ProbeStage", "check_reachability", "downgraded", "is_secondary"),
            "sockets": ("socket_findings", "why_sockets"),
        },
    )

__all__ = [
    "MAX_PARTNERS",
    "Interface",
    "MeshAttempt",
    "MeshEndpoint",
    "MeshFault",
    "MeshHost",
    "MeshOutcome",
    "Pair",
    "ProbeStage",
    "ProbeState",
    "Transport",
    "address_of",
    "check_reachability",
    "downgraded",
    "first_pairs",
    "hostname_address",
    "is_loopback",
    "is_secondary",
    "loopback_faults",
    "nccl_candidates",
    "network_faults",
    "proxy_findings",
    "read_interfaces",
    "second_pairs",
    "slow_links",
    "slow_pairs",
    "socket_findings",
    "why_sockets",
    "working_pairs",
]
