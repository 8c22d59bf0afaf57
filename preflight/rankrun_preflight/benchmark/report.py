"""Turns the benchmark's results into findings, a table and JSON."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from rankrun_preflight.benchmark.measurements import AllReduce, Device, Host, Matmul, Results
from rankrun_preflight.findings import CheckResult, Finding, Severity
from rankrun_preflight.hardware import byte_size, counted
from rankrun_preflight.ranksets import host_names, name_hosts, name_ranks

NAME = "benchmark"
_MAX_TABLE_ROWS, _MAX_FINDING_ROWS = 16, 8
_Row = TypeVar("_Row")


def check_benchmark(results: Results, failure: Finding | None = None, unfinished: str = "") -> CheckResult:
    """The check's result. If the benchmark ended early, there is a `failure` or a reason in `unfinished`."""
    report = _Report(results)
    findings = [*report.findings(), *([failure] if failure else [])]
    result = CheckResult.of(NAME, findings, unfinished or report.note())
    if unfinished and result.status != "fail":
        result = replace(result, status="unchecked")
    return replace(result, table=report.table(), data=report.to_json()) if results.matmuls else result


@dataclass(frozen=True)
class _Group:
    """The hosts of one all-reduce, and its result."""

    scope: str
    hosts: Sequence[Host]
    result: AllReduce
    is_slow: bool = False

    @property
    def label(self) -> str:
        if self.scope == "all":
            return f"among all {len(self.hosts)} hosts"
        return f"{self.scope} {' and '.join(host.label for host in self.hosts)}"


class _Report:
    def __init__(self, results: Results) -> None:
        self._results, hosts = results, results.hosts
        self._host_of = {rank: host for host in hosts for rank in host.ranks}
        self._matmuls = sorted(results.matmuls.values(), key=lambda matmul: matmul.device.rank)
        self._groups = [
            _Group("within", [hosts[index]], result, index in results.slow_within)
            for index, result in results.within.items()
        ]
        for pair, result in sorted(results.pairs.items()):
            is_slow = pair in results.slow_links or not results.slow_hosts.keys().isdisjoint(pair)
            self._groups.append(_Group("between", [hosts[index] for index in pair], result, is_slow))
        if results.overall:
            self._groups.append(_Group("all", hosts, results.overall))

    def note(self) -> str:
        note = f"{counted(len(self._matmuls), 'device')}, {self._results.backend}"
        return f"{note}; it takes three hosts to find a slow link" if len(self._results.hosts) == 2 else note

    # Findings

    def findings(self) -> Iterator[Finding]:
        yield from self._wrong_results()
        yield from self._slow_devices()
        yield from self._slow_within()
        yield from self._slow_hosts()
        yield from self._slow_links()

    def _wrong_results(self) -> Iterator[Finding]:
        if devices := [matmul.device for matmul in self._matmuls if not matmul.is_correct]:
            lines = [
                f"a matmul gave a wrong result on {self._name_devices(devices)}",
                "No error was raised, so a job would train on corrupt numbers.",
                *_few(self._describe(device) for device in devices),
            ]
            fix = "leave those hosts out, and have the devices tested, as with dcgmi diag -r 3."
            yield self._finding([device.rank for device in devices], "matmul-wrong", "error", lines, fix)
        if groups := [group for group in self._groups if group.result.wrong_ranks]:
            ranks = _ranks_at_fault(groups, self._groups)
            where = name_hosts(self._host_of[rank].label for rank in ranks)
            rows = _few(f"{group.label}: wrong on {name_ranks(group.result.wrong_ranks)}" for group in groups)
            fix = "check those hosts' devices and network adapters, or leave the hosts out."
            yield self._finding(
                ranks, "all-reduce-wrong", "error", [f"an all-reduce gave a wrong sum on {where}", *rows], fix
            )

    def _slow_devices(self) -> Iterator[Finding]:
        if slow := self._results.slow_devices:
            rows = _few(
                f"{self._describe(device)}: {_against(self._results.matmuls[device].flops, usual, _flops)}"
                for device, usual in slow.items()
            )
            lines = [f"a matmul is slow on {self._name_devices(list(slow))}", *rows]
            fix = "look for another process, throttling or a low power limit there, or leave those hosts out."
            yield self._finding([device.rank for device in slow], "matmul-slow", "warning", lines, fix)

    def _slow_within(self) -> Iterator[Finding]:
        results = self._results
        if slow := results.slow_within:
            rows = _few(
                f"{results.hosts[index].label}: "
                f"{_against(results.within[index].bus_bandwidth, usual, _bandwidth)}"
                for index, usual in slow.items()
            )
            lines = [f"an all-reduce is slow within {self._name_hosts(slow)}", *rows]
            fix = (
                "check the links between the devices there (nvidia-smi nvlink -s), or leave those hosts out."
            )
            yield self._finding(self._ranks_of(slow), "all-reduce-slow", "warning", lines, fix)

    def _slow_hosts(self) -> Iterator[Finding]:
        if not (slow := self._results.slow_hosts):
            return

        def row(index: int) -> str:
            own = [result.bus_bandwidth for pair, result in self._results.pairs.items() if index in pair]
            best = _against(max(own), slow[index], _bandwidth)
            return f"{self._results.hosts[index].label}, at best with {counted(len(own), 'partner')}: {best}"

        lines = [f"an all-reduce with {self._name_hosts(slow)} is slow, whichever host is the partner"]
        fix = "check the network adapters, cables and switch ports there, or leave those hosts out."
        yield self._finding(
            self._ranks_of(slow), "network-slow", "warning", [*lines, *_few(map(row, slow))], fix
        )

    def _slow_links(self) -> Iterator[Finding]:
        results = self._results
        if slow := results.slow_links:
            names = {pair: " and ".join(results.hosts[index].label for index in pair) for pair in slow}
            where = next(iter(names.values())) if len(slow) == 1 else f"{len(slow)} pairs of hosts"
            rows = _few(
                f"{names[pair]}: {_against(results.pairs[pair].bus_bandwidth, usual, _bandwidth)}"
                for pair, usual in slow.items()
            )
            lines = [f"an all-reduce is slow between {where}, although each host is fast with others", *rows]
            ranks = self._ranks_of(index for pair in slow for index in pair)
            fix = "check the switches and routes between those hosts."
            yield self._finding(ranks, "route-slow", "warning", lines, fix)

    def _finding(
        self, ranks: Sequence[int], code: str, severity: Severity, lines: Sequence[str], fix: str
    ) -> Finding:
        hosts = host_names(self._host_of[rank].name for rank in ranks)
        return Finding(code, severity, "\n".join(lines), fix, tuple(sorted(set(ranks))), hosts)

    def _ranks_of(self, hosts: Iterable[int]) -> list[int]:
        return [rank for index in hosts for rank in self._results.hosts[index].ranks]

    def _name_hosts(self, hosts: Iterable[int]) -> str:
        return name_hosts(self._results.hosts[index].label for index in hosts)

    def _name_devices(self, devices: Sequence[Device]) -> str:
        what = counted(len(devices), "device") if len(devices) > 1 else devices[0].name
        return f"{what} of {name_hosts(self._host_of[device.rank].name for device in devices)}"

    def _describe(self, device: Device) -> str:
        details = ", ".join(filter(None, (device.model, device.uuid)))
        return f"{self._host_of[device.rank].name}, {device.name} ({details})"

    # The table

    def table(self) -> str:
        first = self._matmuls[0]
        rows: list[tuple[str, ...]] = [("host", "device", "model", "throughput", "result")]
        rows += _shortened(self._matmuls, self._matmul_row, lambda each: (each.is_correct, each.flops))
        parts = [f"Matmul of {first.size} x {first.size} in {first.dtype}", _aligned(rows)]
        if self._groups:
            rows = [("all-reduce", "devices", "message", "bus bandwidth", "result")]
            for scope in ("within", "between", "all"):
                groups = [group for group in self._groups if group.scope == scope]
                rows += _shortened(groups, _group_row, _worst_first)
            parts += [f"All-reduce through {self._results.backend}", _aligned(rows)]
        return "\n\n".join(parts)

    def _matmul_row(self, matmul: Matmul) -> tuple[str, ...]:
        device = matmul.device
        verdict = _verdict(matmul.is_correct, device in self._results.slow_devices)
        return self._host_of[device.rank].name, device.name, device.model, _flops(matmul.flops), verdict

    # JSON

    def to_json(self) -> dict[str, object]:
        matmuls = [
            {
                "host": self._host_of[matmul.device.rank].name,
                "rank": matmul.device.rank,
                "device": matmul.device.name,
                "model": matmul.device.model,
                "uuid": matmul.device.uuid,
                "size": matmul.size,
                "dtype": matmul.dtype,
                "seconds": matmul.seconds,
                "tflops": matmul.flops / 1e12,
                "correct": matmul.is_correct,
                "outlier": matmul.device in self._results.slow_devices,
            }
            for matmul in self._matmuls
        ]
        all_reduces = [
            {
                "scope": group.scope,
                "hosts": [host.name for host in group.hosts],
                "devices": group.result.devices,
                "bytes": group.result.size,
                "seconds": group.result.seconds,
                "algbw_gb_per_s": group.result.algorithm_bandwidth / 1e9,
                "busbw_gb_per_s": group.result.bus_bandwidth / 1e9,
                "correct": not group.result.wrong_ranks,
                "outlier": group.is_slow,
            }
            for group in self._groups
        ]
        return {"backend": self._results.backend, "matmul": matmuls, "all_reduce": all_reduces}


def _ranks_at_fault(wrong: Sequence[_Group], groups: Sequence[_Group]) -> list[int]:
    """A wrong sum reaches the partners too. So a host that had a correct sum with another is not blamed."""
    correct = (group for group in groups if len(group.hosts) > 1 and not group.result.wrong_ranks)
    cleared = {host for group in correct for host in group.hosts}
    alone = [group.hosts[0] for group in wrong if group.scope == "within"]
    involved = [host for group in wrong for host in group.hosts]
    hosts = alone or [host for host in involved if host not in cleared] or involved
    return [rank for host in dict.fromkeys(hosts) for rank in host.ranks]


def _group_row(group: _Group) -> tuple[str, ...]:
    result = group.result
    verdict = _verdict(not result.wrong_ranks, group.is_slow)
    return group.label, str(result.devices), byte_size(result.size), _bandwidth(result.bus_bandwidth), verdict


def _worst_first(group: _Group) -> tuple[bool, float]:
    return not group.result.wrong_ranks, group.result.bus_bandwidth


def _verdict(is_correct: bool, is_slow: bool) -> str:
    if not is_correct:
        return "WRONG"
    return "correct, SLOW" if is_slow else "correct"


def _shortened(
    items: Sequence[_Row], row: Callable[[_Row], tuple[str, ...]], merit: Callable[[_Row], tuple[bool, float]]
) -> list[tuple[str, ...]]:
    """A row for each item, or if there are many, for the worst ones and the best."""
    if len(items) <= _MAX_TABLE_ROWS:
        return list(map(row, items))
    *worst, best = sorted(items, key=merit)
    shown = worst[: _MAX_TABLE_ROWS // 2]
    return [
        *map(row, shown),
        (f"({len(worst) - len(shown)} more between these; --json lists all)",),
        row(best),
    ]


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    """The rows as columns. The last but one holds the measurement, and is aligned to the right."""
    full = [row for row in rows if len(row) > 1]
    widths = [max(map(len, column)) for column in zip(*full, strict=True)]
    aligners = [*[str.ljust] * (len(widths) - 2), str.rjust, str.ljust]
    lines = (
        "  ".join(align(cell, width) for cell, width, align in zip(row, widths, aligners, strict=False))
        for row in rows
    )
    return "\n".join(f"  {line}".rstrip() for line in lines)


def _few(rows: Iterable[str]) -> list[str]:
    lines = list(rows)
    if len(lines) > _MAX_FINDING_ROWS:
        lines[_MAX_FINDING_ROWS - 1 :] = [f"and {len(lines) - _MAX_FINDING_ROWS + 1} more"]
    return lines


def _against(value: float, usual: float, unit: Callable[[float], str]) -> str:
    share = f"{value / usual:.0%}" if value >= usual / 100 else "under 1%"
    return f"{unit(value)}, {share} of the usual {unit(usual)}"


def _flops(value: float) -> str:
    return f"{value / 1e12:.1f} TFLOP/s" if value >= 1e12 else f"{value / 1e9:.1f} GFLOP/s"


def _bandwidth(value: float) -> str:
    return f"{value / 1e9:.2f} GB/s" if value >= 1e9 else f"{value / 1e6:.1f} MB/s"
