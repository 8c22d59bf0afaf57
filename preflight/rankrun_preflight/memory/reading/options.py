"""Named values and where each was written, alike for a command line, a file and variables."""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .signs import plain_name

_OPTION = re.compile(r"--?[A-Za-z][\w.-]*(=|$)")
_MAX_DEPTH = 4


class Entry(NamedTuple):
    value: object
    origin: str  # an option as it was typed, a variable, or a file's name
    label: str  # for a note: the origin, with the key if it is a file
    folder: str = ""  # of that file


@dataclass(frozen=True)
class Options:
    """Names have underscores for hyphens, and dots between keys. Of several, the first given counts."""

    entries: Mapping[str, Entry] = field(default_factory=dict)

    @classmethod
    def of_command_line(cls, arguments: Sequence[str]) -> "Options":
        """An option takes the words up to the next one. With none it is true, or false as `--no_x`."""
        given: list[tuple[str, list[str]]] = []
        for argument in arguments:
            if argument == "--":
                break
            if _OPTION.match(argument):
                option, equals, value = argument.partition("=")
                given.append((option, [value] if equals else []))
            elif given:
                given[-1][1].append(argument)
        entries = {}
        for option, words in given:
            name = plain_name(option)
            if not words and name.startswith("no_"):
                entries[name.removeprefix("no_")] = Entry(False, option, option)
            else:
                entries[name] = Entry(words or True, option, option)
        return cls(entries)

    @classmethod
    def of_assignments(cls, arguments: Sequence[str]) -> "Options":
        pairs = [argument.partition("=") for argument in arguments if not argument.startswith("-")]
        return cls({key: Entry(text.strip("'\""), f"{key}=", key) for key, equals, text in pairs if equals})

    @classmethod
    def of_variables(cls, environ: Mapping[str, str], prefix: str) -> "Options":
        names = [name for name in environ if name.startswith(prefix)]
        return cls({name.removeprefix(prefix).lower(): Entry(environ[name], name, name) for name in names})

    @classmethod
    def of_document(cls, document: Mapping[Any, Any], origin: str, folder: str = "") -> "Options":
        entries = {}

        def add(table: Mapping[Any, Any], prefix: str, depth: int) -> None:
            for key, value in table.items():
                if isinstance(key, str) and len(key) < 100:
                    name = prefix + plain_name(key)
                    entries[name] = Entry(value, origin, f"{name} in {origin}", folder)
                    if isinstance(value, dict) and depth < _MAX_DEPTH:
                        add(value, f"{name}.", depth + 1)

        add(document, "", 1)
        return cls(entries)

    def __bool__(self) -> bool:
        return bool(self.entries)

    @property
    def names(self) -> Set[str]:
        return self.entries.keys()

    def over(self, *others: "Options") -> "Options":
        """These options, with their gaps filled from the others in turn."""
        entries: dict[str, Entry] = {}
        for options in (*reversed(others), self):
            entries.update(options.entries)
        return Options(entries)

    def section(self, name: str) -> "Options":
        prefix = f"{name}."
        return Options({key[len(prefix) :]: e for key, e in self.entries.items() if key.startswith(prefix)})

    def renamed(self, rename: Callable[[str], str]) -> "Options":
        return Options({rename(name): entry for name, entry in self.entries.items()})

    def with_prefix(self, prefix: str) -> "Options":
        return self.renamed(lambda name: prefix + name)

    def without_prefix(self, prefix: str) -> "Options":
        return self.renamed(lambda name: name.removeprefix(prefix))

    def entry(self, *names: str) -> Entry | None:
        for name in names:
            entry = self.entries.get(name)
            if entry is not None and not _is_unset(entry.value):
                return entry
        return None

    def has(self, *names: str) -> bool:
        return self.entry(*names) is not None

    def origin(self, *names: str) -> str:
        return entry.origin if (entry := self.entry(*names)) else ""

    def label(self, *names: str) -> str:
        return entry.label if (entry := self.entry(*names)) else names[0]

    def folder(self, name: str) -> str:
        return entry.folder if (entry := self.entry(name)) else ""

    def scalar(self, *names: str) -> object:
        entry = self.entry(*names)
        value = entry.value if entry else None
        return value[0] if isinstance(value, list) else value

    def text(self, *names: str) -> str | None:
        value = self.scalar(*names)
        return value.strip() if isinstance(value, str) else None

    def words(self, *names: str) -> list[str]:
        """A list, however it is spelled: `a b`, `a,b` or `["a", "b"]`."""
        entry = self.entry(*names)
        value = entry.value if entry else None
        texts = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
        return re.findall(r"[\w-]+", " ".join(texts).lower())


def _is_unset(value: object) -> bool:
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    # A lower-case "none" is a choice, as in remat_policy=none.
    return value is None or (isinstance(value, str) and value.strip() in ("", "None", "null"))
