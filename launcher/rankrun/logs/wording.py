"""How findings about logs name ranks and quote lines."""

import os
import re
from collections.abc import Collection, Iterable, Sequence

from rankrun.logs.clues import Clue, ranks_of
from rankrun_preflight.findings import Location
from rankrun_preflight.ranksets import name_hosts, name_ranks
from rankrun_preflight.redaction import Redactor, looks_secret, mask

_LONGEST_QUOTE = 220
_LONGEST_PATH = 100
# `token=X`, `--token X`, `'api_key': 'X'` and the signature of a URL.
_NAMED_VALUE = re.compile(
    r"(?<![\w.-])(?:(?P<option>--[\w.-]{1,80}) +(?!-)|(?P<name>[\w.-]{1,80})(?:['\"]?(?:=|: ?)"
    r"|['\"], )['\"]?)"
    r"(?=(?!<secret )(?P<value>[^\s'\",;&)}]{1,2000}))"
)


def who(clues: Sequence[Clue], nobody: str = "a process") -> str:
    hosts = name_hosts(clue.host for clue in clues if clue.host)
    if ranks := ranks_of(clues):
        name = name_ranks(ranks)
    elif locals_ := {clue.speaker.local for clue in clues if clue.speaker.local is not None}:
        name = name_ranks(locals_, "local rank")
    else:
        name = nobody
    return f"{name} ({hosts})" if hosts else name


def was(subjects: Collection[int]) -> str:
    return "were" if len(subjects) > 1 else "was"


def at(locations: Sequence[Location]) -> str:
    return (
        f" at {os.path.basename(locations[0].file)[-_LONGEST_PATH:]}:{locations[0].line}" if locations else ""
    )


def cite(clue: Clue) -> str:
    return f"{'...' * (len(clue.file) > _LONGEST_PATH)}{clue.file[-_LONGEST_PATH:]}:{clue.line}"


def quote(text: str, longest: int = _LONGEST_QUOTE) -> str:
    text = " ".join(scrub(text).split())  # before the cut, which could leave half a secret unrecognised
    return text if len(text) <= longest else text[: longest - 3] + "..."


def scrub(text: str) -> str:
    text = Redactor(os.environ).scrub(text)
    pieces, done = [], 0
    for match in _NAMED_VALUE.finditer(text):
        name = match["option"] or match["name"]
        if match.start() >= done and (looks_secret(name) or name.lower().endswith(("signature", "sig"))):
            pieces += [text[done : match.end()], mask(match["value"])]
            done = match.end("value")
    return "".join([*pieces, text[done:]])


def seconds(clues: Iterable[Clue]) -> str:
    """ " after 600 s", where the messages say how long."""
    waits = [float(clue.facts.get("seconds") or int(clue.facts.get("ms", 0)) / 1000) for clue in clues]
    return f" after {max(waits):g} s" if any(waits) else ""
