"""Decides what the benchmark measures, and which results are outliers.

Noise only ever makes a measurement slower. So the best one counts, and a suspect is measured again, beside
its healthy peers. It is an outlier only if it is slow every time.
"""

from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from rankrun_preflight.benchmark.measurements import AllReduce, Device, Matmul, Pair, Results
from rankrun_preflight.benchmark.pairs import first_rounds, in_rounds, pair_of

_Key = TypeVar("_Key", bound=Hashable)

# An outlier reaches less than this share of the usual value. CPUs are shared with other work, and vary more.
_MATMUL_SHARE, _ALL_REDUCE_SHARE, _CPU_SHARE = 0.8, 0.7, 0.33
# Up to this many hosts, every pair is measured. Larger jobs get a fixed number of rounds.
_FEW_HOSTS, _ROUNDS = 6, 3
_RETESTS = 3
_ROUNDS_IN_A_RETEST = 4

_CPU_MATRIX, _SMALLEST_MATRIX, _LARGEST_MATRIX = 512, 256, 8192
_CPU_MESSAGE, _SMALLEST_MESSAGE, _LARGEST_MESSAGE = 16 << 20, 1 << 20, 1 << 30
# The bytes of free memory that are wanted for each element of the matrix, and for each byte of a message.
_ROOM_FOR_AN_ELEMENT, _ROOM_FOR_A_BYTE = 32, 8


class Cluster(Protocol):
    """The ranks that make the measurements. Each method runs all that it is given at the same time."""

    async def matmul(self, ranks: Collection[int], size: int) -> Iterable[Matmul]:
        """Measures every device of these ranks."""

    async def all_reduce(self, groups: Sequence[Sequence[int]], largest: int) -> Sequence[AllReduce]:
        """Measures each group of ranks, with messages of at most `largest` bytes."""


async def measure(cluster: Cluster, results: Results) -> None:
    """Fills in `results`, which keep what was measured if the cluster raises an error."""
    procedure = _Procedure(cluster, results)
    await procedure.measure_devices()
    await procedure.measure_within_hosts()
    await procedure.measure_between_hosts()


class _Procedure:
    def __init__(self, cluster: Cluster, results: Results) -> None:
        self._cluster, self._results, self._hosts = cluster, results, results.hosts
        devices = results.devices
        # All use the same sizes, or their results could not be compared.
        free = min((each.free_bytes for each in devices if each.free_bytes is not None), default=1 << 40)
        on_cpu = any(device.is_cpu for device in devices)
        self._matmul_share = _CPU_SHARE if on_cpu else _MATMUL_SHARE
        self._all_reduce_share = _CPU_SHARE if on_cpu else _ALL_REDUCE_SHARE
        self._matrix = _CPU_MATRIX if on_cpu else _LARGEST_MATRIX
        while self._matrix > _SMALLEST_MATRIX and self._matrix**2 * _ROOM_FOR_AN_ELEMENT > free:
            self._matrix //= 2
        self._message = _CPU_MESSAGE if on_cpu else _LARGEST_MESSAGE
        while self._message > _SMALLEST_MESSAGE and self._message * _ROOM_FOR_A_BYTE > free:
            self._message //= 4

    async def measure_devices(self) -> None:
        # Only the first of the ranks that share a device measures it, or they would slow each other down.
        owners = {
            (host.name, each.identity): each.rank for host in self._hosts[::-1] for each in host.devices[::-1]
        }
        best = self._results.matmuls

        async def run() -> dict[Device, float]:
            matmuls = list(await self._cluster.matmul(set(owners.values()), self._matrix))
            for new in matmuls:
                old = best.get(new.device, new)
                seconds, is_correct = min(old.seconds, new.seconds), old.is_correct and new.is_correct
                best[new.device] = replace(new, seconds=seconds, is_correct=is_correct)
            return {matmul.device: matmul.flops for matmul in matmuls}

        self._results.slow_devices = await _confirmed(run, lambda device: device.model, self._matmul_share)

    async def measure_within_hosts(self) -> None:
        groups = {index: host.ranks for index, host in enumerate(self._hosts) if len(host.devices) > 1}
        if groups:
            self._results.slow_within = await _confirmed(
                lambda: self._all_reduce(groups, self._results.within), self._shape, self._all_reduce_share
            )

    async def measure_between_hosts(self) -> None:
        count = len(self._hosts)
        await self._run_rounds(first_rounds(count, count if count <= _FEW_HOSTS else _ROUNDS))
        if count > 2:
            await self._find_slow_hosts_and_links()
            everyone = [rank for host in self._hosts for rank in host.ranks]
            (self._results.overall,) = await self._cluster.all_reduce([everyone], self._message)

    async def _find_slow_hosts_and_links(self) -> None:
        """A host is slow if it is so with every partner, and a link if its hosts are fast with others."""
        hosts, links, usual = self._suspects()
        for attempt in range(_RETESTS):
            if not hosts and not links:
                return
            scores = self._host_scores()
            healthy = sorted(scores.keys() - hosts, key=lambda host: -scores[host])
            # A suspect may have met only slow hosts so far, so it gets a partner that is known to be fast.
            trials = {
                host: pair_of(host, healthy[(turn + attempt) % len(healthy)])
                for turn, host in enumerate(sorted(hosts))
            }
            # The fastest pair shows what can be expected at the moment.
            control = max(self._results.pairs, key=lambda pair: self._results.pairs[pair].bus_bandwidth)
            wanted = [control, *trials.values(), *sorted(links)]
            now = await self._run_rounds(in_rounds(wanted, _ROUNDS_IN_A_RETEST))
            slow = {pair for pair, value in now.items() if value < self._all_reduce_share * now[control]}
            still_hosts, still_links, usual = self._suspects()
            hosts = {host for host in hosts & still_hosts if trials[host] in slow or trials[host] not in now}
            links = links & still_links & slow
        self._results.slow_hosts = dict.fromkeys(sorted(hosts), usual)
        self._results.slow_links = dict.fromkeys(sorted(links), usual)

    def _suspects(self) -> tuple[set[int], set[Pair], float]:
        """The hosts and links that are slow by their best results, and the usual bus bandwidth."""
        scores = self._host_scores()
        usual = _usual(scores.values())
        limit = self._all_reduce_share * usual
        hosts = {host for host, score in scores.items() if score < limit}
        slow_pairs = (pair for pair, result in self._results.pairs.items() if result.bus_bandwidth < limit)
        return hosts, {pair for pair in slow_pairs if hosts.isdisjoint(pair)}, usual

    def _host_scores(self) -> dict[int, float]:
        """Each host's bus bandwidth with its best partner."""
        scores: dict[int, float] = {}
        for pair, result in self._results.pairs.items():
            for host in pair:
                scores[host] = max(scores.get(host, 0), result.bus_bandwidth)
        return scores

    async def _run_rounds(self, rounds: Iterable[Iterable[Pair]]) -> dict[Pair, float]:
        # Every host takes part with as many ranks as the smallest has, so that all pairs are alike.
        count = min(len(host.ranks) for host in self._hosts)
        values: dict[Pair, float] = {}
        for pairs in rounds:
            groups = {
                pair: [rank for host in pair for rank in self._hosts[host].ranks[:count]] for pair in pairs
            }
            values |= await self._all_reduce(groups, self._results.pairs)
        return values

    async def _all_reduce(
        self, groups: Mapping[_Key, Sequence[int]], best: dict[_Key, AllReduce]
    ) -> dict[_Key, float]:
        """Returns each group's bus bandwidth this time, and keeps its best result in `best`."""
        measured = await self._cluster.all_reduce(list(groups.values()), self._message)
        for key, new in zip(groups, measured, strict=True):
            old = best.get(key, new)
            faster = max(old, new, key=lambda result: result.bus_bandwidth)
            best[key] = replace(faster, wrong_ranks=tuple(sorted({*old.wrong_ranks, *new.wrong_ranks})))
        return {key: new.bus_bandwidth for key, new in zip(groups, measured, strict=True)}

    def _shape(self, host: int) -> Hashable:
        return tuple(sorted(device.model for device in self._hosts[host].devices))


async def _confirmed(
    run: Callable[[], Awaitable[dict[_Key, float]]], kind_of: Callable[[_Key], Hashable], share: float
) -> dict[_Key, float]:
    """The outliers of every run, each with the usual value. It runs again only while there are any."""
    best = await run()
    suspects = _outliers(best, kind_of, share)
    for _ in range(_RETESTS):
        if not suspects:
            break
        now = await run()
        best = {key: max(value, now[key]) for key, value in best.items()}
        again = suspects.keys() & _outliers(now, kind_of, share).keys()
        suspects = {key: usual for key, usual in _outliers(best, kind_of, share).items() if key in again}
    return suspects


def _outliers(
    values: Mapping[_Key, float], kind_of: Callable[[_Key], Hashable], share: float
) -> dict[_Key, float]:
    """Those that reach less than `share` of the usual value for their kind, each with that value."""
    by_kind: dict[Hashable, list[float]] = {}
    for key, value in values.items():
        by_kind.setdefault(kind_of(key), []).append(value)
    usual = {kind: _usual(alike) for kind, alike in by_kind.items()}
    return {key: usual[kind_of(key)] for key, value in values.items() if value < share * usual[kind_of(key)]}


def _usual(values: Iterable[float]) -> float:
    """The upper quartile, which is still a healthy value if most are slow."""
    ordered = sorted(values)
    return ordered[(3 * len(ordered) - 1) // 4]
