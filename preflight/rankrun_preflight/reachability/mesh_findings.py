"""What the mesh test has to say."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import Node, finding_on, name_hosts
from rankrun_preflight.reachability.mesh import (
    Attempt,
    MeshEndpoint,
    Outcome,
    Pair,
    blame,
    broken,
    slow,
    usual_pace,
    working,
)

_MAX_ROWS = 6
_MEGABITS_IN_A_MIB = 8.4
_HOW: dict[Outcome, str] = {
    "silent": "no answer",
    "rejected": "connection rejected",
    "stalled": "connected, but no large packet arrived",
}
_FIXES = {
    "large-packets-dropped": "give the hosts' interfaces, and the switches between them, the same MTU.",
    "network-partition": "check the routes and the firewall rules between those hosts, or leave one out.",
    "ports-blocked": "allow all TCP ports between the job's hosts: the ranks listen on random ones.",
    "address-unreachable": "name an interface that all hosts share in {}, or open the firewall for this one.",
}
_VARIABLES = {"gloo": "GLOO_SOCKET_IFNAME (JAX: /etc/hosts)", "nccl": "NCCL_SOCKET_IFNAME"}


@dataclass(frozen=True)
class Site:
    """One end in the mesh test: an address, and the nodes that use it."""

    station: MeshEndpoint
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class Fault:
    """With a `guess`, the framework may get round it, and its own trial decides."""

    finding: Finding
    guess: str = ""


def loopback_faults(sites: Sequence[Site]) -> list[Fault]:
    """For a job of several hosts."""
    stuck = [site for site in sites if site.station.on_loopback]
    if not stuck:
        return []
    rows = [f"{_names([site])}: {site.station.address}, from {site.station.origin}" for site in stuck]
    message = f"the ranks on {_names(stuck)} would listen on loopback, which no other host can reach"
    fix = (
        "on each of those hosts, make its name resolve to its network address (see /etc/hosts), and name no"
        " loopback interface in a *_SOCKET_IFNAME variable. JAX on the CPU goes by the name alone."
    )
    finding = finding_on(_nodes(stuck), "loopback-address", "error", _with_rows(message, rows), fix)
    # Of each two ranks only one dials, so a single such host may get by.
    alone = len({site.station.network for site in stuck}) == 1
    return [Fault(finding, "that host may only dial out" if alone else _guess(stuck))]


def network_faults(sites: Sequence[Site], attempts: Sequence[Attempt]) -> list[Fault]:
    failures, good = broken(attempts), working(attempts)
    stalled = {pair for pair, outcome in failures.items() if outcome == "stalled"}
    faults = []

    def add(
        code: str, headline: str, hosts: Collection[int], pairs: Collection[Pair], guess: str = ""
    ) -> None:
        at_fault = [sites[host] for host in sorted(hosts)]
        rows = _rows(sites, {pair: _HOW[failures[pair]] for pair in pairs})
        fix = _FIXES[code].format(_VARIABLES.get(at_fault[0].station.transport, "the job's settings"))
        message = _with_rows(headline.format(_names(at_fault)), rows)
        finding = finding_on(_nodes(at_fault), code, "error", message, fix)
        faults.append(Fault(finding, guess or _guess(sites)))

    # Gloo connects every two ranks, and NCCL only those that it needs.
    spare = "" if all(s.station.transport == "gloo" for s in sites) else "the job may not use that link"
    unconnected = failures.keys() - stalled
    cut = blame(unconnected, good | stalled)
    # The control connection shows that a proven address can be reached, on one port.
    blocked = {host for host in cut.hosts if sites[host].station.proven}
    if blocked:
        headline = "connections to random ports are blocked on {}"
        add("ports-blocked", headline, blocked, _touching(unconnected, blocked))
    if astray := cut.hosts - blocked:
        headline = "the other hosts cannot connect with {} at the address that its ranks would use"
        add("address-unreachable", headline, astray, _touching(unconnected, astray))
    if cut.links:
        add("network-partition", "the network is cut between {}", _ends(cut.links), cut.links, spare)
    holes = blame(stalled, good)
    if holes.hosts:
        headline = "large packets are dropped at {}, though small ones pass"
        add("large-packets-dropped", headline, holes.hosts, _touching(stalled, holes.hosts))
    if holes.links:
        headline = "large packets are dropped between {}, though small ones pass"
        add("large-packets-dropped", headline, _ends(holes.links), holes.links, spare)
    return faults


def slow_links(sites: Sequence[Site], attempts: Sequence[Attempt]) -> list[Finding]:
    if not (paces := slow(attempts)):
        return []
    blamed = blame(paces.keys(), working(attempts) - paces.keys())
    at_fault = [sites[host] for host in sorted(blamed.hosts | _ends(blamed.links))]
    headline = f"the network is slow {'at' if blamed.hosts else 'between'} {_names(at_fault)}"
    headline += f"; other links carry {_rate(usual_pace(attempts))}"
    rows = _rows(sites, {pair: _rate(pace) for pair, pace in paces.items()})
    fix = "check the cable, the negotiated speed and other traffic there. Collectives go at the slowest pace."
    return [finding_on(_nodes(at_fault), "link-slow", "warning", _with_rows(headline, rows), fix)]


def _rows(sites: Sequence[Site], pairs: Mapping[Pair, str]) -> list[str]:
    sources: dict[tuple[int, str], list[Site]] = {}
    for (source, target), text in sorted(pairs.items()):
        sources.setdefault((target, text), []).append(sites[source])
    rows = []
    for (target, text), group in sorted(sources.items(), key=lambda item: -len(item[1])):
        station = sites[target].station
        where = f"{_names([sites[target]])} ({station.address}, from {station.origin})"
        rows.append(f"{_names(group)} -> {where}: {text}")
    return rows


def _with_rows(headline: str, rows: Sequence[str]) -> str:
    more = [f"and {len(rows) - _MAX_ROWS} more"] * (len(rows) > _MAX_ROWS)
    return "\n".join([headline, *rows[:_MAX_ROWS], *more])


def _guess(sites: Sequence[Site]) -> str:
    if len({site.station.transport for site in sites}) > 1:
        return "the hosts may use different back ends"
    return next((site.station.guess for site in sites if site.station.guess), "")


def _touching(pairs: Iterable[Pair], hosts: Collection[int]) -> list[Pair]:
    return [(source, target) for source, target in pairs if source in hosts or target in hosts]


def _ends(pairs: Iterable[Pair]) -> set[int]:
    return {host for pair in pairs for host in pair}


def _nodes(sites: Iterable[Site]) -> list[Node]:
    return [node for site in sites for node in site.nodes]


def _names(sites: Iterable[Site]) -> str:
    return name_hosts(node.host for node in _nodes(sites))


def _rate(pace: float) -> str:
    return f"{_MEGABITS_IN_A_MIB / max(pace, 1e-6):,.{int(pace > 1)}f} Mbit/s"
