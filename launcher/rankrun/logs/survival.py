"""Leaves out the trouble that a job got over."""

from collections import defaultdict
from collections.abc import Sequence

from rankrun.logs.clues import Clue, of_kind

_STEPS_THAT_PROVE = {"hint": 1, "logged": 1, "raised": 2, "uncaught": 3}


def lasting(clues: Sequence[Clue]) -> list[Clue]:
    """Nothing, if the logs show no failure."""
    clues = _without_unstuck(_since_the_restart(clues))
    ended = _last_words(clues)
    kept = [clue for clue in clues if id(clue) in ended or not _went_on(clue)]
    # The others may take a few more steps before they notice, but then they fail too.
    failed = any(
        clue.weight == "fatal"
        or (clue.weight != "hint" and clue.steps_after < _STEPS_THAT_PROVE[clue.weight])
        for clue in kept
    )
    return kept if failed else []


def _went_on(clue: Clue) -> bool:
    if clue.weight == "fatal":
        return False
    if clue.weight == "uncaught" and clue.rank is not None:
        return clue.own_steps_after >= 2
    if (
        clue.weight != "uncaught"
        and clue.rank is not None
        and clue.kind.endswith(("-oom", "raised", "-error"))
    ):
        return clue.own_steps_after >= _STEPS_THAT_PROVE[clue.weight] or clue.steps_after >= 3
    return clue.steps_after >= _STEPS_THAT_PROVE[clue.weight]


def _since_the_restart(clues: Sequence[Clue]) -> list[Clue]:
    """torchrun has restarted the ranks if training follows a failure, and no summary of it does."""
    ends = [clue for clue in of_kind(clues, "exit") if "pid" in clue.facts]
    final = {clue.facts["pid"] for clue in ends if "local" not in clue.facts}
    restarts = {c.file: c for c in ends if c.facts["pid"] not in final and c.steps_after >= 10}
    return [clue for clue in clues if clue.file not in restarts or clue.follows(restarts[clue.file])]


def _last_words(clues: Sequence[Clue]) -> set[int]:
    """The last traceback of each process that its launcher saw fail. Buffered output may follow it."""
    failed = {clue.rank for clue in of_kind(clues, "exit") if int(clue.facts.get("code", 0)) > 0}
    last = {
        clue.speaker if clue.rank is None else clue.rank: clue
        for clue in clues
        if clue.exception and clue.weight != "hint" and failed and (clue.rank is None or clue.rank in failed)
    }
    return {id(clue) for clue in last.values() if clue.weight == "uncaught" or clue.steps_after < 10}


def _without_unstuck(clues: Sequence[Clue]) -> list[Clue]:
    """XLA takes a warning back with a second line. Older releases do not say which."""
    waiting: dict[object, list[Clue]] = defaultdict(list)
    for clue in clues:
        if clue.kind == "xla-stuck" and clue.weight != "fatal":
            waiting[clue.speaker].append(clue)
        elif clue.kind == "xla-unstuck":
            name = clue.facts.get("name")
            of_others = [each for each in waiting[clue.speaker] if name and _is_of_another(each, name)]
            waiting[clue.speaker] = of_others[-100:]
    still = {id(clue) for group in waiting.values() for clue in group}
    return [
        clue
        for clue in clues
        if clue.kind not in ("xla-stuck", "xla-unstuck") or clue.weight == "fatal" or id(clue) in still
    ]


def _is_of_another(warning: Clue, name: str) -> bool:
    """Each thread has its own device's number in the name of one rendezvous."""
    return [c for c in warning.facts.get("name", name) if c.isalpha()] != [c for c in name if c.isalpha()]
