"""Weighs the watch's proof against the way in which the ranks ended."""

from collections.abc import Sequence

from rankrun.diagnose.blame import blame, exceptions, is_failing
from rankrun.diagnose.facts import RankState
from rankrun.diagnose.verdicts import Proof
from rankrun.report import Ending

_OF_CALLS = ("collective-mismatch", "collective-data-mismatch", "collective-gated")


def judge(ranks: Sequence[RankState], proof: Proof | None) -> Ending:
    if proof is None or is_of_an_error(proof, ranks):
        return blame(ranks)
    return Ending.diverged([proof.finding, *exceptions(ranks)])


def is_of_an_error(proof: Proof, ranks: Sequence[RankState]) -> bool:
    """Whether ranks wait in vain because one has failed. That is the cause then, and a restart may mend it.

    gloo answers a mismatch with a crash, so there the failure is the effect.
    """
    if proof.finding.code in _OF_CALLS:
        return False
    return any(is_failing(state) for state in ranks if state.failed or state.rank in proof.gone)
