"""The entry point of a launcher that a driver has started. The driver prints its messages and its report.

A driver imports this module by name on each host, so other versions can be greeted only while the name stays.
"""

import contextlib
import gc
import os
import signal
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor

from rankrun._version import __version__
from rankrun.cli.main import OBJECTS_BETWEEN_COLLECTIONS
from rankrun.config.planning import make_plan
from rankrun.config.settings import Settings
from rankrun.core import sockets
from rankrun.core.membership import Membership
from rankrun.core.plan import Plan
from rankrun.core.report import JobMetrics, JobResult, Report, UsageError
from rankrun.core.status_view import StatusView
from rankrun.driver import protocol
from rankrun.driver.node import DiscoveryServer, DriverConnection, find_node_0, own_addresses
from rankrun.launch import launch
from rankrun.platforms.framing import Gone, Message, Refused
from rankrun.ranks.output.console import Consoles
from rankrun.ranks.output.reporter import Reporter
from rankrun.runs.recorder import Record, RunRecorder
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import debug


class _Refusal(Exception):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


class _RemoteReporter(Reporter):
    """Sends the launcher's messages to the driver, from a thread so that a slow reader cannot block it."""

    def __init__(self, driver: DriverConnection, plan: Plan) -> None:
        super().__init__(Consoles(), "none", flags=plan.flags)
        self._driver = driver
        self.sender = ThreadPoolExecutor(1)

    def say(self, text: str) -> None:
        self.sender.submit(self._driver.send, protocol.Notice(text))

    def progress(self, report: Report) -> None:
        self.sender.submit(self._driver.send, protocol.Progress(report))

    def remark(self, finding: Finding) -> None:
        self.sender.submit(self._driver.send, protocol.Remark(finding))


class _RemoteRunDirectory(Record):
    """Stands in for the run directory, which the driver writes. Reports reach it in other messages."""

    def __init__(self, driver: DriverConnection) -> None:
        self._driver = driver

    def measure(self, metrics: JobMetrics) -> None:
        self._driver.send(protocol.Metrics(metrics))

    def status_view_wanted(self) -> bool:
        if wanted := self._driver.status_view_wanted.is_set():
            self._driver.status_view_wanted.clear()
        return wanted

    def show(self, status_view: StatusView) -> None:
        self._driver.send(protocol.Status(status_view))


def main(node_rank: str | None = None) -> None:
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    node = int(node_rank or os.environ["SLURM_NODEID"])
    # A scheduler's warning signal must not kill the launcher before it has set its own handlers.
    for signum in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, lambda *_: None)
    driver = DriverConnection(node)
    result = _run_to_result(driver, node)
    driver.drain()
    driver.send(result)


def _run_to_result(driver: DriverConnection, node: int) -> Message:
    """Runs this node's part of the job, and returns the last message for the driver."""
    try:
        return protocol.Ended(_run(driver, node))
    except UsageError as error:
        return protocol.BadUsage(str(error))
    except _Refusal as refusal:
        return Refused(refusal.finding)
    except ImportError as error:
        return Gone(f"ImportError: {error}")
    except BaseException:  # noqa: BLE001 (the traceback must be printed while output still reaches the driver)
        traceback.print_exc()
        return Gone()


def _run(driver: DriverConnection, node: int) -> Report:
    address, start = _handshake(driver, node)
    if node in start.left_out:
        return Report(JobResult.refused(), ())
    job = start.job
    _change_directory(job.directory, start.requires_directory)
    os.environ.update(protocol.variables_to_apply(os.environ, job), RANKRUN_TOKEN=start.token)
    membership = Membership(
        nnodes=len(start.names) - len(start.left_out),
        node_rank=node - len([other for other in start.left_out if other < node]),
        host=address,
        port=start.port,
        id=start.id,
        names=tuple(name for other, name in enumerate(start.names) if other not in start.left_out),
        nproc=start.slots[node] or None,
        fills_gpus=start.fills_gpus,
        allows_spares=True,
        left_out=len(start.left_out),
    )
    settings = Settings(job.typed, os.environ, job.config)
    plan = make_plan(settings, job.words, job.check_only, membership)
    for note in settings.notes:
        driver.send(protocol.Notice(note))
    reporter = _RemoteReporter(driver, plan)
    with reporter.sender:
        return launch(plan, RunRecorder(_RemoteRunDirectory(driver)), reporter)


def _handshake(driver: DriverConnection, node: int) -> tuple[str, protocol.Start]:
    """Returns node 0's address and the job, which the driver sends once every node has found an address."""
    greeting = driver.receive(protocol.Greeting)
    with contextlib.ExitStack() as stack:
        if node == 0:
            server = stack.enter_context(contextlib.closing(_listen(greeting)))
            driver.send(protocol.Hello(__version__, socket.gethostname(), server.port, own_addresses()))
        else:
            driver.send(protocol.Hello(__version__, socket.gethostname()))
        search = driver.receive(protocol.FindNode0)
        address, error = find_node_0(search.addresses, search.port, greeting.id)
        driver.send(protocol.FoundNode0(error))
        return address, driver.receive(protocol.Start)


def _listen(greeting: protocol.Greeting) -> DiscoveryServer:
    try:
        return DiscoveryServer(greeting.port, greeting.id)
    except OSError as error:
        raise _Refusal(sockets.port_in_use(greeting.port, error)) from error


def _change_directory(directory: str, is_required: bool) -> None:
    try:
        os.chdir(directory or os.curdir)
    except OSError as error:
        host = socket.gethostname()
        message = f"cannot enter the working directory {directory} on {host}: {error.strerror}"
        if is_required:
            fix = "run rankrun from a directory that exists on all hosts."
            raise _Refusal(Finding("folder-missing", "error", message, fix, hosts=(host,))) from error
        debug(message)
