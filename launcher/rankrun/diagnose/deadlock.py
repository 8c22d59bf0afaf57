"""Proves that waits can never end: for a rank that is gone, for each other, or for ranks that never were."""

import functools
from dataclasses import dataclass
from typing import Literal

from rankrun.diagnose.standoff import Absence, Process, Standoff
from rankrun.diagnose.views import Call, Wait

# No member gets past these until all have come. A root, or a ragged exchange, may do without some.
_NEED_ALL = ("all_reduce", "all_gather", "reduce_scatter", "barrier", "rendezvous", "new_group")
_MAY_DO_WITHOUT = ("broadcast", "reduce ", "gather", "scatter", "all_to_all", "recv from any")


@dataclass(frozen=True)
class Waiter:
    process: Process
    wait: Wait
    position: int
    call: Call
    absent: Absence


@dataclass(frozen=True)
class Deadlock:
    """`waiters` are at its heart; others may wait for them. `gone` are the job's ranks that they wait for."""

    kind: Literal["unfilled", "skipped", "cycle"]
    waiters: tuple[Waiter, ...]
    gone: frozenset[int] = frozenset()


def waiter(standoff: Standoff, process: Process, wait: Wait) -> Waiter:
    position = standoff.first_unmatched(wait)
    return Waiter(
        process, wait, position, process.call_in(wait, position), standoff.absence(wait.group, position)
    )


def find_deadlock(standoff: Standoff) -> Deadlock | None:
    stuck = _Analysis(standoff).stuck_for_good()
    nobody = _Analysis(standoff)
    if unfilled := [w for w in stuck if w.absent.vacant and not standoff.is_the_job(nobody.world_of(w))]:
        world = max(map(nobody.world_of, unfilled), key=lambda world: int(world.split()[-2]))
        return Deadlock("unfilled", tuple(w for w in unfilled if nobody.world_of(w) == world))
    likely = [
        waiter(standoff, p, wait) for p in standoff.processes for wait in p.waits if wait.hold == "likely"
    ]
    if deserted := [w for w in (*stuck, *likely) if nobody.is_hopeless(w)]:
        deserted = [w for w in deserted if w.wait.group == deserted[0].wait.group]
        gone = frozenset(
            rank for absent in {id(w.absent): w for w in deserted}.values() for rank in nobody.gone(absent)
        )
        return Deadlock("skipped", tuple(deserted), gone)
    return Deadlock("cycle", core) if (core := _core(stuck)) else None


class _Analysis:
    """Starts from the guess that all who are held stay so, and frees each one that need not."""

    def __init__(self, standoff: Standoff) -> None:
        self._standoff = standoff
        self._stuck: dict[Process, list[Waiter]] = {}
        self._verdicts: dict[tuple[str, int], bool] = {}
        self._is_idle = functools.cache(self._rank_is_idle)

    def stuck_for_good(self) -> list[Waiter]:
        standoff = self._standoff
        for process in standoff.processes:
            if waits := [wait for wait in process.waits if wait.hold == "certain"]:
                self._stuck[process] = [waiter(standoff, process, wait) for wait in waits]
        while freed := [p for p, waiters in self._stuck.items() if not all(map(self._holds, waiters))]:
            for process in freed:
                del self._stuck[process]
            self._verdicts.clear()
            self._is_idle.cache_clear()
        return [each for waiters in self._stuck.values() for each in waiters]

    def is_hopeless(self, each: Waiter) -> bool:
        if not each.absent or (each.process.has_quit(self.world_of(each))):
            return False
        key = (each.wait.group, each.position)
        if key not in self._verdicts:
            self._verdicts[key] = self._never_fills(each)
        return self._verdicts[key]

    def gone(self, each: Waiter) -> list[int]:
        quitters = [p.rank for p in each.absent.processes if p.has_quit(self.world_of(each))]
        return quitters + [rank for rank in each.absent.vacant if self._is_idle(rank)]

    def world_of(self, each: Waiter) -> str:
        return self._standoff.groups[each.wait.group].world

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
        knows_group = group in process.view.tracks or self._standoff.groups[group].pace != "device"
        return process in self._stuck and process.view.alone and knows_group

    def _vacancies_stay(self, each: Waiter) -> list[bool]:
        standoff, world = self._standoff, self.world_of(each)
        if not each.absent.vacant:
            return []
        claims = [process.claims[world] for process in standoff.worlds[world].values()]
        connects_late = standoff.groups[each.wait.group].pace == "device" and each.wait.first == 1
        if not connects_late and any(claim.state != "joining" for claim in claims):
            return [False]  # it has formed, so they exist out of our sight
        if standoff.is_the_job(world):
            return [self._is_idle(rank) for rank in each.absent.vacant]
        return [all(claim.closed for claim in claims) and all(map(self._is_idle, standoff.hosts))]

    def _rank_is_idle(self, rank: int) -> bool:
        """Whether it will start nothing more. A wrapper goes on when its child ends."""
        processes = [p for p in self._standoff.by_rank.get(rank, ()) if p.view.condition != "ended"]
        if any(process.is_over and process.view.is_top for process in processes):
            return True
        waiting = (p.view.alone and (p in self._stuck or p.view.awaits_child) for p in processes)
        has_a_reason = rank in self._standoff.ended or any(process in self._stuck for process in processes)
        return rank not in self._standoff.unseen and has_a_reason and all(waiting)


def _core(stuck: list[Waiter]) -> tuple[Waiter, ...]:
    """Without those for whom nobody waits: they are only behind the cycle."""
    while True:
        absences = {id(each.absent): each.absent for each in stuck}.values()
        awaited = {
            rank for absent in absences for rank in (*absent.vacant, *(p.rank for p in absent.processes))
        }
        if len(core := [each for each in stuck if each.process.rank in awaited]) == len(stuck):
            return tuple(core)
        stuck = core
