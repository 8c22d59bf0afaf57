"""Groups the ranks' observations, and makes a warning of them."""

import textwrap
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from rankrun.core.observations import Observation
from rankrun.diagnose.activity import locations, short_site
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import host_names, name_ranks

_WIDTH, _MAX_ROWS = 110, 6
_T = TypeVar("_T", bound=Hashable)
# Observations with the same key, by their lowest rank.
Observed = Sequence[Observation]


def ranks_of(observed: Observed) -> set[int]:
    return {rank for each in observed for rank in each.ranks}


def by_value(observed: Observed, value_of: Callable[[Observation], _T]) -> dict[_T, list[Observation]]:
    groups: dict[_T, list[Observation]] = {}
    for each in observed:
        groups.setdefault(value_of(each), []).append(each)
    return groups


def rows(observed: Observed, describe: Callable[[Observation], str]) -> list[str]:
    lines = [f"{name_ranks(ranks_of(some))}: {text}" for text, some in by_value(observed, describe).items()]
    return lines if len(lines) <= _MAX_ROWS else [*lines[:_MAX_ROWS], f"and {len(lines) - _MAX_ROWS} more"]


def warning(
    code: str, headline: str, lines: Sequence[str], roles: Mapping[str, str], fix: str, at_fault: Observed
) -> Finding:
    """`roles` has the words that introduce each of the user's lines, if it is known."""
    first = at_fault[0]
    sites: dict[str, str] = {}
    for role in filter(first.sites.__contains__, roles):
        sites.setdefault(first.sites[role], roles[role])
    source = [
        f"{words} {short_site(site)}  {first.lines.get(site, '')}".rstrip() for site, words in sites.items()
    ]
    message = "\n".join(
        [headline, *(textwrap.fill(line, _WIDTH) for line in lines), *([""] if source else []), *source]
    )
    hosts = host_names(each.host for each in at_fault)
    return Finding(code, "warning", message, fix, tuple(sorted(ranks_of(at_fault))), hosts, locations(sites))
