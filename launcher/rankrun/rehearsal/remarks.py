"""How a rehearsal has differed from a real run, a sentence for each way."""

import os
import re
from collections.abc import Callable, Iterator

from rankrun.diagnose.doings import short
from rankrun.diagnose.views import Excerpt
from rankrun.rehearsal.director import Performance
from rankrun.rehearsal.transcript import Cut, Transcript
from rankrun_preflight.ranksets import name_ranks

_LISTED = 4
_SITE = re.compile(r"/\S*/([^/\s]+:\d+)")


def remarks_on(performance: Performance, excerpt: Callable[[str], Excerpt]) -> Iterator[str]:
    def said(kind: str) -> list[str]:
        return list(dict.fromkeys(text for each in performance.transcripts for text in each.of(kind)))

    yield from map(_about, _first_cuts(performance.transcripts)[:_LISTED])
    for site in filter(None, said("branch")[:_LISTED]):
        yield (
            f"The script branched on an imaginary value at {short(site)}, so what follows is less certain: "
            f"{excerpt(site).text}"
        )
    if paths := _outermost(said("diverted")):
        more = f" and {len(paths) - _LISTED} more" if len(paths) > _LISTED else ""
        yield f"Writes were diverted, and are gone: {', '.join(paths[:_LISTED])}{more}."
    if performance.left_out:
        yield f"Not rehearsed, although they play other parts: {name_ranks(performance.left_out)}."
    for text in (
        *said("spread"),
        *said("lighter"),
        *said("note"),
        *map(with_short_sites, said("caught")[:1]),
    ):
        yield f"Note: {text}."
    if stopped := performance.first_to_stop:
        yield f"Not reached: all that follows {short(stopped.site[0]) if stopped.site else 'that point'}."


def with_short_sites(text: str) -> str:
    return _SITE.sub(r"\1", text)


def _first_cuts(transcripts: list[Transcript]) -> list[Cut]:
    """One for each loop, however often and on however many ranks it was cut."""
    by_site: dict[str, Cut] = {}
    for transcript in transcripts:
        for cut in transcript.cuts:
            by_site.setdefault(cut.site, cut)
    return list(by_site.values())


def _about(cut: Cut) -> str:
    whole = f" of its {cut.of}" if cut.of else ""
    turns = "turn" if (cut.of or cut.made) == 1 else "turns"
    return f"The loop at {short(cut.site)} was cut to {cut.made}{whole} {turns}."


def _outermost(paths: list[str]) -> list[str]:
    outermost = (path for path in paths if os.path.dirname(path) not in paths)
    return [path.removeprefix(os.path.join(os.getcwd(), "")) for path in outermost]
