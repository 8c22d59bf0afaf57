"""Who is missing, when other ranks complain of waiting."""

from collections.abc import Sequence

from rankrun.logs.clues import Clue, of_kind, ranks_of
from rankrun.logs.roster import Roster
from rankrun_preflight.ranksets import name_ranks


def absentees(waiting: set[int], clues: Sequence[Clue], roster: Roster) -> tuple[set[int], list[str]]:
    """The suspects, if they are few enough to mean something, and rows that say what is known of them."""
    silent = roster.everyone - waiting
    if not waiting or not silent:
        return set(), []
    # A rank that only lost its peers may have been waiting too, and been second to notice.
    silent = silent - ranks_of(of_kind(clues, "peer-lost")) or silent
    unheard = silent - roster.heard
    rows = [f"These logs hold no line of {name_ranks(unheard)}."] if unheard else []
    others = len(roster.everyone) - len(silent)
    # Half of the ranks, none of them heard from, are more likely a log that was not given.
    if len(silent) < others or (len(silent) == others and (len(silent) == 1 or not unheard)):
        return silent, rows
    return set(), [f"Too few ranks reported it to single one out: {name_ranks(silent)} did not.", *rows]


def listed(text: str) -> set[int]:
    return {int(word) for word in text.replace(",", " ").split() if len(word) <= 6}
