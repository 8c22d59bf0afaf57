"""Who dials whom. No host makes or takes more than a fixed number of connections in a round."""

import itertools
import math
from collections.abc import Sequence

from rankrun_preflight.reachability.mesh import Attempt, Pair

ALL_PAIRS_UP_TO = 16
MAX_PARTNERS = 16
_WITNESSES_EACH, _SUSPECTS_EACH = 2, 8


def first_pairs(hosts: int) -> list[Pair]:
    """Each pair in both directions. In a large job: a neighbour, a host some racks on, and a far one."""
    steps = range(1, hosts) if hosts <= ALL_PAIRS_UP_TO else (1, math.isqrt(hosts), hosts // 2)
    pairs = {(host, (host + step) % hosts) for host in range(hosts) for step in steps}
    return sorted(pairs | {(target, source) for source, target in pairs})


def second_pairs(attempts: Sequence[Attempt]) -> list[Pair]:
    """What failed is tried again, and a host that may only have had bad partners gets sound ones."""
    worked = [attempt for attempt in attempts if attempt.outcome == "ok"]
    failed = {attempt.pair for attempt in attempts if attempt.failed}
    sound = {attempt.source for attempt in worked} & {attempt.target for attempt in worked}
    involved = {host for pair in failed for host in pair}
    witnesses = sorted(sound, key=lambda host: (host in involved, host))
    turns = itertools.chain.from_iterable(itertools.repeat(witnesses, _SUSPECTS_EACH))
    fresh = {
        pair
        for suspect in sorted(involved - sound)
        for witness in itertools.islice(turns, _WITNESSES_EACH)
        for pair in ((suspect, witness), (witness, suspect))
    }
    return sorted(failed | (fresh - {attempt.pair for attempt in worked}))
