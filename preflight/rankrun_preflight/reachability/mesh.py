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
    - `origin` says how the address was chosen, and `caveat` why the framework might choose another.
    - `proven` means that the launchers' own control connection uses this address too.
    - `interface_override` is the interface that gloo was given in place of loopback.
    """

    network: str = ""
    address: str = ""
    port: int = 0
    transport: Transport = "unknown"
    origin: str = ""
    caveat: str = ""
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
    """One connection. `round_trip` is the seconds that a small message took there and back."""

    source: int
    target: int
    outcome: MeshOutcome
    seconds_per_mib: float = 0.0
    round_trip: float = 0.0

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


_SLOW_SECONDS_PER_MIB = 0.25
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


def _usual_seconds_per_mib(attempts: Sequence[MeshAttempt]) -> float:
    """The seconds per MiB at the faster quartile.

    The median would not do: one slow host in three spoils it.
    """
    times = sorted(seconds for seconds, _ in _best(attempts).values())
    return times[len(times) // 4] if times else 0.0


def slow_pairs(attempts: Sequence[MeshAttempt]) -> dict[Pair, float]:
    """The pairs that were far slower than the rest even at their best, with their seconds per MiB."""
    limit = max(_SLOW_SECONDS_PER_MIB, _SLOWER_THAN_USUAL * _usual_seconds_per_mib(attempts))
    best = _best(attempts).items()
    return {
        pair: seconds
        for pair, (seconds, round_trip) in best
        if seconds > max(limit, _SLOWER_THAN_ROUND_TRIP * round_trip)
    }


def _best(attempts: Sequence[MeshAttempt]) -> dict[Pair, tuple[float, float]]:
    best: dict[Pair, tuple[float, float]] = {}
    for attempt in attempts:
        if attempt.outcome == "ok":
            seconds, round_trip = best.get(attempt.pair, (attempt.seconds_per_mib, attempt.round_trip))
            best[attempt.pair] = min(seconds, attempt.seconds_per_mib), min(round_trip, attempt.round_trip)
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

    endpoint: MeshEndpoint
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class MeshFault:
    """A finding of the mesh test.

    `caveat` says why the framework may work all the same. If it is set, the probe's all-reduce decides.
    """

    finding: Finding
    caveat: str = ""


def loopback_faults(hosts: Sequence[MeshHost]) -> list[MeshFault]:
    """The hosts of a multi-host job whose ranks would listen on loopback."""
    stuck = [host for host in hosts if host.endpoint.on_loopback]
    if not stuck:
        return []
    rows = [f"{_names([host])}: {host.endpoint.address}, from {host.endpoint.origin}" for host in stuck]
    message = f"the ranks on {_names(stuck)} would listen on loopback, which no other host can reach"
    fix = (
        "on each of those hosts, make its name resolve to its network address (see /etc/hosts), and name no"
        " loopback interface in a *_SOCKET_IFNAME environment variable. JAX on the CPU uses only the name."
    )
    finding = finding_on(_nodes(stuck), "loopback-address", "error", _with_rows(message, rows), fix)
    # Only one rank of each pair listens, so a job may work with a single such host.
    alone = len({host.endpoint.network for host in stuck}) == 1
    return [MeshFault(finding, "that host may only make outgoing connections" if alone else _caveat(stuck))]


def network_faults(hosts: Sequence[MeshHost], attempts: Sequence[MeshAttempt]) -> list[MeshFault]:
    failures, good = broken_pairs(attempts), working_pairs(attempts)
    stalled = {pair for pair, outcome in failures.items() if outcome == "stalled"}
    faults = []

    def add(
        code: str, headline: str, indexes: Collection[int], pairs: Collection[Pair], caveat: str = ""
    ) -> None:
        at_fault = [hosts[index] for index in sorted(indexes)]
        rows = _rows(hosts, {pair: _HOW[failures[pair]] for pair in pairs})
        fix = _FIXES[code].format(_VARIABLES.get(at_fault[0].endpoint.transport, "the job's settings"))
        message = _with_rows(headline.format(_names(at_fault)), rows)
        finding = finding_on(_nodes(at_fault), code, "error", message, fix)
        faults.append(MeshFault(finding, caveat or _caveat(hosts)))

    # Gloo connects every two ranks, and NCCL only those that it needs.
    may_be_unused = (
        "" if all(host.endpoint.transport == "gloo" for host in hosts) else "the job may not use that link"
    )
    unconnected = failures.keys() - stalled
    cut = _locate_faults(unconnected, good | stalled)
    # The control connection shows that a proven address can be reached, on one port.
    blocked = {index for index in cut.hosts if hosts[index].endpoint.proven}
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


def slow_links(hosts: Sequence[MeshHost], attempts: Sequence[MeshAttempt]) -> list[Finding]:
    if not (slow := slow_pairs(attempts)):
        return []
    culprits = _locate_faults(slow.keys(), working_pairs(attempts) - slow.keys())
    at_fault = [hosts[index] for index in sorted(culprits.hosts | _ends(culprits.links))]
    headline = f"the network is slow {'at' if culprits.hosts else 'between'} {_names(at_fault)}"
    headline += f"; other links carry {_rate(_usual_seconds_per_mib(attempts))}"
    rows = _rows(hosts, {pair: _rate(seconds) for pair, seconds in slow.items()})
    fix = (
        "check the cable, the negotiated speed and other traffic there. The slowest link limits a collective."
    )
    return [finding_on(_nodes(at_fault), "link-slow", "warning", _with_rows(headline, rows), fix)]


def _rows(hosts: Sequence[MeshHost], pairs: Mapping[Pair, str]) -> list[str]:
    sources: dict[tuple[int, str], list[MeshHost]] = {}
    for (source, target), text in sorted(pairs.items()):
        sources.setdefault((target, text), []).append(hosts[source])
    rows = []
    for (target, text), group in sorted(sources.items(), key=lambda item: -len(item[1])):
        endpoint = hosts[target].endpoint
        where = f"{_names([hosts[target]])} ({endpoint.address}, from {endpoint.origin})"
        rows.append(f"{_names(group)} -> {where}: {text}")
    return rows


def _with_rows(headline: str, rows: Sequence[str]) -> str:
    more = [f"and {len(rows) - _MAX_ROWS} more"] if len(rows) > _MAX_ROWS else []
    return "\n".join([headline, *rows[:_MAX_ROWS], *more])


def _caveat(hosts: Sequence[MeshHost]) -> str:
    if len({host.endpoint.transport for host in hosts}) > 1:
        return "the hosts may use different backends"
    return next((host.endpoint.caveat for host in hosts if host.endpoint.caveat), "")


def _touching(pairs: Iterable[Pair], hosts: Collection[int]) -> list[Pair]:
    return [(source, target) for source, target in pairs if source in hosts or target in hosts]


def _ends(pairs: Iterable[Pair]) -> set[int]:
    return {host for pair in pairs for host in pair}


def _nodes(hosts: Iterable[MeshHost]) -> list[Node]:
    return [node for host in hosts for node in host.nodes]


def _names(hosts: Iterable[MeshHost]) -> str:
    return name_hosts(node.host for node in _nodes(hosts))


def _rate(seconds_per_mib: float) -> str:
    decimals = 1 if seconds_per_mib > 1 else 0
    return f"{_MEGABITS_IN_A_MIB / max(seconds_per_mib, 1e-6):,.{decimals}f} Mbit/s"
