"""Carries out --requeue: watches the SLURM job's time limit, and requeues the job when rankrun has finished.

Under srun every task reaches the same decision, so that their reports agree. The coordinator acts on it. The
others stay until it has, since srun may kill all tasks when one fails, and take over if it does not: first
the deputy, and then a few more, since a job's launchers may be in several SLURM jobs.
"""

import asyncio
import contextlib
import math
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from rankrun.core.membership import int_variable
from rankrun.core.offload import run_in_thread
from rankrun.core.report import Report
from rankrun.job import requeue_policy as policy
from rankrun.job.requeue_policy import Decision, Evidence
from rankrun.platforms import slurm, slurm_control
from rankrun.platforms.slurm_control import SlurmError, SlurmJob, SlurmNode, WarningSignal
from rankrun.platforms.slurm_signals import ListeningStep
from rankrun.ranks import signals
from rankrun.ranks.output.reporter import Reporter
from rankrun.runtimes.job_id import is_inside_rank
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import debug, guard_and_report

# This long before the time limit, ranks that still run get SIGTERM.
_STOP_SECONDS = 15
# Ranks that have only just been warned may still be saving, and get it later.
_SAVING_SECONDS, _LATE_STOP_SECONDS = 120, 6
# This long before it, the job is requeued even if they have not exited.
_LAST_SECONDS = 3
_REFRESH_SECONDS = 60
_TRIES, _RETRY_SECONDS = 3, 1
# How long a task leaves the requeue to a live coordinator, and to the task whose turn is before its own.
_COORDINATOR_SECONDS, _TURN_SECONDS = 20, 3
_STAND_INS = 3
# The other tasks get this long to write their reports and the last of their output.
_OTHER_TASKS_SECONDS = 1
_SAME_SIGNAL_SECONDS = 1
_CONTAINER_FIX = (
    "in a container, mount SLURM's commands, configuration and munge socket, or start rankrun outside it."
)


class Requeuer:
    """One launcher's or driver's part in requeueing. If it `starts_tasks`, SLURM signals its ranks for it.

    `endpoint` is the coordinator's, and is given only if the job can go on without this node.
    """

    def __init__(
        self,
        environ: Mapping[str, str],
        max_requeues: int,
        grace: float,
        starts_tasks: bool,
        endpoint: tuple[str, int] | None,
        say: Callable[[str], None],
    ) -> None:
        self._environ, self._max_requeues, self._grace, self._say = environ, max_requeues, grace, say
        self._starts_tasks, self._is_in_script = starts_tasks, slurm.current_allocation(environ) is not None
        self._endpoint = endpoint
        self._reference = slurm_control.job_reference(environ)
        self._restarts_at_start = int_variable(environ, "SLURM_RESTART_COUNT", 0)
        self._signals: list[tuple[int, float]] = []
        self._job: SlurmJob | None = None  # as last seen
        self._warning: WarningSignal | None = None
        self._reporter: Reporter | None = None  # set only where this process leads
        self._remarks: list[Finding] = []
        self._progress: Report | None = None
        self._step: ListeningStep | None = None
        self._watching: asyncio.Task[None] | None = None
        self._decision: Decision | None = None
        self._has_coordinator, self._is_deputy = True, False
        self._ranks_gone_at = 0.0  # on all nodes
        signals.observe(self._note_signal)

    # While the job runs

    def lead(self, reporter: Reporter) -> None:
        """Makes this process the one that watches the time limit and requeues."""
        self._reporter = reporter
        self._watching = asyncio.create_task(self._watch(reporter))

    def on_attempt(self, report: Report) -> None:
        """The ranks are about to start or restart."""
        is_first, self._progress = self._progress is None, report
        with guard_and_report("--requeue", self._say):
            if is_first:
                self._signals.clear()  # no rank got these
                if self._is_in_script and "SLURMD_NODENAME" in self._environ:
                    self._listen_in_step()
            elif self._reporter and self._job and self._evidence(self._job).warned_by:
                self._stop(
                    self._job, "the time limit's warning has come, so the job is requeued, not restarted"
                )

    def _note_signal(self, signum: int) -> None:
        self._signals.append((signum, time.time()))

    def _received_within(self, seconds: float) -> set[int]:
        return {signum for signum, when in self._signals if time.time() - when < seconds}

    def _listen_in_step(self) -> None:
        """The step starts after the job's own, which old releases of SLURM would make wait for its CPU."""

        def relay(signum: int) -> None:
            if self._starts_tasks or signum in self._received_within(_SAME_SIGNAL_SECONDS):
                self._note_signal(signum)
            else:
                os.kill(os.getpid(), signum)

        def warn(error: str) -> None:
            time.sleep(_SAME_SIGNAL_SECONDS)  # the end of the job may reach the step first
            if all(signum != signal.SIGTERM for signum, _ in self._signals):
                message = f"rankrun cannot hear a warning signal that SLURM sends to job steps: {error}"
                self._warn(message, "ask for it with --signal=B:USR1@300, and start rankrun with exec.")

        try:
            self._step = ListeningStep(self._environ, signals.observed(), relay, warn)
        except OSError as error:
            warn(f"cannot run srun: {error.strerror}")

    async def _watch(self, reporter: Reporter) -> None:
        with guard_and_report("the watch of the time limit", self._say):
            try:
                job = self._job = await run_in_thread(self._show_job)
            except SlurmError as error:
                self._warn(f"--requeue may have no effect: {error}", _CONTAINER_FIX)
            else:
                self._restarts_at_start = job.restarts
                await self._check_submission(job, reporter)
            while self._job is None or policy.obstacle(self._job, self._max_requeues):
                await self._refresh_after(_REFRESH_SECONDS)
            await self._wait_until_left(_STOP_SECONDS)
            if self._received_within(_SAVING_SECONDS).intersection(signals.FORWARDED):
                await self._wait_until_left(_LATE_STOP_SECONDS)
            self._stop(self._job, "the time limit is near, so the ranks are stopped for a requeue")
            exclusions = await self._exclusions_so_far(self._job)
            await self._wait_until_left(_LAST_SECONDS)
            await self._requeue_unfinished(exclusions)

    async def _check_submission(self, job: SlurmJob, reporter: Reporter) -> None:
        """Warns at the start of what would spoil a requeue hours later."""
        if blocked := policy.obstacle(job, self._max_requeues):
            self._warn(f"SLURM job {job.id} will not be requeued: {blocked[0]}", blocked[1])
            return
        warning = self._warning = await run_in_thread(lambda: self._requested_warning(job))
        if job.limit_at and warning is None:  # not a warning, since the command line cannot be seen
            reporter.say(
                f"this job is requeued at its time limit. Unless sbatch was given a warning signal, such as "
                f"--signal=USR1@300, the ranks get only SIGTERM, {_STOP_SECONDS} s before the limit"
            )
        elif job.limit_at and warning and warning.kills_shell:
            message = (
                f"--signal=B: sends {warning.name} only to the batch shell, which it would kill. The ranks "
                "get SIGTERM before that, and no warning"
            )
            self._warn(message, "leave out the B:, or start rankrun with exec and without srun.")
        with _logging_errors():
            if not await run_in_thread(lambda: slurm_control.appends_output(self._environ)):
                self._warn(
                    "a requeue will overwrite the job's output file", "submit it with --open-mode=append."
                )

    async def _wait_until_left(self, seconds: float) -> None:
        """SLURM is asked again before this returns, because the limit may have been raised."""
        while (remaining := self._deadline() - seconds - time.time()) > 0:
            await self._refresh_after(min(remaining, _REFRESH_SECONDS))

    async def _refresh_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        with _logging_errors(), contextlib.suppress(asyncio.TimeoutError):  # the last answer then stands
            self._job = await run_in_thread(
                lambda: slurm_control.show_job(self._reference), _LAST_SECONDS - 1
            )

    def _deadline(self) -> float:
        """The Unix time from which SLURM may end the job."""
        if not (self._job and self._job.is_running and self._job.limit_at):
            return math.inf
        if self._warning and self._warning.kills_shell:
            return self._job.limit_at - self._warning.seconds - policy.EARLY_WARNING_SECONDS / 2
        return self._job.limit_at

    def _stop(self, job: SlurmJob, reason: str) -> None:
        if self._reporter and not policy.obstacle(job, self._max_requeues):
            self._reporter.say(reason)
            os.kill(os.getpid(), signal.SIGTERM)

    async def _exclusions_so_far(self, job: SlurmJob) -> Mapping[str, Sequence[str]]:
        """Those of the hosts that were replaced. The requeue must not wait long for them."""
        if hosts := self._progress.bad_hosts if self._progress else ():
            with contextlib.suppress(asyncio.TimeoutError):
                nodes = await run_in_thread(lambda: _partitions(job), _LAST_SECONDS - 1)
                return policy.exclude(hosts, job.components, nodes).lists
        return {}

    async def _requeue_unfinished(self, exclusions: Mapping[str, Sequence[str]]) -> None:
        """Requeues before the report is written, since SLURM might kill this process first."""
        if self._reporter and self._job and not policy.obstacle(self._job, self._max_requeues):
            job = self._job
            self._reporter.say(f"requeueing SLURM job {job.id} at its time limit, while the ranks still stop")
            with _logging_errors():  # it is tried again when they have
                await run_in_thread(lambda: slurm_control.requeue(job, exclusions))

    def _warn(self, message: str, fix: str) -> None:
        self._remarks.append(Finding("requeue-limited", "warning", message, fix))
        if self._reporter:
            self._reporter.remark(self._remarks[-1])

    # When the ranks have ended

    async def decide(self, report: Report, has_coordinator: bool = True, is_deputy: bool = False) -> Report:
        """Returns the final report, which says whether the job is requeued."""
        self._has_coordinator, self._is_deputy = has_coordinator, is_deputy
        with guard_and_report("--requeue", self._say):
            if self._watching:
                self._watching.cancel()
            if self._step:
                await run_in_thread(self._step.close)
            if policy.may_need_requeue(report, self._signals):
                self._decision = await run_in_thread(lambda: self._decide(report))
        if self._decision:
            self._remarks.append(self._decision.finding)
        return replace(report, remarks=(*report.remarks, *self._remarks))

    def _decide(self, report: Report) -> Decision | None:
        has_failed = report.ending.outcome not in ("ok", "interrupted")
        if has_failed and self._endpoint and not self._reporter and not _is_closed(self._endpoint):
            return None  # this node may only have dropped out of a job that still runs
        try:
            job = self._job = self._show_job()
        except SlurmError as error:
            return policy.not_requeued(self._reference, str(error), _CONTAINER_FIX)
        self._warning = self._warning or self._requested_warning(job)
        nodes = _partitions(job) if policy.hosts_to_avoid(report) else {}
        evidence = self._evidence(job)
        if report.run and report.run.nnodes > 1:
            # After a signal each launcher stops its own ranks, and tells nobody when they are gone.
            is_unknown = report.ending.outcome == "interrupted" and not self._starts_tasks
            stops = (when for signum, when in self._signals if signum == report.ending.exit_code - 128)
            signalled_at = min(stops, default=evidence.now)
            gone_at = signalled_at + self._grace if is_unknown else 0
            self._ranks_gone_at = max(gone_at, evidence.now + _OTHER_TASKS_SECONDS)
        return policy.decide(report, evidence, self._max_requeues, nodes)

    def carry_out(self) -> Finding | None:
        """Requeues the job if that was decided, which may end this process. Returns why that failed."""
        if not (self._decision and self._decision.requeues and self._job):
            return None
        # scontrol inherits this, and so survives the SIGTERM that it causes.
        for signum in (signal.SIGTERM, *signals.FORWARDED):
            signal.signal(signum, signal.SIG_IGN)
        decided_for, turn = self._job, self._turn()
        at = min(self._ranks_gone_at, self._deadline() - _LAST_SECONDS) if self._job.is_running else 0
        delay = (_COORDINATOR_SECONDS if self._has_coordinator else 0) + _TURN_SECONDS * turn if turn else 0
        if _is_terminated_within(max(0, at - time.time()) + delay) and turn:
            return None
        # Only the coordinator can tell a host that was replaced from one that ends the job.
        if turn > _STAND_INS or (turn and self._has_coordinator and self._decision.finding.hosts):
            return None
        try:
            job = self._show_job()
            if job.restarts > decided_for.restarts:
                return None
            if decided_for.is_running and not (job.is_running or job.has_timed_out):
                return policy.not_requeued(job.id, "it was cancelled meanwhile").finding
            if turn:
                self._say(f"in place of the coordinator, {self._decision.finding.message}")
            slurm_control.requeue(job, self._decision.exclusions)
        except SlurmError as error:
            return self._explain_failure(decided_for, error)
        return None

    def _explain_failure(self, before: SlurmJob, error: SlurmError) -> Finding:
        with _logging_errors():
            if self._show_job().restarts > before.restarts:
                message = (
                    f"SLURM job {before.id} was requeued, but its bad hosts may not be excluded: {error}"
                )
                return Finding("requeue-limited", "warning", message)
        return policy.not_requeued(before.id, str(error), f"run: scontrol requeue {before.id}").finding

    def _turn(self) -> int:
        """This process's place in the order of those that may requeue. The leader's is 0."""
        if self._reporter or self._is_in_script:
            return 0
        if self._is_deputy:
            return 1
        if self._environ.get("SLURM_LOCALID", "0") != "0":
            return _STAND_INS + 1
        return 2 + min(int_variable(self._environ, "SLURM_NODEID", 0), _STAND_INS)

    # Asking SLURM

    def _evidence(self, job: SlurmJob) -> Evidence:
        return Evidence(job, time.time(), tuple(self._signals), self._warning, self._restarts_at_start)

    def _show_job(self) -> SlurmJob:
        """Tries several times, because a busy controller may not answer."""
        for _ in range(_TRIES - 1):
            try:
                return slurm_control.show_job(self._reference)
            except SlurmError as error:
                if isinstance(error.__cause__, OSError):
                    raise
                debug(str(error))
                time.sleep(_RETRY_SECONDS)
        return slurm_control.show_job(self._reference)

    def _requested_warning(self, job: SlurmJob) -> WarningSignal | None:
        with _logging_errors():
            return slurm_control.requested_warning(slurm_control.batch_script(job), self._environ)
        return None


async def can_requeue_without(hosts: Sequence[str], environ: Mapping[str, str], max_requeues: int) -> bool:
    """Whether a job that ended at this moment would be requeued, and could start without these hosts."""
    if (reference := slurm_control.job_reference(environ)) and not is_inside_rank(environ):
        with _logging_errors():
            job = await run_in_thread(lambda: slurm_control.show_job(reference))
            if not policy.obstacle(job, max_requeues):
                nodes = await run_in_thread(lambda: _partitions(job))
                return policy.exclude(hosts, job.components, nodes).is_certain
    return False


def _partitions(job: SlurmJob) -> dict[str, list[SlurmNode]]:
    """The nodes of each of the job's partitions that SLURM tells of."""
    nodes = {}
    for component in job.components:
        with _logging_errors():
            nodes[component.partition] = slurm_control.partition_nodes(component.partition)
    return nodes


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    """For a question to SLURM whose answer rankrun can do without."""
    try:
        yield
    except SlurmError as error:
        debug(str(error))


def _is_closed(endpoint: tuple[str, int]) -> bool:
    """Whether it is certain that nothing listens there. Silence may be only a partition."""
    try:
        socket.create_connection(endpoint, _TURN_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _is_terminated_within(seconds: float) -> bool:
    """Waits for the SIGTERM with which SLURM ends a job that has been requeued or cancelled."""
    received: list[int] = []
    signal.signal(signal.SIGTERM, lambda signum, _: received.append(signum))
    deadline = time.monotonic() + seconds
    while not received and time.monotonic() < deadline:
        time.sleep(0.05)
    signals.ignore_sigterm()
    return bool(received)
