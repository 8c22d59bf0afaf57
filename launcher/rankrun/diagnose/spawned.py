"""Decides whether a job's ranks are processes that its launched ranks have started, and numbers them.

A launched rank is a process that rankrun started. If that is itself a launcher, such as `mp.spawn`, DeepSpeed
or Lightning, the job's true ranks are those that its processes claim in their own world.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from rankrun.core.rank_state import RankState
from rankrun.core.snapshots import RankClaim, SpawnedClaim

PARENT = "the ranks' parent process"
COMMAND = "the command"
# The signs that a parent's exception only passes on the failure of its child.
_PASSES_ON = re.compile(
    r"Process(Raised|Exited)Exception|CalledProcessError|BrokenProcessPool|exit.?code|return.?code|\.wait\("
)


@dataclass(frozen=True)
class SpawnedRanks:
    """The `worlds` whose ranks are the job's at present, oldest first.

    `hosts` has the host of each rank, or "" if no launcher sees it. `launchers` has the launched rank behind
    each one that is seen.
    """

    worlds: tuple[str, ...]
    hosts: Mapping[int, str]
    launchers: Mapping[int, int]
    failed: frozenset[int]


def rank_in(worlds: Collection[str], claims: Iterable[RankClaim]) -> int | None:
    """Returns the rank that a process has last claimed in one of these worlds."""
    return next((claim.rank for claim in reversed(list(claims)) if claim.world in worlds), None)


def is_foreign(each: SpawnedClaim, job_size: int) -> bool:
    """Whether a claim may show that the job's ranks are not the launched ones."""
    claim = each.claim
    if claim.rank == each.launched_rank:
        # A larger world on the job's own port is more likely to come from a stale world size.
        return (each.is_child or each.has_children) and claim.size > job_size and not claim.closed
    return claim.size >= job_size and (each.is_child or job_size == 1)


def find_spawned_ranks(
    claims: Sequence[SpawnedClaim],
    hosts: Mapping[int, str],
    disputed: Collection[str] = (),
    is_wrapped: bool = False,
) -> SpawnedRanks | None:
    """Returns None if the job's ranks are the launched ones, whose `hosts` are given.

    A world stays current until a later one begins, or for as long as one of its groups is `disputed`.
    A command that `is_wrapped` has no world of its own, even if one of its steps forms a world of one rank.
    """
    by_world: dict[str, list[SpawnedClaim]] = {}
    for each in claims:
        by_world.setdefault(each.claim.world, []).append(each)
    foreign = [w for w, members in by_world.items() if any(is_foreign(m, len(hosts)) for m in members)]
    has_own = any(by_world[w][0].claim.size == len(hosts) for w in by_world.keys() - foreign)
    if not foreign or (has_own and not is_wrapped):
        return None  # any other world is a side world of ranks that have formed the job's own
    current = [w for w in foreign if not all(each.has_ended for each in by_world[w])] or foreign[-1:]
    worlds = [w for w in foreign if w in current or any(group.startswith(f"{w}/") for group in disputed)]
    members = [each for world in worlds for each in by_world[world]]
    launchers = {each.claim.rank: each.launched_rank for each in members}
    if any(launchers[each.claim.rank] != each.launched_rank for each in members):
        return None  # each launched rank has a world of its own, so no rank is global
    size = max(each.claim.size for each in members)
    true_hosts = {rank: hosts[launchers[rank]] if rank in launchers else "" for rank in range(size)}
    failed = frozenset(each.claim.rank for each in members if each.has_failed)
    return SpawnedRanks(tuple(worlds), true_hosts, launchers, failed)


def true_states(launched: Sequence[RankState]) -> list[RankState]:
    """Replaces each launched rank by the ranks that it started, unless it has failed by itself."""
    states: list[RankState] = []
    for state in launched:
        if _has_failed_by_itself(state):
            states.append(replace(state, is_launcher=True))
        else:
            states += state.spawned
    return states


def passes_on_a_failure(state: RankState) -> bool:
    """Whether a launched rank's exception only says that a process which it started has failed."""
    return bool(state.spawned and state.raised and _PASSES_ON.search(state.raised.traceback))


def _has_failed_by_itself(state: RankState) -> bool:
    if not (state.failed or state.raised) or any(each.is_primary for each in state.spawned):
        return False
    if state.raised and not passes_on_a_failure(state):
        return True
    return not (any(each.failed for each in state.spawned) or (state.raised and state.raised.after_stop))
