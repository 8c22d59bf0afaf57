"""Loads the packaged catalogue of known issues, and a site's own files on top of it."""

import os
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from rankrun_preflight.known_issues import contradictions
from rankrun_preflight.known_issues.conditions import Condition, parse_condition
from rankrun_preflight.spelling import did_you_mean
from rankrun_preflight.userfiles import PASTED, UnreadableFileError, read_toml

FORMAT = 1
PACKAGED = os.path.join(os.path.dirname(__file__), "catalogue.toml")
_KEYS = ("id", "when", "refuse", "message", "fix", "source", "enabled")
_REQUIRED = ("when", "message", "fix")


class CatalogueError(ValueError):
    """The message names the file, the entry, the key and the cause."""


class Entry(NamedTuple):
    """A warning if all of `when` hold, and an error if `refuse` is not None and all of it holds too."""

    id: str
    when: tuple[Condition, ...]
    message: str
    fix: str
    source: str = ""
    refuse: tuple[Condition, ...] | None = None
    enabled: bool = True


class Catalogue(NamedTuple):
    entries: tuple[Entry, ...] = ()

    @property
    def codes(self) -> tuple[str, ...]:
        """With those of disabled entries, so that a job file that skips one works at every site."""
        return (*contradictions.CODES, *(entry.id for entry in self.entries))


def load_catalogue(site_files: Sequence[str] = ()) -> Catalogue:
    entries: dict[str, Entry] = {}
    for path in (PACKAGED, *site_files):
        seen = set()
        for number, table in enumerate(_read_tables(path), 1):
            try:
                entry = _read_entry(table, entries)
                if entry.id in seen:
                    raise ValueError("id: this file has two entries with it")
            except ValueError as error:
                raise CatalogueError(f"{path}: issue {table.get('id') or number}: {error}") from error
            seen.add(entry.id)
            entries[entry.id] = entry
    return Catalogue(tuple(entries.values()))


def _read_tables(path: str) -> list[dict[str, Any]]:
    try:
        document = read_toml(path)
    except UnreadableFileError as error:
        raise CatalogueError(str(error)) from error
    # The format comes first, since a newer one may have keys that are unknown here.
    if str(document.get("format", FORMAT)) != str(FORMAT):
        raise CatalogueError(
            f"{path}: format: this rankrun reads format {FORMAT}, not {document['format']!r}"
        )
    for key in document:
        if key not in ("format", "issue"):
            hint = did_you_mean(key, ("format", "issue")) or "; begin each entry with [[issue]]"
            raise CatalogueError(f"{path}: {key}: unknown key{hint}")
    tables = document.get("issue", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise CatalogueError(f"{path}: issue: begin each entry with [[issue]], in double brackets")
    return tables


def _read_entry(table: dict[str, Any], earlier: dict[str, Entry]) -> Entry:
    fields = {}
    for key, value in table.items():
        try:
            fields[key] = _read_value(key, value)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from error
    if "id" not in fields:
        raise ValueError("id: this key is missing")
    if fields["id"] in earlier:
        return earlier[fields["id"]]._replace(**fields)
    for key in _REQUIRED:
        if key not in fields:
            hint = did_you_mean(fields["id"], earlier)
            misspelt = f", and no entry has this id{hint}" if hint else ""
            raise ValueError(f"{key}: a new entry needs this key{misspelt}")
    return Entry(**fields)


def _read_value(key: str, value: Any) -> Any:
    if key not in _KEYS:
        raise ValueError(f"unknown key{did_you_mean(key, _KEYS) or '; use ' + ', '.join(_KEYS)}")
    if key == "refuse" and isinstance(value, bool):
        return () if value else None
    if key in ("when", "refuse"):
        return _read_conditions([value] if isinstance(value, str) else value)
    if key == "enabled":
        if not isinstance(value, bool):
            raise ValueError("expected true or false")
        return value
    if not isinstance(value, str) or not value.strip():
        raise ValueError("expected text in quotes")
    if key == "id" and not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", value):
        raise ValueError("expected lower-case words and numbers joined by dashes")
    if key == "id" and value in contradictions.CODES:
        raise ValueError("this is the code of a built-in finding; silence that with --skip")
    return value.strip()


def _read_conditions(texts: Any) -> tuple[Condition, ...]:
    if not isinstance(texts, list) or not texts or not all(isinstance(text, str) for text in texts):
        raise ValueError('expected a list of conditions, such as ["package torch < 2.4", "nnodes > 1"]')
    conditions = []
    for text in texts:
        try:
            # Unnoticed, a curly quote would become part of a value that never matches.
            if pasted := PASTED.search(text.replace("\u00a0", " ").replace("\u202f", " ")):
                raise ValueError(f"it holds a {unicodedata.name(pasted[0]).lower()}")
            conditions.append(parse_condition(text))
        except ValueError as error:
            raise ValueError(f'"{text[:200]}{"..." * (len(text) > 200)}": {error}') from error
    return tuple(conditions)
