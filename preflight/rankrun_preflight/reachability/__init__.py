"""Can the hosts reach each other, and can all ranks complete a collective together?"""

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
