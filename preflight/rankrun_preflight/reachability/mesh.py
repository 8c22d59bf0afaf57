"""The mesh test, in which hosts connect to each other on random ports and send a payload.

This module chooses the pairs of hosts and turns the results into findings. The launcher makes the
connections.
"""

import ipaddress
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import Node, finding_on, name_hosts

# The positions of the host that connects and sends the payload, and of the host that listens.
Pair = tuple[int, int]
# "unsure" says nothing about the network: one of the two launchers was busy or broken.
MeshOutcome = Literal["ok", "silent", "rejected", "stalled", "unsure"]
Transport = Literal["gloo", "nccl", "unknown"]


@dataclass(frozen=True)
class MeshEndpoint:
    """Where one launcher listens for the test. Without an `address` it takes no part.

    - `network` is the same for launchers that share a loopback interface.
    - `origin` says how the address was chosen, and `guess` why the framework might choose another.
    - `proven` means that the launchers' own control connection uses this address too.
    - `interface_override` is the interface that gloo was given in place of loopback.
    """

    network: str = ""
    address: str = ""
    port: int = 0
    transport: Transport = "unknown"
    origin: str = ""
    guess: str = ""
    proven: bool = False
    interface_override: str = ""

    def __post_init__(self) -> None:
        if self.address:
            ipaddress.ip_address(self.address)
        if not 0 <= self.port < 1 << 16:
            raise ValueError("no such port")

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.address)


@dataclass(frozen=True)
class MeshAttempt:
    """One connection. `pace` is its seconds per MiB, and `echo` the round-trip time of a small message."""

    source: int
    target: int
    outcome: MeshOutcome
    pace: float = 0.0
    echo: float = 0.0

    @property
    def pair(self) -> Pair:
        return self.source, self.target

    @property
    def failed(self) -> bool:
        return self.outcome not in ("ok", "unsure")


def is_loopback(address: str) -> bool:
    return bool(address) and ipaddress.ip_address(address).is_loopback


# Choosing the pairs. No host makes or accepts more than a fixed number of connections in a round.


ALL_PAIRS_UP_TO = 16
MAX_PARTNERS = 16
_PARTNERS_PER_SUSPECT, _SUSPECTS_PER_PARTNER = 2, 8


def first_pairs(hosts: int) -> list[Pair]:
    """The first round: all pairs, both ways. A large job tests a near, a middle and a far host for each."""
    steps = range(1, hosts) if hosts <= ALL_PAIRS_UP_TO else (1, math.isqrt(hosts), hosts // 2)
    pairs = {(host, (host + step) % hosts) for host in range(hosts) for step in steps}
    return sorted(pairs | {(target, source) for source, target in pairs})


def second_pairs(attempts: Sequence[MeshAttempt]) -> list[Pair]:
    """The second round: it retries what failed, and pairs each suspect host with healthy ones."""
    worked = [attempt for attempt in attempts if attempt.outcome == "ok"]
    failed = {attempt.pair for attempt in attempts if attempt.failed}
    healthy = {attempt.source for attempt in worked} & {attempt.target for attempt in worked}
    involved = {host for pair in failed for host in pair}
    partners = sorted(healthy, key=lambda host: (host in involved, host))
    turns = itertools.chain.from_iterable(itertools.repeat(partners, _SUSPECTS_PER_PARTNER))
    fresh = {
        pair
        for suspect in sorted(involved - healthy)
        for partner in itertools.islice(turns, _PARTNERS_PER_SUSPECT)
        for pair in ((suspect, partner), (partner, suspect))
    }
    return sorted(failed | (fresh - {attempt.pair for attempt in worked}))


# Finding the hosts and links at fault.


_SLOW_PACE = 0.25
_SLOWER_THAN_USUAL = 10
# A busy host delays a small message as much as a large one, and a slow link does not.
_SLOWER_THAN_ROUND_TRIP = 20


@dataclass(frozen=True)
class _Culprits:
    """The `hosts` that cannot send or cannot receive at all, and the bad `links` between working hosts."""

    hosts: frozenset[int]
    links: frozenset[Pair]


def _locate_faults(bad: Collection[Pair], good: Collection[Pair]) -> _Culprits:
    can_send, can_receive = {source for source, _ in good}, {target for _, target in good}
    hosts = {target for source, target in bad if source in can_send and target not in can_receive}
    hosts |= {source for source, target in bad if source not in can_send and target in can_receive}
    rest = [pair for pair in bad if hosts.isdisjoint(pair)]
    # If neither end is known to work, suspect the receiver, since most firewalls filter incoming traffic.
    hosts |= {target for _, target in rest if target not in can_receive}
    return _Culprits(frozenset(hosts), frozenset(pair for pair in rest if hosts.isdisjoint(pair)))


def working_pairs(attempts: Sequence[MeshAttempt]) -> set[Pair]:
    return {attempt.pair for attempt in attempts if attempt.outcome == "ok"}


def broken_pairs(attempts: Sequence[MeshAttempt]) -> dict[Pair, MeshOutcome]:
    """The pairs that failed twice and never worked, with how they last failed."""
    failures, good = Counter(attempt.pair for attempt in attempts if attempt.failed), working_pairs(attempts)
    return {a.pair: a.outcome for a in attempts if a.failed and failures[a.pair] > 1 and a.pair not in good}


def usual_pace(attempts: Sequence[MeshAttempt]) -> float:
    """The seconds per MiB at the faster quartile.

    The median would not do: one slow host in three spoils it.
    """
    paces = sorted(pace for pace, _ in _best(attempts).values())
    return paces[len(paces) // 4] if paces else 0.0


def slow_pairs(attempts: Sequence[MeshAttempt]) -> dict[Pair, float]:
    """The pairs that were far slower than the rest even at their best, with their seconds per MiB."""
    limit = max(_SLOW_PACE, _SLOWER_THAN_USUAL * usual_pace(attempts))
    best = _best(attempts).items()
    return {pair: pace for pair, (pace, echo) in best if pace > max(limit, _SLOWER_THAN_ROUND_TRIP * echo)}


def _best(attempts: Sequence[MeshAttempt]) -> dict[Pair, tuple[float, float]]:
    best: dict[Pair, tuple[float, float]] = {}
    for attempt in attempts:
        if attempt.outcome == "ok":
            pace, echo = best.get(attempt.pair, (attempt.pace, attempt.echo))
            best[attempt.pair] = min(pace, attempt.pace), min(echo, attempt.echo)
    return best


# The findings.


_MAX_ROWS = 6
_MEGABITS_IN_A_MIB = 8.4
_HOW: dict[MeshOutcome, str] = {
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
class MeshHost:
    """One host in the mesh test: an address, and the nodes that use it."""

    station: MeshEndpoint
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class MeshFault:
    """A finding of the mesh test.

    `guess` says why the framework may work all the same. If it is set, the probe's all-reduce decides.
    """

    finding: Finding
    guess: str = ""


def loopback_faults(sites: Sequence[MeshHost]) -> list[MeshFault]:
    """The hosts of a multi-host job whose ranks would listen on loopback."""
    stuck = [site for site in sites if site.station.on_loopback]
    if not stuck:
        return []
    rows = [f"{_names([site])}: {site.station.address}, from {site.station.origin}" for site in stuck]
    message = f"the ranks on {_names(stuck)} would listen on loopback, which no other host can reach"
    fix = (
        "on each of those hosts, make its name resolve to its network address (see /etc/hosts), and name no"
        " loopback interface in a *_SOCKET_IFNAME environment variable. JAX on the CPU uses only the name."
    )
    finding = finding_on(_nodes(stuck), "loopback-address", "error", _with_rows(message, rows), fix)
    # Only one rank of each pair listens, so a job may work with a single such host.
    alone = len({site.station.network for site in stuck}) == 1
    return [MeshFault(finding, "that host may only make outgoing connections" if alone else _guess(stuck))]


def network_faults(sites: Sequence[MeshHost], attempts: Sequence[MeshAttempt]) -> list[MeshFault]:
    failures, good = broken_pairs(attempts), working_pairs(attempts)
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
        faults.append(MeshFault(finding, guess or _guess(sites)))

    # Gloo connects every two ranks, and NCCL only those that it needs.
    may_be_unused = (
        "" if all(s.station.transport == "gloo" for s in sites) else "the job may not use that link"
    )
    unconnected = failures.keys() - stalled
    cut = _locate_faults(unconnected, good | stalled)
    # The control connection shows that a proven address can be reached, on one port.
    blocked = {host for host in cut.hosts if sites[host].station.proven}
    if blocked:
        headline = "connections to random ports are blocked on {}"
        add("ports-blocked", headline, blocked, _touching(unconnected, blocked))
    if unreachable := cut.hosts - blocked:
        headline = "the other hosts cannot connect with {} at the address that its ranks would use"
        add("address-unreachable", headline, unreachable, _touching(unconnected, unreachable))
    if cut.links:
        add("network-partition", "the network is cut between {}", _ends(cut.links), cut.links, may_be_unused)
    mtu = _locate_faults(stalled, good)
    if mtu.hosts:
        headline = "large packets are dropped at {}, though small ones pass"
        add("large-packets-dropped", headline, mtu.hosts, _touching(stalled, mtu.hosts))
    if mtu.links:
        headline = "large packets are dropped between {}, though small ones pass"
        add("large-packets-dropped", headline, _ends(mtu.links), mtu.links, may_be_unused)
    return faults


def slow_links(sites: Sequence[MeshHost], attempts: Sequence[MeshAttempt]) -> list[Finding]:
    if not (paces := slow_pairs(attempts)):
        return []
    culprits = _locate_faults(paces.keys(), working_pairs(attempts) - paces.keys())
    at_fault = [sites[host] for host in sorted(culprits.hosts | _ends(culprits.links))]
    headline = f"the network is slow {'at' if culprits.hosts else 'between'} {_names(at_fault)}"
    headline += f"; other links carry {_rate(usual_pace(attempts))}"
    rows = _rows(sites, {pair: _rate(pace) for pair, pace in paces.items()})
    fix = (
        "check the cable, the negotiated speed and other traffic there. The slowest link limits a collective."
    )
    return [finding_on(_nodes(at_fault), "link-slow", "warning", _with_rows(headline, rows), fix)]


def _rows(sites: Sequence[MeshHost], pairs: Mapping[Pair, str]) -> list[str]:
    sources: dict[tuple[int, str], list[MeshHost]] = {}
    for (source, target), text in sorted(pairs.items()):
        sources.setdefault((target, text), []).append(sites[source])
    rows = []
    for (target, text), group in sorted(sources.items(), key=lambda item: -len(item[1])):
        endpoint = sites[target].station
        where = f"{_names([sites[target]])} ({endpoint.address}, from {endpoint.origin})"
        rows.append(f"{_names(group)} -> {where}: {text}")
    return rows


def _with_rows(headline: str, rows: Sequence[str]) -> str:
    more = [f"and {len(rows) - _MAX_ROWS} more"] if len(rows) > _MAX_ROWS else []
    return "\n".join([headline, *rows[:_MAX_ROWS], *more])


def _guess(sites: Sequence[MeshHost]) -> str:
    if len({site.station.transport for site in sites}) > 1:
        return "the hosts may use different backends"
    return next((site.station.guess for site in sites if site.station.guess), "")


def _touching(pairs: Iterable[Pair], hosts: Collection[int]) -> list[Pair]:
    return [(source, target) for source, target in pairs if source in hosts or target in hosts]


def _ends(pairs: Iterable[Pair]) -> set[int]:
    return {host for pair in pairs for host in pair}


def _nodes(sites: Iterable[MeshHost]) -> list[Node]:
    return [node for site in sites for node in site.nodes]


def _names(sites: Iterable[MeshHost]) -> str:
    return name_hosts(node.host for node in _nodes(sites))


def _rate(pace: float) -> str:
    decimals = 1 if pace > 1 else 0
    return f"{_MEGABITS_IN_A_MIB / max(pace, 1e-6):,.{decimals}f} Mbit/s"
