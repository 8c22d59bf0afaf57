"""Proves that waits can never end: for a rank that is gone, for each other, or for ranks that never were."""

import functools
import heapq
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from rankrun.diagnose.wait_graph import Absence, Process, Waiter, WaitGraph

# No member gets past these until all have come. A root, or a ragged exchange, may do without some.
_NEED_ALL = ("all_reduce", "all_gather", "reduce_scatter", "barrier", "rendezvous", "new_group")
_MAY_DO_WITHOUT = ("broadcast", "reduce ", "gather", "scatter", "all_to_all", "recv from any")


@dataclass(frozen=True)
class Deadlock:
    """`waiters` are at its heart; others may wait for them. `gone` are the job's ranks that they wait for."""

    kind: Literal["unfilled", "skipped", "cycle"]
    waiters: tuple[Waiter, ...]
    gone: frozenset[int] = frozenset()


def find_deadlock(wait_graph: WaitGraph) -> Deadlock | None:
    stuck = _Analysis(wait_graph).stuck_for_good()
    nobody = _Analysis(wait_graph)
    has_quitters = functools.cache(
        lambda world: any(p.has_quit(world) for p in wait_graph.worlds[world].values())
    )
    if unfilled := [w for w in stuck if w.absent.vacant and not wait_graph.is_the_job(nobody.world_of(w))]:
        world = max(map(nobody.world_of, unfilled), key=lambda world: _size(wait_graph, world))
        return Deadlock("unfilled", tuple(w for w in unfilled if nobody.world_of(w) == world))
    likely = [w for p in wait_graph.processes for w in wait_graph.waiters(p) if w.wait.hold == "likely"]
    lacking = (w for w in (*stuck, *likely) if w.absent.vacant or has_quitters(nobody.world_of(w)))
    if deserted := [w for w in lacking if nobody.is_hopeless(w)]:
        deserted = [w for w in deserted if w.wait.group == deserted[0].wait.group]
        one_of_each = {each.absent: each for each in deserted}.values()
        gone = frozenset(rank for each in one_of_each for rank in nobody.gone(each))
        return Deadlock("skipped", tuple(deserted), gone)
    return Deadlock("cycle", core) if (core := _core(stuck)) else None


def _size(wait_graph: WaitGraph, world: str) -> int:
    return next(iter(wait_graph.worlds[world].values())).claims[world].size


class _Analysis:
    """Starts from the guess that all who are held stay so, and frees each one that need not."""

    def __init__(self, wait_graph: WaitGraph) -> None:
        self._wait_graph = wait_graph
        self._stuck: dict[Process, list[Waiter]] = {}
        self._verdicts: dict[Absence, bool] = {}
        self._is_idle = functools.cache(self._rank_is_idle)

    def stuck_for_good(self) -> list[Waiter]:
        wait_graph = self._wait_graph
        for process in wait_graph.processes:
            if waiters := [each for each in wait_graph.waiters(process) if each.wait.hold == "certain"]:
                self._stuck[process] = waiters
        self._free_in_turn()
        return self._all_stuck()

    def is_hopeless(self, each: Waiter) -> bool:
        """Also for one that has begun to leave its world: NCCL finishes its queue before it lets go."""
        if not each.absent or each.process.is_over:
            return False
        may_be_over = each.call.operation == "send" or each.call.family.startswith(_MAY_DO_WITHOUT)
        if may_be_over and not each.wait.known:
            return False
        if each.absent not in self._verdicts:
            self._verdicts[each.absent] = self._never_fills(each)
        return self._verdicts[each.absent]

    def gone(self, each: Waiter) -> list[int]:
        quitters = [p.rank for p in each.absent.processes if p.has_quit(self.world_of(each))]
        return quitters + [rank for rank in each.absent.vacant if self._is_idle(rank)]

    def world_of(self, each: Waiter) -> str:
        return self._wait_graph.groups[each.wait.group].world

    def _all_stuck(self) -> list[Waiter]:
        return [each for waiters in self._stuck.values() for each in waiters]

    def _free_in_turn(self) -> None:
        """A call is looked at again only when one that it lacks is freed, the cheapest first.

        A pipeline frees one rank at a time, so looking at all calls each time would take quadratic time.
        """
        waiting: dict[Absence, list[Waiter]] = {}
        for each in self._all_stuck():
            waiting.setdefault(each.absent, []).append(each)
        calls = sorted(waiting, key=lambda a: (bool(a.vacant), len(a.processes) + len(waiting[a])))
        lacking: dict[Process, list[int]] = {}
        for index, absent in enumerate(calls):
            for process in absent.processes:
                lacking.setdefault(process, []).append(index)
        # Any rank may fill a vacancy.
        with_vacancies = [index for index, absent in enumerate(calls) if absent.vacant]
        queue = list(range(len(calls)))
        due = set(queue)
        while queue:
            due.remove(index := heapq.heappop(queue))
            self._verdicts.pop(absent := calls[index], None)
            freed = {w.process for w in waiting[absent] if w.process in self._stuck and not self._holds(w)}
            if not freed:
                continue
            again = set(with_vacancies)
            for process in freed:
                del self._stuck[process]
                again.update(lacking.get(process, ()))
            self._is_idle.cache_clear()
            for index in again - due:
                due.add(index)
                heapq.heappush(queue, index)

    def _holds(self, each: Waiter) -> bool:
        """Not if an earlier call of the wait has all its members: that may be the one that it waits for."""
        return each.wait.first in (0, each.position) and self.is_hopeless(each)

    def _never_fills(self, each: Waiter) -> bool:
        world, group = self.world_of(each), each.wait.group
        gone = [process.has_quit(world) for process in each.absent.processes]
        held = [quit or self._is_held(p, group) for p, quit in zip(each.absent.processes, gone, strict=True)]
        held += self._vacancies_stay(each)
        if each.call.family in _NEED_ALL:
            return any(held)
        return all(held) or (any(gone) and not each.call.family.startswith(_MAY_DO_WITHOUT))

    def _is_held(self, process: Process, group: str) -> bool:
        # NCCL's members need not agree on their group's name, so one that lacks it may have it under another.
        knows_group = group in process.view.tracks or self._wait_graph.groups[group].pace != "device"
        return process in self._stuck and process.view.alone and knows_group

    def _vacancies_stay(self, each: Waiter) -> list[bool]:
        wait_graph, world = self._wait_graph, self.world_of(each)
        if not each.absent.vacant:
            return []
        claims = [process.claims[world] for process in wait_graph.worlds[world].values()]
        connects_late = wait_graph.groups[each.wait.group].pace == "device" and each.wait.first == 1
        if not connects_late and any(claim.state != "joining" for claim in claims):
            return [False]  # it has formed, so they exist out of our sight
        if wait_graph.is_the_job(world):
            return [self._is_idle(rank) for rank in each.absent.vacant]
        is_closed = world in wait_graph.misnumbered or all(claim.closed for claim in claims)
        return [is_closed and all(map(self._is_idle, wait_graph.hosts))]

    def _rank_is_idle(self, rank: int) -> bool:
        """Whether it will start nothing more. A wrapper goes on when its child ends."""
        processes = [p for p in self._wait_graph.by_rank.get(rank, ()) if p.view.condition != "ended"]
        if any(process.is_over and process.view.is_top for process in processes):
            return True
        waiting = (p.view.alone and (p in self._stuck or p.view.awaits_child) for p in processes)
        has_a_reason = rank in self._wait_graph.ended or any(process in self._stuck for process in processes)
        return rank not in self._wait_graph.unseen and has_a_reason and all(waiting)


def _core(stuck: list[Waiter]) -> tuple[Waiter, ...]:
    """Without those for whom nobody waits: they are only behind the cycle."""
    waiting = Counter(each.absent for each in stuck)
    lacked = {absent: absent.ranks for absent in waiting}
    awaited = Counter(itertools.chain.from_iterable(lacked.values()))
    by_rank: dict[int, list[Waiter]] = {}
    for each in stuck:
        by_rank.setdefault(each.process.rank, []).append(each)
    behind = [rank for rank in by_rank if not awaited[rank]]
    while behind:
        for absent in (each.absent for each in by_rank.pop(behind.pop(), ())):
            waiting[absent] -= 1
            if not waiting[absent]:
                awaited.subtract(lacked[absent])
                behind += [rank for rank in lacked[absent] if not awaited[rank]]
    return tuple(each for each in stuck if each.process.rank in by_rank)
