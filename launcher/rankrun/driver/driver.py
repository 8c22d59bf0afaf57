"""The driver's main loop. It starts a launcher on each host, forwards signals, and gives one final report."""

import asyncio
import contextlib
import math
import os
import re
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from rankrun._version import __version__
from rankrun.checks.preflight import complete_results, rendezvous_results
from rankrun.core.report import Incident, JobEnded, JobResult, Report, UsageError
from rankrun.driver import protocol
from rankrun.driver.connections import NodeConnections
from rankrun.job.membership import FIRST_NOTICE_SECONDS, NOTICE_SECONDS, host_left_out
from rankrun.platforms.base import RemoteHosts, Starter
from rankrun.platforms.framing import NO_NODE, Gone, Message, Refused
from rankrun.protocol.pool import HOST_LOST_FIX
from rankrun.ranks import signals
from rankrun.ranks.output.console import Consoles
from rankrun.ranks.output.reporter import Reporter
from rankrun.runs.recorder import RunRecorder
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import debug, guard_and_report
from rankrun_preflight.hardware import raise_soft_limits
from rankrun_preflight.ranksets import host_names, name_hosts

if TYPE_CHECKING:
    from rankrun.job.requeue import Requeuer

_Reply = TypeVar("_Reply")

# Hosts that fail for the same reason say so within this time of each other, as their logins vary in speed.
_SAME_CAUSE_SECONDS = 5.0
# After a second Ctrl-C the nodes get this long to report, and a silent one is then abandoned.
_LAST_SIGNAL_SECONDS = 1.0
_ABSENCE_CODES = ("host-left", "host-lost", "host-missing")


@dataclass(frozen=True)
class RemotePlan:
    """Everything that a driver was asked to do."""

    starter: Starter
    remote_hosts: RemoteHosts
    job: protocol.Job
    python: str  # the interpreter on the hosts
    address: str | None  # node 0's, if the user gave it
    port: int  # 0 for any free port
    join_timeout: float
    signals: tuple[str, ...]
    min_nnodes: int = 0  # how many of the hosts it needs, if it is elastic or has spares; otherwise 0


def drive(plan: RemotePlan, recorder: RunRecorder, requeuer: "Requeuer | None" = None) -> Report:
    """Runs the job on its hosts. Raises `UsageError` for an option that is not valid on one of them."""
    raise_soft_limits()
    return asyncio.run(_Driver(plan, recorder, requeuer).run())


@dataclass(frozen=True)
class _StopWaiting(Message, kind="stop-waiting"):
    """What the driver puts in its own inbox to end an interrupted job without the nodes' reports."""


class _Driver:
    def __init__(self, plan: RemotePlan, recorder: RunRecorder, requeuer: "Requeuer | None") -> None:
        self._plan, self._recorder, self._requeuer = plan, recorder, requeuer
        self._reporter = Reporter(Consoles(), "job", plan.job.check_only)
        self._names = [
            host.name.rpartition("@")[2] or f"node {node}"
            for node, host in enumerate(plan.remote_hosts.hosts)
        ]
        # The first message of each kind from each node.
        self._hellos: dict[int, protocol.Hello] = {}
        self._searches: dict[int, protocol.FoundNode0] = {}
        self._reports: dict[int, Report] = {}
        self._gone: dict[int, Gone] = {}
        # By node, the hosts that its report calls lost or missing.
        self._absent_hosts: dict[int, frozenset[str]] = {}
        self._printed_at: dict[str, float] = {}
        self._progress: Report | None = None
        self._started = False
        self._left_out: set[int] = set()
        self._remarks: list[Finding] = []
        self._incidents: tuple[Incident, ...] = ()
        self._interruption: JobResult | None = None

    async def run(self) -> Report:
        self._nodes = NodeConnections(self._plan.remote_hosts, self._reporter.consoles)
        signals.listen(self._plan.signals, self._interrupt, self._forward)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTSTP, self._suspend)
        self._recorder.open(
            lambda: self._nodes.broadcast(protocol.StatusRequest()), self._reporter.consoles.say
        )
        if self._requeuer:
            self._requeuer.lead(self._reporter)
        heartbeat = asyncio.create_task(self._send_heartbeats())
        try:
            await self._nodes.start()
            await self._start_job()
            report = await self._wait_for_report()
        except JobEnded as ended:
            was_starting = self._hellos and not self._started
            checks = complete_results(rendezvous_results(ended.ending) if was_starting else {}, ())
            report = replace(self._progress or Report(ended.ending, checks), ending=ended.ending)
        finally:
            heartbeat.cancel()
            silent = self._missing_from(self._reports if self._progress else self._hellos)
            await self._nodes.close(silent | self._left_out)
        if 0 not in self._reports and len(self._incidents) >= len(report.incidents):
            report = replace(report, incidents=self._incidents)  # only node 0 hears when training resumes
        bad_hosts = host_names([*report.bad_hosts, *report.ending.lost_hosts])
        report = replace(report, remarks=(*self._remarks, *report.remarks), bad_hosts=bad_hosts)
        if self._requeuer:
            report = await self._requeuer.decide(report)
        run_id = await self._recorder.end(report)
        with guard_and_report("the closing message", self._reporter.say):
            self._reporter.conclude(report, run_id)
        await self._reporter.consoles.caught_up()
        return report

    # Starting the job

    async def _start_job(self) -> None:
        job_id, remote_hosts = os.urandom(8).hex(), self._plan.remote_hosts
        hellos = await self._greet(job_id)
        addresses, port = self._addresses_of_node_0(hellos[0]), hellos[0].port
        for node, hello in hellos.items():
            self._names[node] = hello.host
        await self._check_reachability(addresses, port)
        start = protocol.Start(
            job=self._plan.job,
            token=os.urandom(32).hex(),
            id=job_id,
            port=port,
            names=tuple(self._names),
            slots=tuple(host.slots or 0 for host in remote_hosts.hosts),
            left_out=tuple(self._left_out),
            requires_directory=remote_hosts.shares_files,
            fills_gpus=remote_hosts.fills_gpus,
        )
        self._nodes.broadcast(start)
        self._started = True

    async def _greet(self, job_id: str) -> dict[int, protocol.Hello]:
        self._nodes.broadcast(protocol.Greeting(self._plan.port, job_id))
        hellos = await self._wait_for_replies(self._hellos)
        if others := {node: hello.version for node, hello in hellos.items() if hello.version != __version__}:
            hosts, version = [self._names[node] for node in others], next(iter(others.values()))
            self._leave_out(others, _other_version(hosts, f"rankrun {version}", self._plan.python))
        return hellos

    def _addresses_of_node_0(self, hello: protocol.Hello) -> tuple[str, ...]:
        if self._plan.address:
            return (self._plan.address,)
        if self._plan.remote_hosts.hosts[0].name:
            return (self._names[0], *hello.addresses)
        return hello.addresses

    async def _check_reachability(self, addresses: tuple[str, ...], port: int) -> None:
        self._nodes.broadcast(protocol.FindNode0(addresses, port))
        replies = await self._wait_for_replies(self._searches)
        if errors := {node: reply.error for node, reply in replies.items() if reply.error}:
            self._leave_out(errors, _unreachable(self._names, errors, f"{addresses[0]}:{port}"))

    async def _wait_for_replies(self, replies: Mapping[int, _Reply]) -> dict[int, _Reply]:
        """Handles messages until each node is in `replies` or is left out. Raises `JobEnded`."""
        deadline, notice_seconds = time.monotonic() + self._plan.join_timeout, FIRST_NOTICE_SECONDS

        def exited() -> set[int]:
            return self._gone.keys() - self._left_out

        def is_complete() -> bool:
            # The count comes first because it is cheap, and this is asked after every message.
            return len(replies) + len(self._left_out) >= len(self._names) and not self._missing_from(replies)

        while exited() or not is_complete():
            seconds = min(notice_seconds, deadline - time.monotonic())
            await self._handle_until(lambda: bool(exited()) or is_complete(), seconds)
            if exited():
                # Other hosts may be about to fail in the same way, and one finding should name them all.
                await self._handle_until(
                    lambda: self._missing_from(replies) <= self._gone.keys(), _SAME_CAUSE_SECONDS
                )
                nodes = exited()
                self._fail_to_start({n: gone.last_output for n, gone in self._gone.items() if n in nodes})
            elif (absent := self._missing_from(replies)) and time.monotonic() >= deadline:
                silence = f"There was no answer within {self._plan.join_timeout:.0f} s."
                self._fail_to_start(dict.fromkeys(absent, silence))
            elif absent:
                if not self._plan.remote_hosts.queues:
                    self._reporter.say(f"waiting for {name_hosts(self._names[node] for node in absent)}")
                notice_seconds = NOTICE_SECONDS
        return {node: reply for node, reply in replies.items() if node not in self._left_out}

    def _fail_to_start(self, outputs: Mapping[int, str]) -> None:
        by_host = {self._names[node]: output for node, output in outputs.items()}
        self._leave_out(outputs, _start_failure(by_host, self._plan))

    def _leave_out(self, nodes: Collection[int], ending: JobResult) -> None:
        """Ends the job, unless it has node 0 and enough others without these nodes."""
        remaining = len(self._names) - len(self._left_out.union(nodes))
        if 0 in nodes or not 0 < self._plan.min_nnodes <= remaining:
            raise JobEnded(ending)
        self._left_out.update(nodes)
        self._remarks.append(
            host_left_out(host_names(self._names[node] for node in nodes), ending.findings[0])
        )
        self._reporter.remark(self._remarks[-1])

    def _missing_from(self, replies: Mapping[int, object]) -> set[int]:
        return set(range(len(self._names))) - replies.keys() - self._left_out

    # Waiting for the job to end

    async def _wait_for_report(self) -> Report:
        await self._handle_until(self._is_over, None)
        can_lose_nodes = bool(self._plan.min_nnodes)
        if reports := self._valid_reports():
            report = reports[0] if can_lose_nodes and 0 in reports else _majority_report(reports)
            if self._interruption and report.ending.outcome == "interrupted":
                # The nodes name their own hosts, but the signal was sent to this one.
                return replace(report, ending=self._interruption)
            return report
        nodes = [0] if can_lose_nodes else list(self._gone)
        hosts = [self._names[node] for node in nodes]
        raise JobEnded(self._interruption or _connection_lost(hosts, self._gone[nodes[0]].last_output))

    def _is_over(self) -> bool:
        gone = self._gone.keys()
        awaited = self._missing_from(self._reports) - gone
        if self._plan.min_nnodes:
            if 0 in self._reports:  # only the coordinator knows which nodes still belonged to the job
                return not awaited - self._reported_absent([0])
            if 0 not in gone:
                return False
        reports = self._valid_reports()
        if not self._progress and not reports and gone - self._reports.keys():
            return True  # a node may have died before the rendezvous, where its peers would wait for it
        return not awaited - self._reported_absent(reports)

    def _valid_reports(self) -> dict[int, Report]:
        """The reports that describe how the job ended.

        If the job can lose nodes and has lost its coordinator, a node that says anything else left earlier.
        """
        if not self._plan.min_nnodes or 0 in self._reports:
            return self._reports
        return {node: each for node, each in self._reports.items() if each.ending.outcome == "host-lost"}

    def _reported_absent(self, reporters: Iterable[int]) -> set[int]:
        """The nodes that these nodes report as lost. Their transports may take much longer to notice."""
        hosts = frozenset().union(*{self._absent_hosts[node] for node in reporters})
        return {node for node, name in enumerate(self._names) if name in hosts} if hosts else set()

    # Handling messages

    async def _handle_until(self, condition: Callable[[], bool], seconds: float | None) -> None:
        deadline = None if seconds is None else time.monotonic() + seconds
        with contextlib.suppress(asyncio.TimeoutError):  # the caller tests the condition again
            while not condition():
                timeout = None if deadline is None else deadline - time.monotonic()
                self._handle(*await asyncio.wait_for(self._nodes.inbox.get(), timeout))

    def _handle(self, node: int, message: Message) -> None:
        debug(f"node {node} sends: {message.kind}")
        match message:
            case _StopWaiting() if self._interruption:
                raise JobEnded(self._interruption)
            case protocol.BadUsage(text):
                raise UsageError(f"on {self._names[node]}: {text}")
            case Refused(finding):
                self._leave_out([node], JobResult.refused([finding]))
            case protocol.Notice(text):
                self._print_once(text)
            case protocol.Progress(report):
                self._on_progress(report)
            case protocol.Remark(finding):
                with guard_and_report("the showing of a warning", self._print_once):
                    self._reporter.remark(finding)
                self._recorder.warn(finding)
            case protocol.Metrics(metrics):
                self._incidents = metrics.incidents
                self._recorder.measure(metrics)
            case protocol.Status(view):
                with guard_and_report("the record of the ranks' status", self._print_once):
                    self._recorder.show(view)
            case _ if 0 <= node < len(self._names):
                self._record(node, message)

    def _record(self, node: int, message: Message) -> None:
        match message:
            case protocol.Hello():
                self._hellos.setdefault(node, message)
            case protocol.FoundNode0():
                self._searches.setdefault(node, message)
            case Gone():
                self._gone.setdefault(node, message)
            case protocol.Ended(report):
                findings = self._reports.setdefault(node, report).findings
                hosts = frozenset(h for each in findings if each.code in _ABSENCE_CODES for h in each.hosts)
                # Equal sets share one object, so that a thousand of them can be compared by identity.
                equal = (known for known in self._absent_hosts.values() if known == hosts)
                self._absent_hosts[node] = next(equal, hosts)

    def _print_once(self, text: str) -> None:
        """Prints a line, unless another node has just sent the same one."""
        if time.monotonic() > self._printed_at.get(text, -math.inf) + _SAME_CAUSE_SECONDS:
            self._printed_at[text] = time.monotonic()
            self._reporter.say(text)

    def _on_progress(self, report: Report) -> None:
        """Shows the start of an attempt. Every node reports it, and only the first report is used."""
        if not self._progress or report.restarts > self._progress.restarts:
            self._progress = report
            if self._requeuer:
                self._requeuer.on_attempt(report)
            self._recorder.begin(report)
            with guard_and_report("the starting message", self._reporter.say):
                self._reporter.progress(report)

    # Signals and heartbeats

    def _interrupt(self, signum: int) -> None:
        is_repeated = self._interruption is not None and signum == signal.SIGINT
        self._interruption = self._interruption or JobResult.interrupted(signum, socket.gethostname())
        if self._started:
            self._forward(signum)
        if is_repeated or not self._started:
            delay = _LAST_SIGNAL_SECONDS if is_repeated else 0
            asyncio.get_running_loop().call_later(
                delay, self._nodes.inbox.put_nowait, (NO_NODE, _StopWaiting())
            )

    def _forward(self, signum: int) -> None:
        self._nodes.broadcast(protocol.Signal(signum))

    def _suspend(self) -> None:
        """Handles Ctrl-Z, which the nodes must not mistake for a lost connection."""
        self._nodes.broadcast(protocol.Pause())
        os.kill(os.getpid(), signal.SIGSTOP)

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(protocol.HEARTBEAT_SECONDS)
            self._nodes.broadcast(protocol.Heartbeat())


# What the driver concludes from what its nodes have sent

# The host has the package, but its version keeps the launcher's entry point in another module.
_OTHER_LAYOUT = re.compile(r"No module named 'rankrun\.")
_NOT_INSTALLED = re.compile(
    r"No module named|ImportError|(sh|execve\(\)):.*(No such file|not found)|cannot run /"
)
_INSTALL_FIX = "on each of those hosts, run `python -m pip install .` in a clone of rankrun {}, with {}."
_OTHER_PYTHON_FIX = " If it is installed for another interpreter, name that with --remote-python."


def _start_failure(outputs: Mapping[str, str], plan: RemotePlan) -> JobResult:
    """Explains hosts whose launchers never answered, from what their transports printed."""
    output = next(iter(outputs.values()))
    hosts = host_names(outputs)
    if _OTHER_LAYOUT.search(output):
        return _other_version(list(outputs), "another version of rankrun", plan.python)
    if _NOT_INSTALLED.search(output):
        message = f"rankrun is not installed on {name_hosts(hosts)}\n{output.splitlines()[-1]}"
        fix = _INSTALL_FIX.format(__version__, plan.python) + _OTHER_PYTHON_FIX
        return JobResult.refused([Finding("rankrun-missing", "error", message, fix, hosts=hosts)])
    message, fix = f"could not start on {name_hosts(hosts)}\n{output}", plan.starter.start_advice(output)
    return JobResult.host_lost(Finding("host-missing", "error", message, fix, hosts=hosts))


def _other_version(hosts: Sequence[str], installed: str, python: str) -> JobResult:
    names = host_names(hosts)
    message = f"{name_hosts(names)} has {installed}, but this command runs rankrun {__version__}"
    fix = _INSTALL_FIX.format(__version__, python)
    return JobResult.refused([Finding("rankrun-differs", "error", message, fix, hosts=names)])


def _unreachable(names: Sequence[str], errors: Mapping[int, str], endpoint: str) -> JobResult:
    """Explains nodes that cannot connect to node 0."""
    others = [names[node] for node in errors if node != 0]
    if len(others) == 1:  # either end of that link may be at fault
        at_fault = [names[0], *others]
    elif 0 < len(others) < len(names) - 1:
        at_fault = others
    else:  # no other node gets through, or node 0 cannot reach itself
        at_fault = [names[0]]
    error = next(iter(errors.values()))
    message = f"{name_hosts(others or names[:1])} cannot reach {names[0]} at {endpoint}: {error}"
    fix = "open that port between the hosts, or choose another with --master-port and --master-addr."
    return JobResult.refused([Finding("host-unreachable", "error", message, fix, hosts=host_names(at_fault))])


def _connection_lost(hosts: Sequence[str], last_output: str) -> JobResult:
    message = f"lost the connection to {name_hosts(hosts)}\n{last_output}".rstrip()
    return JobResult.host_lost(Finding("host-lost", "error", message, HOST_LOST_FIX, hosts=host_names(hosts)))


def _majority_report(reports: Mapping[int, Report]) -> Report:
    """The nodes agree unless the network was partitioned. In that case the larger side's report is used."""

    def verdict(report: Report) -> object:
        return report.ending.exit_code, tuple(finding.hosts for finding in report.ending.findings[:1])

    votes = Counter(map(verdict, reports.values()))
    return max((reports[node] for node in sorted(reports)), key=lambda report: votes[verdict(report)])
