"""What one line says, taken by itself."""

import re

from rankrun.logs.clues import Clue, Weight
from rankrun.logs.signs import SIGNS
from rankrun.logs.signs.sign import Sign
from rankrun.logs.speakers import Speaker, with_rank_in

_WORDS = tuple({word for entry in SIGNS for word in entry.words})
# Most lines have none of these, and every word has one.
_STEMS = tuple(word for word in _WORDS if not any(other in word for other in _WORDS if other != word))
_GROUP = re.compile(r"\[PG (?:ID \d{1,9} PG GUID )?(\w{1,64})")
_RECOVERING = re.compile(
    r"(?i)retry|trying|reduc(?:e|ing) (?:the )?batch|halv|skip|caught|fall(?:ing)? ?back|decreas"
    r"|^\[?W\d{0,4} |warn"
)


def recognise(text: str) -> tuple[Sign, re.Match[str]] | None:
    lower = text.lower()
    if not any(map(lower.__contains__, _STEMS)):
        return None
    present = set(filter(lower.__contains__, _WORDS))
    for entry in SIGNS:
        if not present.isdisjoint(entry.words) and (match := entry.pattern.search(text)):
            return entry, match
    return None


def clue_in(text: str, speaker: Speaker, file: str, line: int) -> Clue | None:
    if not (found := recognise(text)):
        return None
    sign, match = found
    facts = {name: value for name, value in match.groupdict().items() if value}
    lead = text[: match.start()]
    if group := _GROUP.search(lead):
        facts["group"] = group[1]
    if "rank" in facts and speaker.rank is None:
        speaker = speaker._replace(rank=int(facts["rank"]))
    if "local" in facts:
        speaker = speaker._replace(local=int(facts["local"]))
    if host := facts.get("host") or facts.get("node"):
        speaker = speaker._replace(host=host)
    weight: Weight = "hint" if sign.weight == "logged" and _goes_on(sign.kind, text, lead) else sign.weight
    start = match.start("from") if "from" in facts else match.start()
    return Clue(sign.kind, weight, with_rank_in(lead, speaker), file, line, text[start:], facts)


def _goes_on(kind: str, text: str, lead: str) -> bool:
    """Whether the words around the message say that its process carries on."""
    if kind.endswith("-oom"):
        # torch's own message is long, and gives advice in the same words.
        around = lead + text[-60:] if "Tried to" in text else f"{text[:160]} {text[-80:]}"
        return bool(_RECOVERING.search(around))
    return kind in ("store-timeout", "peer-lost") and bool(re.search(r"^\[W|retrying", text))
