"""One kind of message. Named groups become the clue's facts."""

import re
from typing import NamedTuple

from rankrun.logs.clues import Weight


class Sign(NamedTuple):
    """`words` are in lower case; the pattern is tried only on a line that has one of them."""

    kind: str
    weight: Weight
    words: tuple[str, ...]
    pattern: re.Pattern[str]


def sign(kind: str, weight: Weight, words: str, *patterns: str) -> Sign:
    return Sign(kind, weight, tuple(words.split("|")), re.compile("|".join(patterns)))
