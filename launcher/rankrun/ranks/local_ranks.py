"""One attempt's ranks on this node: starts them, follows them, and tells what becomes of each."""

import asyncio
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from rankrun.core.plan import Plan
from rankrun.core.rank_state import Raised, RankState
from rankrun.core.report import signal_name
from rankrun.ranks.forkserver import START, Forkserver
from rankrun.ranks.hook_listener import HookListener, News
from rankrun.ranks.oom import OomWitness
from rankrun.ranks.output import log_files
from rankrun.ranks.output.console import Consoles
from rankrun.ranks.output.log_files import LogFolder
from rankrun.ranks.output.relay import AttemptOutput
from rankrun.ranks.process_tree import Child, Event, ProcessTree
from rankrun.runtimes.environment import NodePosition, Store, changes_for_rank, path_with_hook
from rankrun.runtimes.setting import NodeContext
from rankrun.watch.collector import Collector
from rankrun.watch.reader import Census
from rankrun_preflight.guard import debug
from rankrun_preflight.ranksets import name_ranks
from rankrun_preflight.redaction import Redactor

# How long a rank may stay suspended, or alive after an uncaught exception, before we mention it.
_SUSPENDED_SECONDS = 2.0
_LINGER_SECONDS = 5.0
_FORGIVEN_SECONDS = 1.0
_STUCK_GRACE_SECONDS = 1.0
_LAST_WORDS_SECONDS = 0.2
_MAX_GAP = 500


@dataclass(frozen=True)
class Surroundings:
    """What stays the same from one attempt to the next."""

    plan: Plan
    setting: NodeContext
    place: NodePosition
    consoles: Consoles
    logs: LogFolder
    redactor: Redactor
    tell: Callable[[RankState], None]


class Ranks:
    def __init__(self, around: Surroundings, store: Store, attempt: int, forkserver: Forkserver) -> None:
        plan, node = around.plan, around.place.node
        self._around, self._attempt = around, attempt
        self._say = around.consoles.say
        self.states = [RankState(rank, node.host) for rank in node.ranks]
        self._raised_by: dict[int, int] = {}
        self._timers: dict[tuple[str, int], asyncio.TimerHandle] = {}
        self._exits: list[asyncio.Task[None]] = []
        self._stopping = False
        self._verdict_is_coming = False
        self._oom = OomWitness()
        private_ports = {store.spare_port, store.port} - {plan.rendezvous.store_port}
        census = Census(node.host, set(map(str, private_ports)))
        self.collector = Collector(node, census, self._living, self._scrub)
        self._hooks = self._listen_to_hooks() if plan.supervision.watch else None
        self._error_files = [around.logs.error_file(attempt, local) for local in range(plan.nproc)]
        self.output = AttemptOutput(plan, node.first_rank, attempt, around.logs, around.consoles)
        children = [self._child(store, local) for local in range(plan.nproc)]
        temp_dirs = list(filter(None, (around.logs.scratch, self._hooks.folder if self._hooks else None)))
        doubt = forkserver.doubt_about([child.env for child in children])
        cold = {START: f"cold: {doubt or 'the template could not fork'}"}
        children = [replace(child, env={**child.env, **cold}) for child in children]
        grace = plan.supervision.shutdown_timeout
        self._scope = ProcessTree(children, grace, self._on_event, temp_dirs, None if doubt else forkserver)
        self._gone = asyncio.create_task(self._clear_up())

    def forward(self, signum: int) -> None:
        self._scope.forward(signum)

    def stop(self, signum: int) -> None:
        self._stopping = True
        self._scope.stop(signum)

    def give_up_on(self, ranks: Collection[int]) -> None:
        """Stuck in a collective, they never run a signal's handler, and have only lost peers to tell of."""
        stuck = [local for local, state in enumerate(self.states) if state.rank in ranks]
        for local in stuck:
            self.output.ranks[local].stderr.hush()
        self._after(_STUCK_GRACE_SECONDS, "stuck", 0, lambda: self._scope.cut_short(stuck))

    def kill(self) -> None:
        self._stopping = True
        self._scope.kill()

    async def inquire(self) -> None:
        self._verdict_is_coming = True
        if self._hooks:
            await self._hooks.inquire()

    async def gone(self) -> None:
        """Returns when every process has ended and been told of. Their output may still be on its way."""
        await asyncio.shield(self._gone)

    def release_tracebacks(self, with_echoes: bool) -> None:
        """For when no verdict will show them. An echo says only that a peer has gone."""
        for state, rank in zip(self.states, self.output.ranks, strict=True):
            if with_echoes or not state.echo:
                rank.stderr.release_traceback()

    def _listen_to_hooks(self) -> HookListener | None:
        try:
            return HookListener(self._on_news, self.collector.subject)
        except OSError as error:
            self.collector.note_gap(f"collectives, stacks and exceptions are not watched: {error}")
            return None

    def _living(self) -> dict[int, int]:
        return {state.rank: state.pid for state in self.states if state.returncode is None}

    def _child(self, store: Store, local: int) -> Child:
        plan = self._around.plan
        changed = {
            **plan.environment,
            **changes_for_rank(plan, self._around.setting, self._around.place, store, self._attempt, local),
            **(self._hooks.variables(local) if self._hooks else {}),
            "PYTHONPATH": path_with_hook(plan),
            "TORCHELASTIC_ERROR_FILE": self._error_files[local],
        }
        env = {name: value for name, value in changed.items() if value is not None}
        output = self.output.ranks[local]
        stdio = (None, output.stdout.rank_end, output.stderr.rank_end)
        cpus = plan.cpus[local] if plan.cpus else frozenset()
        return Child(plan.command.argv(local), env, stdio, cpus, plan.inherited_descriptors)

    async def _clear_up(self) -> None:
        await self._scope.emptied()
        await asyncio.gather(*self._exits)
        for timer in self._timers.values():
            timer.cancel()
        if self._hooks:
            await self._hooks.close()
        self.collector.close()
        self._oom.close()

    def _update(self, local: int, **changes: Any) -> None:
        self.states[local] = replace(self.states[local], **changes)
        self._around.tell(self.states[local])

    def _after(self, seconds: float, topic: str, local: int, action: Callable[[], None]) -> None:
        self._cancel(topic, local)
        self._timers[topic, local] = asyncio.get_running_loop().call_later(seconds, action)

    def _cancel(self, topic: str, local: int) -> None:
        if timer := self._timers.pop((topic, local), None):
            timer.cancel()

    def _on_event(self, event: Event) -> None:
        local = event.index
        match event.event:
            case "started":
                self.states[local] = replace(self.states[local], pid=event.pid)
            case "unstartable":
                self._update(local, returncode=event.returncode, start_error=event.text)
            case "exited":
                self._cancel("suspended", local)
                self._exits.append(asyncio.create_task(self._on_exit(event)))
            case "suspended":
                self._after(_SUSPENDED_SECONDS, "suspended", local, lambda: self._mention_suspended(event))
            case "resumed":
                self._cancel("suspended", local)
            case "unheard":
                who = name_ranks(self.states[index].rank for index in event.indexes)
                self._say(
                    f"{signal_name(event.signum)} was kept from {who}: no handler is set, so it would kill"
                )
            case "swept":
                self._say(f"ended processes that the ranks left behind: {event.text}")
            case "unkillable":
                self._say(f"even SIGKILL did not end process {event.text}; it may be stuck in a driver")

    async def _on_exit(self, event: Event) -> None:
        local = event.index
        state, stderr = self.states[local], self.output.ranks[local].stderr
        changes: dict[str, Any] = {"returncode": event.returncode, "stopped_by_us": event.by_us}
        if event.returncode:
            self._cancel("linger", local)
        elif state.raised and not self._verdict_is_coming:  # a wrapper swallowed the failure
            self._release(local)
        if event.returncode and not event.by_us and not state.raised:
            if event.returncode == -signal.SIGKILL:
                changes["oom"] = self._oom.evidence(state.pid)
            elif recorded := log_files.read_error_file(self._error_files[local]):
                shown = recorded.shown and stderr.route.shown
                changes["raised"] = replace(recorded, traceback=self._scrub(recorded.traceback), shown=shown)
            for _ in range(20):
                if stderr.drained:
                    break
                await asyncio.sleep(_LAST_WORDS_SECONDS / 20)
            changes["last_words"] = self._scrub(stderr.last_words.decode(errors="replace"))
            if not stderr.route.shown:
                changes["hidden_in"] = stderr.route.log.path if stderr.route.log else "the filter"
        self._update(local, **changes)
        if event.returncode and state.raised:
            log_files.complete_error_file(self._error_files[local], state.raised)
        if self._around.plan.output.log_events:
            place = self._around.place
            line = log_files.worker_event(
                self._around.plan, place.node.node_rank, self._attempt, self.states[local]
            )
            self._around.consoles.show(line)

    def _on_news(self, news: News) -> None:
        local = news.local_rank
        if news.kind == "gap":
            debug(f"rank {self._around.place.node.first_rank + local}: {news.text}\n{news.traceback}")
            self.collector.note_gap(self._scrub(news.text)[:_MAX_GAP], local, news.code)
            return
        if not 0 <= local < len(self.states) or self.states[local].returncode is not None:
            return
        raised = None
        if news.type:
            traceback = self._scrub(news.traceback)
            raised = Raised(news.type, traceback, news.exit_code, caused_at=news.caused_at, deed=news.text)
        if news.kind == "glimpse":
            self._update(local, handling=raised, stack=self._scrub(news.stack))
        elif raised:
            stderr = self.output.ranks[local].stderr
            withheld = news.about_to_print and news.whole and news.type != "KeyboardInterrupt"
            if withheld:
                stderr.withholder.expect(news.traceback)
            shown = stderr.route.shown and not withheld
            self._raised_by[local] = news.pid
            self._update(local, raised=replace(raised, shown=shown, after_stop=self._stopping))
            self._after(_LINGER_SECONDS, "linger", local, lambda: self._mention_lingering(local))
        elif self.states[local].raised and self._raised_by[local] != self.states[local].pid:
            if news.kind == "began":
                self._forgive(local)
            elif news.pid == self._raised_by[local]:
                self._after(_FORGIVEN_SECONDS, "linger", local, lambda: self._forgive(local))

    def _forgive(self, local: int) -> None:
        """A wrapper has gone on to its next command, so that exception was not the end."""
        if not self._verdict_is_coming and self.states[local].returncode is None:
            self._release(local)
            self._update(local, raised=None)

    def _release(self, local: int) -> None:
        """Shows a traceback after all, since the rank is not failing of it just now."""
        self._cancel("linger", local)
        stderr = self.output.ranks[local].stderr
        stderr.release_traceback()
        if raised := self.states[local].raised:
            self._update(local, raised=replace(raised, shown=stderr.route.shown))

    def _mention_lingering(self, local: int) -> None:
        state, grace = self.states[local], self._around.plan.supervision.shutdown_timeout
        if state.raised and not self._verdict_is_coming:
            self._release(local)
            if self._raised_by[local] == state.pid and not self._stopping:
                self._say(
                    f"rank {state.rank} raised {state.raised.type} but has not exited: "
                    f"a thread, a child or an exit handler keeps it alive, and has {grace:g} s to finish"
                )
                self._after(grace, "linger", local, lambda: self._update(local, overstayed=True))

    def _mention_suspended(self, event: Event) -> None:
        state = self.states[event.index]
        self._say(
            f"rank {state.rank} ({state.host}) is stopped by {signal_name(event.signum)}, and the others "
            f"may be waiting for it; resume it with: kill -CONT {state.pid}"
        )

    def _scrub(self, text: str) -> str:
        return self._around.redactor.scrub(text)
