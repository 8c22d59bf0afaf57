"""Compares the observations of a job's ranks, and says which rank differs and where.

Stacks show neither process groups nor how many collectives came before, so every finding is a warning.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from rankrun.attach.sampling import Observation
from rankrun.core.snapshots import NodeSnapshot, ProcessSnapshot, SourceExcerpt
from rankrun.core.status_view import StatusView
from rankrun.diagnose import activity, stall
from rankrun.diagnose.status_view import build_status_view
from rankrun.diagnose.wait_graph import WaitGraph
from rankrun.inrank.call_sites import FRAMEWORK, kind_of
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_ranks

_PLACES_IN_A_HEADLINE = 3
_LAUNCH_WITH_RANKRUN = "Under rankrun, the watch records every collective and can tell."
_WORKING = stall.Cause("working", "", is_specific=False)


@dataclass(frozen=True)
class Comparison:
    """The ranks on one `host`, as seen for some `seconds`. The job's other ranks are `elsewhere`."""

    ranks: Mapping[int, Observation]
    excerpts: dict[str, SourceExcerpt]
    host: str
    seconds: int
    elsewhere: Collection[int] = ()

    def finding(self) -> Finding | None:
        """Returns what holds the job up, or None if nothing visibly does."""
        waiting = [rank for rank, seen in self.ranks.items() if seen.waits_in]
        stopped = [rank for rank, seen in self.ranks.items() if seen.is_stopped]
        read = [rank for rank, seen in self.ranks.items() if seen.tasks]
        exited = [rank for rank, seen in self.ranks.items() if seen.has_exited]
        outside = [rank for rank in read if rank not in waiting]
        still = [rank for rank in outside if not self.ranks[rank].is_working]
        if stopped:
            return self._holding_up(stopped, waiting)
        if waiting and (suspects := [*still, *exited] or outside):
            return self._holding_up(suspects, waiting)
        if not read or len(still) < len(outside):
            return None
        places = self._by_place(read)
        return self._differing(places) if len(places) > 1 else self._agreeing(read)

    def status_view(self, taken: float, at_fault: Collection[int]) -> StatusView:
        processes = tuple(
            ProcessSnapshot(rank, seen.pid, stack=seen.tasks[0].stack)
            for rank, seen in self.ranks.items()
            if seen.tasks
        )
        node = NodeSnapshot(self.host, processes, excerpts=self.excerpts)
        wait_graph = WaitGraph([(node, taken)], dict.fromkeys(sorted(self.ranks), self.host))
        wait_graph.tasks = {rank: list(seen.tasks) for rank, seen in self.ranks.items()}
        return build_status_view(wait_graph, taken, at_fault, (), "", {r: self._doing(r) for r in self.ranks})

    def _holding_up(self, suspects: list[int], waiting: list[int]) -> Finding:
        places = sorted(self._by_place(suspects), key=lambda ranks: not self._has_a_clear_cause(ranks[0]))
        headline, seen = self._describe_all(places), self.ranks[places[0][0]]
        if waiting:
            calls = " and ".join(dict.fromkeys(self.ranks[rank].waits_in for rank in waiting))
            headline += f", while {name_ranks(waiting)} {'wait' if waiting[1:] else 'waits'} in {calls}"
        if seen.has_exited:
            fix = (
                "look at the end of its output. Every rank must take part in each collective before it exits."
            )
        elif seen.is_stopped:
            fix = (
                "continue it in its debugger." if seen.state == "t" else f"kill -CONT {seen.pid} resumes it."
            )
        elif seen.is_working:
            fix = "none is needed if this wait is expected, as while one rank saves a checkpoint."
        else:
            fix = self._fix_for(places[0][0])
        at_fault = [rank for ranks in places for rank in ranks]
        return self._finding("rank-holds-up", headline, "", fix, at_fault)

    def _differing(self, places: list[list[int]]) -> Finding:
        *fewer, most = sorted(places, key=len)
        fix = "find the condition that sends the ranks different ways. All must call the same collectives."
        if not self.ranks[most[0]].waits_in:
            fix = self._fix_for(fewer[0][0])
        if len(most) > len(fewer[-1]):
            headline = f"{self._describe_all(fewer)}, while {self._describe(most)}"
            return self._finding("stacks-differ", headline, "", fix, [r for ranks in fewer for r in ranks])
        note = "No place has a majority, so the stacks do not tell which rank is wrong."
        shown = [rank for ranks in places for rank in ranks]
        return self._finding("stacks-differ", self._describe_all(places), note, fix, [], shown)

    def _agreeing(self, ranks: list[int]) -> Finding:
        if not self.ranks[ranks[0]].waits_in:
            note, fix = "", self._fix_for(ranks[0])
        elif unread := [rank for rank in self.ranks if rank not in ranks]:
            note, fix = f"The cause may be in {name_ranks(unread)}, which could not be read.", ""
        elif self.elsewhere:
            note = f"The cause is probably in {name_ranks(self.elsewhere)}, or in the network."
            fix = "run rankrun attach on the job's other hosts."
        else:
            note = "They may be in different steps or process groups, or wait for a device or the network."
            fix = f"stacks cannot tell these apart. {_LAUNCH_WITH_RANKRUN}"
        headline = self._describe(ranks) + (", and no rank here differs" if ranks[1:] else "")
        return self._finding("stacks-agree", headline, note, fix, [], ranks)

    def _finding(
        self, code: str, headline: str, note: str, fix: str, at_fault: list[int], shown: Iterable[int] = ()
    ) -> Finding:
        lasting = (
            f"This lasted for the {self.seconds} s of sampling. If a step takes longer, raise --seconds."
        )
        sites = [site for rank in (*at_fault, *shown) for site in self._sites(rank)]
        hosts = (self.host,) if at_fault else ()
        message = "\n".join(filter(None, (headline, note, lasting)))
        return Finding(
            code, "warning", message, fix, tuple(sorted(at_fault)), hosts, activity.locations(sites)
        )

    def _by_place(self, ranks: Iterable[int]) -> list[list[int]]:
        """Groups the ranks that do the same thing at the same lines of the script and of its libraries."""
        places: dict[object, list[int]] = {}
        for rank in sorted(ranks):
            stack = [frame for task in self.ranks[rank].tasks[:1] for frame in task.stack]
            lines = tuple(frame for frame in stack if kind_of(frame) != FRAMEWORK)
            places.setdefault((self._doing(rank), lines, *self._sites(rank)), []).append(rank)
        return list(places.values())

    def _culprit(self, rank: int) -> stall.Culprit | None:
        """Returns the thread or worker that holds up a rank which is outside any collective."""
        seen = self.ranks[rank]
        if not seen.tasks or seen.waits_in or seen.is_stopped:
            return None
        culprit = stall.follow(rank, seen.tasks[0], seen.tasks)
        if seen.is_working:
            return replace(culprit, cause=_WORKING) if culprit.through else None
        return culprit

    def _has_a_clear_cause(self, rank: int) -> bool:
        culprit = self._culprit(rank)
        return culprit is None or (culprit.through or culprit.cause).is_specific

    def _fix_for(self, rank: int) -> str:
        if (culprit := self._culprit(rank)) and culprit.cause.is_specific:
            return culprit.cause.fix.format(pid=culprit.task.stopped_pid)
        return "look at that line for what it waits for."

    def _doing(self, rank: int) -> str:
        seen = self.ranks[rank]
        if seen.has_exited:
            return "no longer running"
        if seen.is_stopped:
            return "stopped by a debugger" if seen.state == "t" else "stopped by a signal"
        if culprit := self._culprit(rank):
            return (culprit.through or culprit.cause).doing.format(file=culprit.task.file or "a file")
        if seen.is_working:
            doing = activity.describe_stack(seen.tasks[0].stack)
            return "working" if doing == "running" else doing
        return f"in {seen.waits_in}" if seen.waits_in else "not readable"

    def _sites(self, rank: int) -> list[str]:
        """Returns the user's lines in a rank, innermost first, beginning in the worker that it waits for."""
        culprit = self._culprit(rank)
        awaited = [culprit.task] if culprit and culprit.through else []
        return [site for task in (*awaited, *self.ranks[rank].tasks[:1]) for site in stall.own_sites(task)]

    def _describe(self, ranks: list[int]) -> str:
        """Says what some ranks at one place do, as in "ranks 0-2 are in barrier at train.py:12"."""
        if (culprit := self._culprit(ranks[0])) and culprit.through:
            text = stall.describe_culprit(culprit, ranks)
        else:
            text = f"{name_ranks(ranks)} {'are' if ranks[1:] else 'is'} {self._doing(ranks[0])}"
        return text + "".join(f" at {activity.short_site(site)}" for site in self._sites(ranks[0])[:1])

    def _describe_all(self, places: list[list[int]]) -> str:
        parts = [self._describe(ranks) for ranks in places[:_PLACES_IN_A_HEADLINE]]
        if rest := [rank for ranks in places[_PLACES_IN_A_HEADLINE:] for rank in ranks]:
            parts.append(f"{name_ranks(rest)} {'are' if rest[1:] else 'is'} elsewhere")
        return " and ".join(parts)
