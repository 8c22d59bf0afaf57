"""The path of an elastic job: gather, check, run, and again whenever the hosts change."""

import asyncio
from dataclasses import replace

from rankrun.checks.preflight import Preflight
from rankrun.checks.symmetry.check import compare_hosts, reread_scripts
from rankrun.core.plan import CHECKS, REHEARSAL, Elasticity, Plan
from rankrun.core.report import EXIT_HOST_LOST, Ending, JobEnded, Report, Run
from rankrun.job import membership
from rankrun.job.attempt import Attempt
from rankrun.job.coordinator import Coordinator
from rankrun.job.elastic import Admission, Roster, blamed
from rankrun.protocol.messages import Notice, Progress
from rankrun.protocol.pool import AgentPool, Member
from rankrun.protocol.server import ControlServer
from rankrun.runtimes.environment import Store
from rankrun_preflight.findings import Finding

# A host that is going down may take its ranks a moment before its launcher.
_LOSS_SECONDS = 2.0
_ECHOES_OF_LOSS = ("peer-lost", "rank-left-early", "collective-skipped")


class ElasticCoordinator(Coordinator):
    """The lobby stays open. Only failures count against --max-restarts; changes of hosts do not."""

    def __init__(self, plan: Plan, pool: AgentPool, server: ControlServer | None, limits: Elasticity) -> None:
        super().__init__(plan, pool, server)
        self._limits = limits
        self._roster = Roster(pool, plan.rendezvous, limits, self._tell_of)
        self._veterans: set[Member] = set()  # those of the last attempt
        self._seated: set[Member] = set()  # those for whom the places were last given out

    async def _conduct(self) -> Ending:
        failures, last_call, reason = 0, self._limits.last_call, ""
        while True:
            store = await self._form(last_call)
            if store is None or self._run is None:
                return Ending("ok", 0)
            self._restarts += bool(self._veterans)
            self._veterans = set(self._pool.members)
            self._roster.losses.clear()
            self._pool.tell_all(Progress(self._report(Ending("ok", 0))))
            if self._restarts:
                size = f"{self._run.world_size} rank{'s' * (self._run.world_size != 1)}"
                self._pool.tell_all(Notice(f"restarting with {size} on {self._run.hosts}{reason}"))
            ending, last_call, reason = await self._attempt(store, self._run), 0.0, ""
            if ending and (ending.outcome != "failed" or not self._roster.has_losses):
                max_restarts = max(member.arrival.max_restarts for member in self._pool.members)
                if ending.outcome != "failed" or failures >= max_restarts:
                    return ending
                failures += 1
                reason = f" (failure {failures} of {max_restarts})"
            elif self._roster.has_losses and self._limits.is_open:
                last_call = self._limits.last_call
            if ending:
                self._remember(ending)
            await self._roster.stand_down()

    async def _attempt(self, store: Store, run: Run) -> Ending | None:
        """None if it ended because the hosts change."""
        attempt = Attempt(self._pool, self._orders())
        admission = Admission(self._plan, self._pool, self._roster, run, self._limits.last_call)
        admitting = asyncio.create_task(admission.keep(attempt.call_off))
        try:
            ending = await attempt.run(store, self._restarts)
        except JobEnded as ended:
            if self._pool.interruption:
                raise
            ending = ended.ending
        finally:
            admitting.cancel()
        is_an_echo = any(cause.code in _ECHOES_OF_LOSS for cause in ending.findings[:1])
        if ending.outcome == "failed" or is_an_echo:
            await self._pool.wait_until(lambda: self._roster.has_losses, _LOSS_SECONDS * (run.nnodes > 1))
            if self._roster.has_losses and is_an_echo:
                return None
        is_outgrown = ending.outcome == "ok" and attempt.is_called_off
        return None if is_outgrown or ending.outcome == "host-lost" else ending

    async def _form(self, last_call: float) -> Store | None:
        """Returns when enough hosts have passed their checks, with a store unless that was all."""
        while True:
            await self._gather(last_call)
            try:
                refusal = await self._check()
                if refusal is None:
                    return None if self._plan.preflight.only else await self._open_store(False)
            except JobEnded as ended:
                if ended.ending.outcome != "host-lost" or self._pool.interruption:
                    raise
                last_call = self._limits.last_call * self._limits.is_open
            else:
                self._mend(refusal)
                last_call = 0
            await self._roster.stand_down()

    async def _gather(self, last_call: float) -> None:
        try:
            await self._roster.gather(last_call)
        except JobEnded as ended:
            if not self._veterans:
                self._preflight.fail_roll_call(ended.ending)
            raise
        if self._veterans and self._newcomers:
            await self._roster.stand_down()  # one may be in the middle of its vetting

    async def _check(self) -> Report | None:
        """With fewer hosts, a job that has run is refused only if it no longer fits."""
        members = self._pool.members
        for member in members:
            member.needed = True
        if self._roster.has_losses or len(members) < self._limits.least:  # since they were gathered
            raise JobEnded(Ending("host-lost", EXIT_HOST_LOST))
        if set(members) == self._veterans == self._seated:
            return None
        if self._veterans:
            await self._look_for_edits()
        run, self._seated = membership.seat(members), set(members)
        if self._run:
            # A seed that is set on one node must serve the others, even if they have run with another.
            seed = run.hash_seed if any(m.arrival.hash_seed for m in members) else self._run.hash_seed
            run = replace(run, id=self._run.id, start_time=self._run.start_time, hash_seed=seed)
        self._run = run
        if differing := membership.differing_flags(members):
            return Report(Ending.refused(differing), ())
        preflight, spared = Preflight(self._plan, self._pool, self._open_store), set[str]()
        if not self._veterans:
            self._preflight = preflight
        else:
            spared = {REHEARSAL, *({"scan"} if self._newcomers else set(CHECKS) - {"memory"})}
        try:
            await preflight.run(run, spared)
        except JobEnded as ended:
            if ended.ending.outcome != "refused":
                raise
            return Report(ended.ending, preflight.results)
        return None

    async def _look_for_edits(self) -> None:
        """Among hosts that have worked together, a difference only warns."""
        members = self._pool.members
        if len(members) < 2 or any("symmetry" in member.arrival.skip for member in members):
            return
        await reread_scripts(self._pool)
        if self._newcomers:  # the preflight compares them all
            return
        for finding in (await compare_hosts(self._pool)).findings:
            if finding.severity == "error":
                self._tell_of(replace(finding, severity="warning"))

    def _mend(self, refusal: Report) -> None:
        """Leaves out those at fault. Raises `JobEnded` if that cannot help."""
        culprits = blamed(self._pool.members, refusal)
        if self._veterans and self._newcomers:  # the job worked without them
            self._roster.leave_out(culprits & self._newcomers or self._newcomers, refusal)
        elif len(culprits) < len(self._pool.members) and (
            len(self._roster.everyone) - len(culprits) >= self._limits.least
        ):
            self._roster.leave_out(culprits, refusal)
        elif self._veterans:
            cause = refusal.findings[0]
            message = f"the job cannot go on with the nodes that are left ({cause.code})\n{cause.message}"
            gone = tuple(sorted({m.arrival.host for m in self._veterans.difference(self._pool.members)}))
            fix = "raise the minimum of --nnodes, and run the job again."
            raise JobEnded(Ending.host_lost(Finding("host-lost", "error", message, fix, hosts=gone)))
        else:
            raise JobEnded(refusal.ending)

    def _tell_of(self, finding: Finding) -> None:
        """A host may go twice for one reason, and equal findings are said only once."""
        when = f"attempt {self._restarts}: " * bool(self._veterans)
        self._remark(replace(finding, message=when + finding.message))

    @property
    def _newcomers(self) -> set[Member]:
        return set(self._pool.members) - self._veterans

    async def _free_the_port(self) -> None:
        """The store has a port of its own."""
