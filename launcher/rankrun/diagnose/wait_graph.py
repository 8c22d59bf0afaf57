"""All nodes' outlooks as one picture: who is in which group, and who has not yet come to a collective."""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from rankrun.core.snapshots import Call, Claim, Excerpt, Group, NodeSnapshot, ProcessSnapshot, Wait, unfold
from rankrun_preflight.ranksets import name_ranks


@dataclass(eq=False, slots=True)
class Process:
    """`clock` is the time on its host. One that `has_fallen` counts as still waiting, not as over."""

    view: ProcessSnapshot
    rank: int
    clock: float
    waits: tuple[Wait, ...]
    has_fallen: bool
    is_over: bool
    claims: dict[str, Claim]

    @property
    def index(self) -> int:
        """Its number in JAX's backend or in torch-xla, whose worlds have a kind of device for their place."""
        of_devices = (
            c for c in self.view.claims if c.world.startswith(("jax ", "xla ")) and c.place.isalpha()
        )
        return next((claim.rank for claim in of_devices), self.rank)

    def has_quit(self, world: str) -> bool:
        return self.is_over or (self.claims[world].state == "left" and not self.has_fallen)

    def count(self, group: str) -> int:
        return track.count if (track := self.view.tracks.get(group)) else 0

    def call_at(self, group: str, position: int) -> Call | None:
        track = self.view.tracks.get(group)
        if track and 0 <= position - track.first < len(track.calls):
            return self.view.calls[track.calls[position - track.first]]
        return None

    def call_in(self, wait: Wait, position: int) -> Call:
        """The call at a position, or the nearest to it that is known."""
        if call := self.call_at(wait.group, position):
            return call
        latest = (self.view.calls[e.call] for e in reversed(self.view.recent) if e.group == wait.group)
        return next(latest, Call("a collective", ""))


@dataclass(eq=False, slots=True)
class Absence:
    """The members that have not issued a call: our processes, and the ranks of the world that none holds.

    `earliest` is the first position that one of them has not issued. All who wait for a call share one.
    """

    processes: list[Process]
    vacant: list[int]
    earliest: int

    @property
    def ranks(self) -> list[int]:
        return self.vacant + [process.rank for process in self.processes]

    def __bool__(self) -> bool:
        return bool(self.processes or self.vacant)


@dataclass(eq=False, slots=True)
class Waiter:
    process: Process
    wait: Wait
    position: int
    call: Call
    absent: Absence


class WaitGraph:
    """`outlooks` come with their hosts' clocks. The `fallen` ranks died of their last collective.

    In a `misnumbered` world of the job's size, several of the job's ranks have claimed the same rank.
    """

    def __init__(
        self,
        node_snapshots: Iterable[tuple[NodeSnapshot, float]],
        hosts: Mapping[int, str],
        fallen: Collection[int] = (),
    ) -> None:
        self.hosts = hosts
        self.processes: list[Process] = []
        self.groups: dict[str, Group] = {}
        self.excerpts: dict[str, Excerpt] = {}
        self.ended: set[int] = set()
        self.unseen = set(hosts)
        for node_snapshot, clock in node_snapshots:
            self.groups.update(node_snapshot.groups)
            self.excerpts.update(node_snapshot.excerpts)
            self.ended.update(node_snapshot.ended)
            self.unseen -= {*node_snapshot.ended, *(view.rank for view in node_snapshot.views)} - set(
                node_snapshot.unseen
            )
            self.processes += [_process(view, clock, fallen) for view in node_snapshot.views]
        self.by_rank: dict[int, list[Process]] = {}
        self.worlds: dict[str, dict[int, Process]] = {}
        self.misnumbered: set[str] = set()
        self._index()
        self.members = functools.cache(self._members)
        self.name_members = functools.cache(lambda group: name_ranks(self.members(group)))
        self.absence = functools.cache(self._absence)
        self.is_the_job = functools.cache(self._is_the_job)
        self.waiters = functools.cache(self._waiters)
        self.longest_wait = functools.cache(self._longest_wait)

    @property
    def waiting(self) -> frozenset[int]:
        return frozenset(p.rank for p in self.processes if any(wait.hold != "none" for wait in p.waits))

    def connecting(self) -> list[tuple[Process, str, Call]]:
        """Those that wait in a rendezvous, for a new group, or in a group's first call."""
        waiters = (each for process in self.processes for each in self.waiters(process))
        return [(each.process, each.wait.group, each.call) for each in waiters if each.position == 1]

    def site_of(self, process: Process, call: Call | None = None) -> tuple[str, ...]:
        """The user's lines. For a child that has none, such as `python -c`, those of its parent."""
        own = call.site if call else process.view.site
        if process.view.is_top:
            return own
        parents = (other.view.site for other in self.by_rank[process.rank] if other.view.awaits_child)
        return (*own, *(site for sites in parents for site in sites))

    def site_of_claim(self, process: Process, claim: Claim) -> tuple[str, ...]:
        """Where it joined that world."""
        groups = (key for key in process.view.tracks if key.startswith(f"{claim.world}//"))
        return self.site_of(process, next((process.call_at(group, 1) for group in groups), None))

    def _waiters(self, process: Process) -> list[Waiter]:
        """One for each wait that may hold the process."""
        return [self._waiter(process, wait) for wait in process.waits if wait.hold != "none"]

    def _waiter(self, process: Process, wait: Wait) -> Waiter:
        """At the earliest of the wait's calls that a member has not issued, or else at its last."""
        position = max(wait.first, self.absence(wait.group, wait.last).earliest)
        call, absent = process.call_in(wait, position), self.absence(wait.group, position)
        if not absent and wait.first:  # then the first is the one that holds it
            call = process.call_in(wait, wait.first)
        return Waiter(process, wait, position, call, absent)

    def _longest_wait(self, process: Process) -> Waiter | None:
        """One that lacks a member comes before one that does not."""
        waiters = [
            each
            for each in self.waiters(process)
            if each.absent or each.wait.known or self._is_on_the_device(each.wait)
        ]
        return min(waiters, key=lambda w: (w.wait.queued, not w.absent, w.wait.since), default=None)

    def _is_on_the_device(self, wait: Wait) -> bool:
        return wait.hold == "likely" and self.groups[wait.group].runs_ahead

    def _index(self) -> None:
        claimants: dict[str, list[tuple[Process, Claim]]] = {}
        for process in self.processes:
            self.by_rank.setdefault(process.rank, []).append(process)
            for claim in process.view.claims:
                claimants.setdefault(claim.world, []).append((process, claim))
                self.worlds.setdefault(claim.world, {})[claim.rank] = process
        contested, restarting, deserted = set(), set(), set()
        for world, claims in claimants.items():
            if len(claims) > len(self.worlds[world]) and self._is_misnumbered(claims):
                self.misnumbered.add(world)
            elif len(taken := [c.rank for _, c in claims if c.state != "joining"]) > len(set(taken)):
                contested.add(world)
            if quitters := [process for process, _ in claims if process.has_quit(world)]:
                deserted.add(world)
            if any(map(_is_rejoining, quitters)):
                restarting.add(world)
        # Separate worlds of one size, on one port of several hosts, cannot be told apart.
        self.groups = {key: group for key, group in self.groups.items() if group.world not in contested}
        for process in self.processes:
            waits = [wait for wait in process.waits if wait.group in self.groups]
            if process.view.may_catch and not process.has_fallen:
                waits = [self._allowing_for_recovery(wait, restarting, deserted) for wait in waits]
            process.waits = tuple(waits)

    def _is_misnumbered(self, claims: list[tuple[Process, Claim]]) -> bool:
        hosts, size = {claim.host for _, claim in claims}, claims[0][1].size
        are_all_different = len({p.rank for p, _ in claims if not p.is_over}) == len(claims)
        return size == len(self.hosts) and are_all_different and len(hosts) == 1 and "" not in hosts

    def _allowing_for_recovery(self, wait: Wait, restarting: set[str], deserted: set[str]) -> Wait:
        """A wait that will end in an error is no dead end for a script that may catch it.

        It does so if it times out soon, if its peers form a new world, or, on gloo, when a peer exits.
        """
        group = self.groups[wait.group]
        loses_a_peer = group.world in deserted and group.pace != "meeting" and not group.runs_ahead
        will_raise = group.brief or group.world in restarting or loses_a_peer
        return replace(wait, hold="possible") if will_raise and wait.hold != "none" else wait

    def _members(self, group: str) -> dict[int, Process | None]:
        holders = self.worlds.get(self.groups[group].world, {})
        return {rank: holders.get(rank) for rank in unfold(self.groups[group].members)}

    def _absence(self, group: str, position: int) -> Absence:
        absent = Absence([], [], position)
        for rank, process in self.members(group).items():
            if process is None:
                absent.vacant.append(rank)
                absent.earliest = 1
            elif (count := process.count(group)) < position:
                absent.processes.append(process)
                absent.earliest = min(absent.earliest, count + 1)
        return absent

    def _is_the_job(self, world: str) -> bool:
        """Whether a world's ranks are the job's own."""
        claims = ((process, process.claims[world]) for process in self.worlds[world].values())
        are_own = all(claim.size == len(self.hosts) and claim.rank == p.rank for p, claim in claims)
        return are_own and world not in self.misnumbered


def _is_rejoining(process: Process) -> bool:
    return any(claim.state == "joining" for claim in process.view.claims)


def _process(view: ProcessSnapshot, clock: float, fallen: Collection[int]) -> Process:
    waits, has_fallen = view.waits, view.rank in fallen
    if has_fallen and view.recent:
        last = view.recent[-1]
        waits = (Wait(last.group, last.position, last.position, "certain", True, last.at),)
    # While Python exits, a destructor may still issue a collective. Not so once its connections have closed.
    is_past_help = view.condition == "exiting" and bool(fallen or view.handling)
    is_over = (view.condition == "ended" or is_past_help) and not has_fallen
    claims = {claim.world: claim for claim in view.claims}
    return Process(view, view.rank, clock, waits, has_fallen, is_over, claims)
