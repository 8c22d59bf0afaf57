"""Suggests the nearest valid name for a misspelt one."""

from collections.abc import Iterable


def nearest(word: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_folded = {_fold(name): name for name in names}
    import difflib  # imported here, so that only a launch with a mistake pays for it

    matches = difflib.get_close_matches(_fold(word), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def did_you_mean(word: str, names: Iterable[str]) -> str:
    """A clause to append to an error, or an empty string if no name is near."""
    match = nearest(word, names)
    return f"; did you mean {match}?" if match else ""


def _fold(name: str) -> str:
    return name.lower().replace("_", "-").lstrip("-")
