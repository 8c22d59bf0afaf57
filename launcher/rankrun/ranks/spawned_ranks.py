"""Follows how the processes end that one launched rank has started, and that have joined a world.

Only their parent can tell whether such a failure ends the job, so these states merely explain the parent's.
"""

import signal
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rankrun.core.rank_state import OomEvidence, RaisedException, RankState
from rankrun.core.tracebacks import exception_summary, last_traceback
from rankrun.ranks.hook_listener import FailedChild
from rankrun.watch import procfs
from rankrun.watch.process import WatchedProcess

# A parent that ends this long after its last child has gone on with something else.
_OUTLIVED_SECONDS = 30.0
# The rank and the process of each member.
World = Sequence[tuple[int, WatchedProcess]]


class SpawnedStates:
    """The states of one launched rank's descendants. `oom` looks for evidence of an OOM kill."""

    def __init__(self, host: str, oom: Callable[[int], OomEvidence]) -> None:
        self._host, self._oom = host, oom
        self._endings: dict[int, RankState] = {}  # by process id, in the order in which they became known
        self._changed_at = 0.0
        self._unjoined: dict[int, int] = {}  # the rank of each process that failed before it could join

    def record_exit(self, pid: int, returncode: int, raised: RaisedException | None = None) -> None:
        """Takes what a process says as it ends. An exception is not replaced by what follows from it."""
        if not (pid in self._endings and self._endings[pid].raised):
            self._update(pid, returncode=returncode, raised=raised)

    def record_disconnection(self, process: WatchedProcess, is_stopping: bool) -> None:
        """Notes the death of a process, if the loss of its connection means that."""
        returncode = procfs.returncode(process.pid)
        if process.pid in self._endings or (returncode is None and procfs.is_running(process.pid)):
            return
        is_orderly = bool(process.call_reader and process.call_reader.exiting)
        if returncode == 0 or (returncode is None and is_orderly):
            self._update(process.pid, returncode=0)
            return
        # A launcher stops the other ranks once one has failed, but at first with SIGTERM.
        failures = [state for state in self._endings.values() if state.failed]
        follows = any(not state.secondary_error or returncode != -signal.SIGKILL for state in failures)
        follows |= returncode in (None, -signal.SIGTERM) and all(c.state == "joining" for c in process.claims)
        self._update(process.pid, returncode=1, ended_abruptly=True, stopped_by_us=is_stopping or follows)
        if returncode is not None:
            self.record_returncode(process.pid, returncode)

    def record_returncode(self, pid: int, returncode: int) -> None:
        """Takes the exit status of a process that has died without a word."""
        if pid in self._endings and self._endings[pid].ended_abruptly:
            oom = self._oom(pid) if returncode == -signal.SIGKILL else "none"
            self._update(pid, returncode=returncode, ended_abruptly=False, oom=oom)

    def record_unjoined(self, pid: int, rank: int, returncode: int, raised: RaisedException | None) -> None:
        """Takes the failure of a process that was to become this rank."""
        self._unjoined[pid] = rank
        oom = self._oom(pid) if returncode == -signal.SIGKILL else "none"
        self._update(pid, returncode=returncode, raised=raised, oom=oom)

    def record_first_failure(
        self, child: FailedChild, parent: RaisedException, world: World, first_rank: int | None
    ) -> None:
        """Takes the failure that `mp.spawn` saw first. It has then stopped all other processes.

        Unless a sibling has joined the `world`, they are numbered from `first_rank`, if that is known.
        """
        pid, siblings, ranks = child["pid"], child["siblings"], {p.pid: rank for rank, p in world}
        for other in siblings:
            state = self._endings.get(other)
            if state and (state.ended_abruptly or state.returncode == -signal.SIGTERM):
                is_suspect = other == pid or (
                    state.ended_abruptly and not state.stopped_by_us and pid in ranks
                )
                self._update(other, stopped_by_us=not is_suspect)
        self.record_returncode(pid, child["returncode"])
        offsets = (ranks[other] - index for index, other in enumerate(siblings) if other in ranks)
        if pid not in ranks and (offset := next(offsets, first_rank)) is not None:
            raised = None
            if parent.type == "ProcessRaisedException":
                text = last_traceback(parent.traceback)
                raised = RaisedException(exception_summary(text).partition(":")[0].rpartition(".")[2], text)
            self.record_unjoined(pid, offset + siblings.index(pid), child["returncode"], raised)

    def has_failed(self, pid: int) -> bool:
        return pid in self._endings and self._endings[pid].failed

    def states(self, parent: RankState, world: World) -> tuple[RankState, ...]:
        """Returns the state of each rank and process of a world, in the order in which they ended."""
        order = {pid: index for index, pid in enumerate(self._endings)}
        is_over = all(process.pid in order for _, process in world)
        if is_over and time.monotonic() - self._changed_at > _OUTLIVED_SECONDS:
            return ()
        replaced = {rank for rank, _ in world}
        states = [
            replace(self._endings[pid], rank=r) for pid, r in self._unjoined.items() if r not in replaced
        ]
        for rank, process in sorted(world, key=lambda each: order.get(each[1].pid, len(order))):
            state = self._endings.get(process.pid) or RankState(0, self._host, process.pid)
            if process.is_primary:
                state = self._state_of_parent(parent, any(each.failed for each in states))
            elif state.returncode is None and parent.returncode is not None:
                state = replace(state, returncode=-signal.SIGTERM, stopped_by_us=True)
            states.append(replace(state, rank=rank, last_call=_last_call(process) if state.failed else ""))
        # What a parent raises by itself comes first, since its children die of its exit.
        return tuple(sorted(states, key=lambda s: not (s.is_primary and s.raised and not s.secondary_error)))

    @staticmethod
    def _state_of_parent(parent: RankState, a_child_has_failed: bool) -> RankState:
        """The state of a parent that is a rank too. In Lightning it kills itself when a child has failed."""
        has_given_up = a_child_has_failed and bool(parent.returncode) and not parent.raised
        stopped = parent.stopped_by_us or has_given_up
        return replace(parent, is_primary=True, is_command=False, stopped_by_us=stopped, spawned=())

    def _update(self, pid: int, **changes: Any) -> None:
        self._endings[pid] = replace(self._endings.get(pid) or RankState(0, self._host, pid), **changes)
        self._changed_at = time.monotonic()


def warnings_on_spawning(traits: Collection[str], job_size: int, nproc: int) -> Iterator[str]:
    """Yields what a rank's variables may do to a script with these traits, if it spawns ranks itself."""
    if "mp-spawn" not in traits or "torch-distributed" not in traits:
        return
    reads = "tests-rank-variable" in traits or (
        "reads-rank-variable" in traits and "sets-rank-variable" not in traits
    )
    if job_size == 1 and reads:
        yield (
            "the script calls mp.spawn, and also reads RANK, LOCAL_RANK or WORLD_SIZE\n"
            "rankrun sets those for a job of one rank, and `python` would not. "
            "The script may spawn nothing, or all its processes may take themselves for rank 0."
        )
    elif nproc > 1 and "passes-rank" in traits and not reads:
        yield (f"the script calls mp.spawn, so each of a node's {nproc} ranks may start a world of its own")


def _last_call(process: WatchedProcess) -> str:
    recent = process.call_reader.recent if process.call_reader else ()
    return next((call.site[0] for _, _, call, _ in reversed(recent) if call.site), "")
