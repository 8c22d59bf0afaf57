"""Starts a launcher on each host, passes on signals, and gives the job's one verdict."""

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
from dataclasses import asdict, dataclass, replace
from functools import partial

from rankrun import __version__
from rankrun.checks.preflight import roll_call_results, whole
from rankrun.core.codec import decode
from rankrun.core.report import Ending, JobEnded, Report, UsageError
from rankrun.core.status_view import StatusView
from rankrun.driver.connections import Downlink, Fields, News
from rankrun.driver.protocol import BEAT_SECONDS, Job, Start
from rankrun.job.membership import FIRST_NOTICE_SECONDS, NOTICE_SECONDS, left_out
from rankrun.platforms.transports import RemoteHosts
from rankrun.protocol.pool import HOST_LOST_FIX
from rankrun.ranks import signals
from rankrun.ranks.output.console import Consoles
from rankrun.ranks.output.reporter import Reporter
from rankrun.runs.recorder import RunRecorder
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import debug, sparing_the_job
from rankrun_preflight.hardware.limits import raise_soft_limits
from rankrun_preflight.ranksets import host_names, name_hosts

# What the driver concludes from what its nodes have said.

_NOT_INSTALLED = re.compile(
    r"No module named|ImportError|(sh|execve\(\)):.*(No such file|not found)|cannot run /"
)
_STALLED_HANDSHAKE = re.compile(r"^Connection to \S+ port \d+ timed out", re.MULTILINE)
_INSTALL = "on each of those hosts, run `python -m pip install .` in a clone of rankrun {}, with {}."
_OTHER_PYTHON = " If it is installed for another interpreter, name that with --remote-python."
_SLOW_LOGIN = "For a slow login, raise --join-timeout."


def never_came(last_words: Mapping[str, str], python: str, platform: str) -> Ending:
    """For hosts whose carrier ended before their launcher said a word."""
    said = next(iter(last_words.values()))
    hosts = host_names(last_words)
    who = name_hosts(hosts)
    if _NOT_INSTALLED.search(said):
        message = f"rankrun is not installed on {who}\n{said.splitlines()[-1]}"
        fix = _INSTALL.format(__version__, python) + _OTHER_PYTHON
        return Ending.refused([Finding("rankrun-missing", "error", message, fix, hosts=hosts)])
    message = f"could not start on {who}\n{said}"
    return Ending.host_lost(Finding("host-missing", "error", message, _way_in(platform, said), hosts=hosts))


def _way_in(platform: str, said: str) -> str:
    if platform == "ray":
        return ""
    if platform == "slurm" and "cannot run srun" in said:
        return (
            "in a container there may be no srun. Start from outside it: srun --container-image=... rankrun."
        )
    if platform == "slurm":
        return "start the launchers yourself with srun rankrun, if that works."
    if _STALLED_HANDSHAKE.search(said):
        return f"check the MTU: ssh connected, and stalled at its first large packet. {_SLOW_LOGIN}"
    return f"check that you can run a command there without a prompt. {_SLOW_LOGIN}"


def other_versions(versions: Mapping[str, str], python: str) -> Finding | None:
    if not (odd := {host: version for host, version in versions.items() if version != __version__}):
        return None
    message = f"{name_hosts(odd)} has rankrun {next(iter(odd.values()))}, and this is {__version__}"
    return Finding(
        "rankrun-differs", "error", message, _INSTALL.format(__version__, python), hosts=host_names(odd)
    )


def unreachable(names: Sequence[str], obstacles: Mapping[int, str], endpoint: str) -> Finding | None:
    """If several nodes try and none gets through, the fault is node 0's."""
    if not (failed := {node: obstacle for node, obstacle in obstacles.items() if obstacle}):
        return None
    others = [names[node] for node in failed if node]
    if len(others) == 1:  # either end of that link
        at_fault = [names[0], *others]
    else:
        at_fault = others if 0 < len(others) < len(names) - 1 else [names[0]]
    obstacle = next(iter(failed.values()))
    message = f"{name_hosts(others or names[:1])} cannot reach {names[0]} at {endpoint}: {obstacle}"
    fix = "open that port between the hosts, or choose others with --master-port and --master-addr."
    return Finding("host-unreachable", "error", message, fix, hosts=host_names(at_fault))


def lost(hosts: Sequence[str], last_words: str) -> Ending:
    message = f"lost the connection to {name_hosts(hosts)}\n{last_words}".rstrip()
    return Ending.host_lost(Finding("host-lost", "error", message, HOST_LOST_FIX, hosts=host_names(hosts)))


def prevailing(reports: Mapping[int, Report]) -> Report:
    """The nodes agree unless the network has split them. Then the larger side is heard."""

    def gist(report: Report) -> object:
        return report.ending.exit_code, tuple(finding.hosts for finding in report.ending.findings[:1])

    votes = Counter(map(gist, reports.values()))
    return max((reports[node] for node in sorted(reports)), key=lambda report: votes[gist(report)])


# Hosts that fail for one reason all say the same thing, at the same time but for their logins.
_ECHO_SECONDS = 5.0
_LAST_SIGNAL_SECONDS = 1.0
_ABSENCES = ("host-left", "host-lost", "host-missing")


@dataclass(frozen=True)
class RemotePlan:
    """`address` and `port` are node 0's, if the user chose them. An elastic job has `least_nnodes`."""

    remote_hosts: RemoteHosts
    job: Job
    python: str
    address: str | None
    port: int
    patience: float
    signals: tuple[str, ...]
    least_nnodes: int = 0


def drive(remote_plan: RemotePlan, recorder: RunRecorder) -> Report:
    """Raises `UsageError` for options that a host cannot take."""
    raise_soft_limits()
    return asyncio.run(_Driver(remote_plan, recorder).run())


class _Driver:
    def __init__(self, remote_plan: RemotePlan, recorder: RunRecorder) -> None:
        self._remote_plan, self._recorder = remote_plan, recorder
        self._reporter = Reporter(Consoles(), "job", remote_plan.job.check_only)
        self._names = [
            host.name.rpartition("@")[2] or f"node {n}"
            for n, host in enumerate(remote_plan.remote_hosts.hosts)
        ]
        # By kind and node, the first such message.
        self._heard: dict[str, dict[int, Fields]] = {kind: {} for kind in ("hello", "found", "ended", "gone")}
        self._reports: dict[int, Report] = {}
        self._absences: dict[int, frozenset[str]] = {}
        self._said_at: dict[str, float] = {}
        self._progress: Report | None = None
        self._started = False
        self._left_out: set[int] = set()
        self._remarks: list[Finding] = []
        self._interruption: Ending | None = None

    async def run(self) -> Report:
        self._link = Downlink(self._remote_plan.remote_hosts, self._reporter.consoles)
        signals.listen(self._remote_plan.signals, self._interrupt, self._forward)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTSTP, self._suspend)
        self._recorder.open(lambda: self._link.tell_all("scene"))
        beating = asyncio.create_task(self._beat())
        try:
            await self._link.start()
            await self._gather()
            report = await self._follow()
        except JobEnded as ended:
            was_gathering = self._heard["hello"] and not self._started
            checks = whole(roll_call_results(ended.ending) if was_gathering else {}, ())
            report = replace(self._progress or Report(ended.ending, checks), ending=ended.ending)
        finally:
            beating.cancel()
            await self._link.close(self._silent("ended" if self._progress else "hello") | self._left_out)
        report = replace(report, remarks=(*self._remarks, *report.remarks))
        run_id = await self._recorder.end(report)
        with sparing_the_job("the closing message", self._reporter.say):
            self._reporter.conclude(report, run_id)
        await self._reporter.consoles.caught_up()
        return report

    async def _gather(self) -> None:
        """Greets all nodes, has them find node 0, and then gives them the job."""
        remote_plan, job_id = self._remote_plan, os.urandom(8).hex()
        self._link.tell_all("greet", port=remote_plan.port, id=job_id)
        hellos = await self._hear_from_all("hello")
        versions = {self._names[node]: hello["version"] for node, hello in hellos.items()}
        odd = [node for node, hello in hellos.items() if hello["version"] != __version__]
        self._refuse(other_versions(versions, remote_plan.python), odd)
        port, known_as = hellos[0]["port"], self._names[:1] if remote_plan.remote_hosts.hosts[0].name else []
        addresses = [remote_plan.address] if remote_plan.address else [*known_as, *hellos[0]["addresses"]]
        self._names = [hellos[n]["host"] if n in hellos else name for n, name in enumerate(self._names)]
        self._link.tell_all("search", addresses=addresses, port=port)
        obstacles = {node: found["obstacle"] for node, found in (await self._hear_from_all("found")).items()}
        findings = unreachable(self._names, obstacles, f"{addresses[0]}:{port}")
        self._refuse(findings, [node for node, obstacle in obstacles.items() if obstacle])
        start = Start(
            job=remote_plan.job,
            platform=remote_plan.remote_hosts.platform,
            token=os.urandom(32).hex(),
            id=job_id,
            port=port,
            names=tuple(self._names),
            slots=tuple(host.slots or 0 for host in remote_plan.remote_hosts.hosts),
            left_out=tuple(self._left_out),
        )
        self._link.tell_all("start", **asdict(start))
        self._started = True

    async def _hear_from_all(self, kind: str) -> dict[int, Fields]:
        heard, gone = self._heard[kind], self._heard["gone"]
        deadline, pause = time.monotonic() + self._remote_plan.patience, FIRST_NOTICE_SECONDS

        def missed() -> set[int]:
            return gone.keys() - self._left_out

        def is_whole() -> bool:
            return len(heard) + len(self._left_out) >= len(self._names) and not self._silent(kind)

        while missed() or not is_whole():
            await self._until(lambda: bool(missed()) or is_whole(), min(pause, deadline - time.monotonic()))
            if missed():
                await self._until(lambda: not self._silent(kind) - gone.keys(), _ECHO_SECONDS)
                self._miss({n: said.get("last_words", "") for n, said in gone.items() if n in missed()})
            elif (absent := self._silent(kind)) and time.monotonic() >= deadline:
                silence = f"There was no answer within {self._remote_plan.patience:.0f} s."
                self._miss(dict.fromkeys(absent, silence))
            elif absent:
                if self._remote_plan.remote_hosts.platform != "ray":  # it says itself what it waits for
                    self._reporter.say(f"waiting for {name_hosts(self._names[node] for node in absent)}")
                pause = NOTICE_SECONDS
        return {node: fields for node, fields in heard.items() if node not in self._left_out}

    def _miss(self, last_words: Mapping[int, str]) -> None:
        words = {self._names[node]: said for node, said in last_words.items()}
        ending = never_came(words, self._remote_plan.python, self._remote_plan.remote_hosts.platform)
        self._do_without(last_words, ending)

    def _refuse(self, finding: Finding | None, nodes: Collection[int]) -> None:
        if finding:
            self._do_without(nodes, Ending.refused([finding]))

    def _do_without(self, nodes: Collection[int], ending: Ending) -> None:
        """Ends the job, unless it is elastic and keeps its coordinator and enough others."""
        remaining = len(self._names) - len(self._left_out.union(nodes))
        if 0 in nodes or not 0 < self._remote_plan.least_nnodes <= remaining:
            raise JobEnded(ending)
        self._left_out.update(nodes)
        self._remarks.append(left_out(host_names(self._names[node] for node in nodes), ending.findings[0]))
        self._reporter.remark(self._remarks[-1])

    async def _follow(self) -> Report:
        await self._until(self._is_over, None)
        is_elastic, gone = bool(self._remote_plan.least_nnodes), self._heard["gone"]
        if reports := self._valid_reports():
            report = reports[0] if is_elastic and 0 in reports else prevailing(reports)
            if self._interruption and report.ending.outcome == "interrupted":  # they only passed it on
                return replace(report, ending=self._interruption)
            return report
        nodes = [0] if is_elastic else list(gone)
        last_words = gone[nodes[0]].get("last_words", "")
        raise JobEnded(self._interruption or lost([self._names[node] for node in nodes], last_words))

    def _is_over(self) -> bool:
        gone = self._heard["gone"].keys()
        awaited = self._silent("ended") - gone
        if self._remote_plan.least_nnodes:
            if 0 in self._reports:  # only the coordinator knows who still belonged to the job
                return not awaited - self._gone_by([0])
            if 0 not in gone:
                return False
        reports = self._valid_reports()
        if not self._progress and not reports and gone - self._reports.keys():
            return True  # its peers may not have met it, and would wait for it
        return not awaited - self._gone_by(reports)

    def _valid_reports(self) -> dict[int, Report]:
        """In an elastic job that has lost its coordinator, a node that does not say so had left before."""
        if not self._remote_plan.least_nnodes or 0 in self._reports:
            return self._reports
        return {node: each for node, each in self._reports.items() if each.ending.outcome == "host-lost"}

    def _gone_by(self, reporters: Iterable[int]) -> set[int]:
        """The nodes that they say are absent, whose carriers may take long to notice."""
        hosts = frozenset().union(*{self._absences[node] for node in reporters})
        return {node for node, name in enumerate(self._names) if name in hosts} if hosts else set()

    async def _until(self, condition: Callable[[], bool], seconds: float | None) -> None:
        deadline = None if seconds is None else time.monotonic() + seconds
        with contextlib.suppress(asyncio.TimeoutError):
            while not condition():
                timeout = None if deadline is None else deadline - time.monotonic()
                self._take(await asyncio.wait_for(self._link.news.get(), timeout))

    def _take(self, news: News) -> None:
        fields = news.fields
        debug(f"node {news.node} sends: {news.kind}")
        match news.kind:
            case "interrupted" if self._interruption:
                raise JobEnded(self._interruption)
            case "usage":
                raise UsageError(f"on {self._names[news.node]}: {fields['text']}")
            case "refusal":
                self._refuse(decode(Finding, fields["finding"]), [news.node])
            case "say":
                self._say_once(fields["text"])
            case "progress":
                self._take_progress(decode(Report, fields["report"]))
            case "remark":
                with sparing_the_job("the showing of a warning", self._say_once):
                    self._reporter.remark(decode(Finding, fields["finding"]))
            case "scene":
                with sparing_the_job("the record of the ranks' status", self._say_once):
                    self._recorder.show(decode(StatusView, fields["status_view"]))
            case kind if kind in self._heard and 0 <= news.node < len(self._names):
                self._heard[kind].setdefault(news.node, fields)
                if kind == "ended":
                    self._take_report(news.node, decode(Report, fields["report"]))

    def _take_report(self, node: int, report: Report) -> None:
        findings = self._reports.setdefault(node, report).findings
        hosts = frozenset(host for each in findings if each.code in _ABSENCES for host in each.hosts)
        # Equal sets are made one, so that a thousand of them are compared at a glance.
        self._absences[node] = next((known for known in self._absences.values() if known == hosts), hosts)

    def _say_once(self, text: str) -> None:
        if time.monotonic() > self._said_at.get(text, -math.inf) + _ECHO_SECONDS:
            self._said_at[text] = time.monotonic()
            self._reporter.say(text)

    def _take_progress(self, report: Report) -> None:
        """Every node tells of each attempt, and the first is heard."""
        if not self._progress or report.restarts > self._progress.restarts:
            self._progress = report
            self._recorder.begin(report)
            with sparing_the_job("the starting message", self._reporter.say):
                self._reporter.progress(report)

    def _silent(self, kind: str) -> set[int]:
        return set(range(len(self._names))) - self._heard[kind].keys() - self._left_out

    def _interrupt(self, signum: int) -> None:
        insists = self._interruption is not None and signum == signal.SIGINT  # a silent host is then left
        self._interruption = self._interruption or Ending.interrupted(signum, socket.gethostname())
        if self._started:
            self._link.tell_all("signal", signum=signum)
        if insists or not self._started:
            leave = partial(self._link.news.put_nowait, News(0, "interrupted", {}))
            asyncio.get_running_loop().call_later(_LAST_SIGNAL_SECONDS * insists, leave)

    def _forward(self, signum: int) -> None:
        self._link.tell_all("signal", signum=signum)

    def _suspend(self) -> None:
        """Ctrl-Z must not look like a cut connection."""
        self._link.tell_all("pause")
        os.kill(os.getpid(), signal.SIGSTOP)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            self._link.tell_all("beat")
