"""Counts the lines that show a job to be going on."""

import re
from collections import Counter

from rankrun.logs.speakers import Speaker

_STEP = re.compile(
    r"\b(?:(?:global_)?step|iter(?:ation)?|epoch|batch)['\"]?[ :=#\[]{1,8}\d|loss['\"]?[ :=]{1,4}\d"
    r"|\| {0,9}[1-9]\d{0,9}/\d{1,9} \["
)
_DONE = re.compile(
    r"\b(?:training|run|job|export|compilation|evaluation) (?:is |has |was )?(?:complete|finished|done"
    r"|succeeded)"
    r"|(?:finished|completed) (?:training|successfully)|successfully (?:finished|completed)"
    r"|exits successfully|^done\W{0,3}$"
)
_TROUBLE = re.compile(
    r"error|fail|exception|skip|abort|traceback|of memory|\boom\b|timeout|timed out|crash|emergency"
)
_SMALLER_BATCH = re.compile(
    r"\b(?:(?:re)?trying|found|using|reducing|decreasing|halving)\b.{0,40}batch[ _]size"
    r"|batch[ _]size.{0,12} (?:succeeded|fits|works|ok)\b"
)
_DONE_COUNTS_AS = 3


class Progress:
    def __init__(self) -> None:
        self._total = 0
        self._by_speaker: Counter[Speaker] = Counter()
        self._last = ""

    def feed(self, text: str, speaker: Speaker) -> None:
        lower = text[:300].lower()
        recovers = "batch" in lower and _SMALLER_BATCH.search(lower)
        count = 1 if _STEP.search(lower) else _DONE_COUNTS_AS if recovers or _DONE.search(lower) else 0
        # A progress bar is drawn once more as its process dies.
        if count and (position := lower.partition(" [")[0] if "%|" in lower else lower) != self._last:
            self._last = position
            if recovers or not _TROUBLE.search(lower):
                self._total += count
                self._by_speaker[_process(speaker)] += count

    def mark(self, speaker: Speaker) -> tuple[int, int]:
        """The counts so far: everyone's, and this speaker's."""
        return self._total, self._by_speaker[_process(speaker)]


def _process(speaker: Speaker) -> Speaker:
    """torch puts its rank on a traceback, but not on what the script prints."""
    return speaker._replace(rank=None) if speaker.local is not None or speaker.pid else speaker
