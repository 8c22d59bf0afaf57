"""The reachability check: whether the hosts can reach each other, and all ranks can finish a collective.

`network` finds the addresses that the ranks would use, `mesh` judges test connections between the hosts, and
`probe` judges a test all-reduce.
"""

from typing import TYPE_CHECKING

from rankrun_preflight.exports import lazy_exports

if TYPE_CHECKING:
    from rankrun_preflight.reachability.mesh import (
        MAX_PARTNERS,
        Attempt,
        Fault,
        MeshEndpoint,
        Outcome,
        Pair,
        Site,
        Transport,
        first_pairs,
        is_loopback,
        loopback_faults,
        network_faults,
        second_pairs,
        slow,
        slow_links,
        working,
    )
    from rankrun_preflight.reachability.network import (
        Interface,
        address_of,
        hostname_address,
        nccl_candidates,
        proxy_findings,
        read_interfaces,
    )
    from rankrun_preflight.reachability.probe import ProbeState, Stage, check_reachability, doubted
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "mesh": (
                "Attempt",
                "Fault",
                "MAX_PARTNERS",
                "MeshEndpoint",
                "Outcome",
                "Pair",
                "Site",
                "Transport",
                "first_pairs",
                "is_loopback",
                "loopback_faults",
                "network_faults",
                "second_pairs",
                "slow",
                "slow_links",
                "working",
            ),
            "network": (
                "Interface",
                "address_of",
                "hostname_address",
                "nccl_candidates",
                "proxy_findings",
                "read_interfaces",
            ),
            "probe": ("ProbeState", "Stage", "check_reachability", "doubted"),
        },
    )

__all__ = [
    "MAX_PARTNERS",
    "SKIPPABLE",
    "Attempt",
    "Fault",
    "Interface",
    "MeshEndpoint",
    "Outcome",
    "Pair",
    "ProbeState",
    "Site",
    "Stage",
    "Transport",
    "address_of",
    "check_reachability",
    "doubted",
    "first_pairs",
    "hostname_address",
    "is_loopback",
    "loopback_faults",
    "nccl_candidates",
    "network_faults",
    "proxy_findings",
    "read_interfaces",
    "second_pairs",
    "slow",
    "slow_links",
    "working",
]

# The codes that `--skip` may silence.
SKIPPABLE: tuple[str, ...] = (
    "network-partition",
    "ports-blocked",
    "address-unreachable",
    "large-packets-dropped",
    "loopback-address",
    "link-slow",
    "proxy-in-the-way",
)
