"""A launcher that a driver has started. It leaves all talk of the job, and the exit code, to the driver."""

import contextlib
import gc
import os
import signal
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from rankrun import __version__
from rankrun.cli.main import OBJECTS_BETWEEN_COLLECTIONS
from rankrun.config.planning import make_plan
from rankrun.config.settings import Settings
from rankrun.core import sockets
from rankrun.core.codec import decode
from rankrun.core.membership import Membership
from rankrun.core.plan import Plan
from rankrun.core.report import Ending, Report, UsageError
from rankrun.core.status_view import StatusView
from rankrun.driver import address_discovery
from rankrun.driver.node_connection import Uplink
from rankrun.driver.protocol import Start, on_top_of
from rankrun.launch import launch
from rankrun.ranks.output.console import Consoles
from rankrun.ranks.output.reporter import Reporter
from rankrun.runs.recorder import RunRecorder
from rankrun_preflight.findings import Finding


class _Refusal(Exception):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


class _Reporter(Reporter):
    """Tells the driver from a thread, since a slow reader must not hold up the launcher."""

    def __init__(self, uplink: Uplink, plan: Plan) -> None:
        super().__init__(Consoles(), "none", flags=plan.flags)
        self._uplink = uplink
        self.errands = ThreadPoolExecutor(1)

    def say(self, text: str) -> None:
        self.errands.submit(self._uplink.tell, "say", text=text)

    def progress(self, report: Report) -> None:
        self.errands.submit(self._uplink.tell, "progress", report=asdict(report))

    def remark(self, finding: Finding) -> None:
        self.errands.submit(self._uplink.tell, "remark", finding=asdict(finding))


class _DriversRecord:
    """The run folder is the driver's, which hears of reports in other ways."""

    id = ""

    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink

    def begin(self, report: Report) -> None:
        pass

    def status_view_wanted(self) -> bool:
        if wanted := self._uplink.status_view_wanted.is_set():
            self._uplink.status_view_wanted.clear()
        return wanted

    def show(self, status_view: StatusView) -> None:
        self._uplink.tell("scene", status_view=asdict(status_view))

    def end(self, report: Report) -> None:
        pass


def main(number: str | None = None) -> None:
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    node = int(number or os.environ["SLURM_NODEID"])
    for warning in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(warning, lambda *_: None)
    uplink = Uplink(node)
    kind, fields = _last_message(uplink, node)
    uplink.drain()
    uplink.tell(kind, **fields)


def _last_message(uplink: Uplink, node: int) -> tuple[str, dict[str, object]]:
    try:
        return "ended", {"report": asdict(_take_part(uplink, node))}
    except UsageError as error:
        return "usage", {"text": str(error)}
    except _Refusal as refusal:
        return "refusal", {"finding": asdict(refusal.finding)}
    except ImportError as error:
        return "gone", {"last_words": f"ImportError: {error}"}
    except BaseException:
        traceback.print_exc()
        return "gone", {}


def _take_part(uplink: Uplink, node: int) -> Report:
    address, start = _gather(uplink, node)
    if node in start.left_out:
        return Report(Ending.refused(), ())
    job = start.job
    _enter(job.folder, must=start.platform in ("ssh", "slurm"))
    os.environ.update(on_top_of(os.environ, job.environment, job.named), RANKRUN_TOKEN=start.token)
    membership = Membership(
        nnodes=len(start.names) - len(start.left_out),
        node_rank=node - sum(other < node for other in start.left_out),
        host=address,
        port=start.port,
        id=start.id,
        names=start.names,
        nproc=start.slots[node] or None,
        fills_gpus=start.platform == "slurm",
    )
    settings = Settings(job.typed, os.environ, job.config)
    plan = make_plan(settings, job.words, job.check_only, membership)
    for note in settings.notes:
        uplink.tell("say", text=note)
    reporter = _Reporter(uplink, plan)
    with reporter.errands:
        return launch(plan, RunRecorder(_DriversRecord(uplink)), reporter)


def _gather(uplink: Uplink, node: int) -> tuple[str, Start]:
    """Returns node 0's address, once every node has found one."""
    greeting = uplink.next_order()
    try:
        beacon = address_discovery.Beacon(greeting["port"], greeting["id"]) if node == 0 else None
    except OSError as error:
        raise _Refusal(sockets.port_in_use(greeting["port"], error)) from error
    with contextlib.closing(beacon) if beacon else contextlib.nullcontext():
        where = {"port": beacon.port, "addresses": address_discovery.own_addresses()} if beacon else {}
        uplink.tell("hello", version=__version__, host=socket.gethostname(), **where)
        search = uplink.next_order()
        address, obstacle = address_discovery.reach(search["addresses"], search["port"], greeting["id"])
        uplink.tell("found", obstacle=obstacle)
        return address, decode(Start, uplink.next_order())


def _enter(folder: str, must: bool) -> None:
    try:
        os.chdir(folder or os.curdir)
    except OSError as error:
        if must:
            host = socket.gethostname()
            message = f"cannot enter the working folder {folder} on {host}: {error.strerror}"
            fix = "start from a folder that all hosts have."
            raise _Refusal(Finding("folder-missing", "error", message, fix, hosts=(host,))) from error
