"""Do the launchers that answered make up one job? These faults cannot be skipped."""

from collections.abc import Sequence

from rankrun_preflight.findings import Finding
from rankrun_preflight.hosts import host_names
from rankrun_preflight.ranksets import name_hosts, name_ranks
from rankrun_preflight.symmetry.grouping import Entries, differences, disagreement

# A launcher's host and the --node-rank it gave, which is None where the rendezvous assigns it.
Claim = tuple[str, int | None]


def duplicate_node_ranks(claims: Sequence[Claim]) -> list[Finding]:
    hosts_by_rank: dict[int, list[str]] = {}
    for host, node_rank in claims:
        if node_rank is not None:
            hosts_by_rank.setdefault(node_rank, []).append(host)
    shared = {rank: hosts for rank, hosts in sorted(hosts_by_rank.items()) if len(hosts) > 1}
    if not shared:
        return []
    lines = [f"more than one launcher claims {name_ranks(shared, 'node rank')}"]
    for rank, hosts in list(shared.items())[:6]:
        lines.append(f"node rank {rank}   {len(hosts)} launchers, on {name_hosts(hosts)}")
    fix = (
        "give each launcher its own --node-rank; it is 0 when left out. In a batch script, "
        "expand the node's id inside srun, not before it."
    )
    at_fault = host_names(host for hosts in shared.values() for host in hosts)
    return [Finding("duplicate-node-rank", "error", "\n".join(lines), fix, hosts=at_fault)]


def describe_absent(claims: Sequence[Claim], expected: int, names: Sequence[str] = ()) -> str:
    claimed = {node_rank for _, node_rank in claims}
    if None in claimed:
        return f"{expected - len(claims)} of {expected} nodes"
    hosts = _absent_hosts(claims, names)
    return name_ranks(set(range(expected)) - claimed, "node") + f" ({name_hosts(hosts)})" * bool(hosts)


def _absent_hosts(claims: Sequence[Claim], names: Sequence[str]) -> tuple[str, ...]:
    claimed = {node_rank for _, node_rank in claims}
    return host_names(name for node, name in enumerate(names) if node not in claimed and None not in claimed)


def missing_hosts(
    claims: Sequence[Claim],
    expected: int,
    endpoint: str,
    waited: float,
    names: Sequence[str] = (),
    advice: str = "",
) -> Finding:
    message = (
        f"{describe_absent(claims, expected, names)} did not join within {waited:.0f} s\n"
        f"{len(claims)} of {expected} came to {endpoint}, from {name_hosts(host for host, _ in claims)}."
    )
    fix = "start rankrun on every node with the same address, port and --rdzv-id, or raise --join-timeout."
    return Finding("host-missing", "error", message, advice or fix, hosts=_absent_hosts(claims, names))


def surplus_host(host: str, expected: int) -> Finding:
    message = f"the job already has its {expected} nodes"
    return Finding("host-extra", "error", message, "raise --nnodes on every node.", hosts=(host,))


def differing_settings(settings: Entries, code: str, fix: str) -> list[Finding]:
    """One error for each named setting that is not the same on all nodes."""
    findings = []
    for name, values in differences(settings, "not set"):
        findings += disagreement(values, name, code, "error", fix)
    return findings
