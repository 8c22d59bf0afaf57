"""Parsers for host lists in SLURM's notation, such as `gpu[01-04,07],head`, and for host files."""

import itertools
import re
from dataclasses import dataclass

from rankrun_preflight.userfiles import read_text

MAX_HOSTS = 65536
# A host file may repeat a host for each of its slots.
MAX_MENTIONS = 4 * MAX_HOSTS
# The longest entry, including a user name and a number of slots.
MAX_NAME = 325
_ENTRY = re.compile(r"(?:[^,\s\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")
# A name becomes an argument of ssh, so it must not look like an option.
_NAME = re.compile(r"(\w[\w.-]{0,63}@)?[\w:][\w.:%-]{0,254}", re.ASCII)
_SLOTS = re.compile(r"(?:slots|count|cpu)=([0-9]{1,4})")


@dataclass(frozen=True)
class Host:
    """A host of a job. `slots` is its number of ranks, if the list gives one."""

    name: str
    slots: int | None = None


def expand(text: str) -> list[str]:
    """Expands the ranges in a host list. Raises ValueError."""
    if stray := _ENTRY.sub("", text).replace(",", "").strip():
        raise ValueError(f"{text[:60]!r} has an unmatched {stray[0]}")
    if not text.strip(", \t"):
        raise ValueError("no host is named")
    names: list[str] = []
    for entry in _ENTRY.findall(text):
        parts, count, length = [], 1, 0
        for position, written in enumerate(re.split(r"[\[\]]", entry)):
            is_in_brackets = position % 2 == 1
            part = _expand_ranges(written) if is_in_brackets else [written]
            parts.append(part)
            count *= len(part)
            length += max(map(len, part))
            if len(names) + count > MAX_HOSTS:
                raise ValueError(f"there are more than the limit of {MAX_HOSTS} hosts")
            if length > MAX_NAME:
                raise ValueError(f"a host's name is longer than the limit of {MAX_NAME} characters")
        names += map("".join, itertools.product(*parts))
    return names


def parse_hosts(text: str) -> list[Host]:
    """Parses --hosts. Each entry is one node, and may end in `:SLOTS`."""
    hosts = []
    for entry in expand(text):
        # An entry with several colons is an IPv6 address.
        name, colon, slots = entry.partition(":") if entry.count(":") == 1 else (entry, "", "")
        if not _NAME.fullmatch(name) or (colon and not re.fullmatch(r"0*[1-9][0-9]{0,3}", slots)):
            raise ValueError(f"{entry[:60]!r} is neither a host name nor HOST:SLOTS")
        hosts.append(Host(name, int(slots) if colon else None))
    return hosts


def read_hostfile(path: str) -> list[Host]:
    """Reads lines of the form `HOST`, `HOST:SLOTS` or `HOST slots=N`. As in MPI, repeats add slots."""
    slots: dict[str, int | None] = {}
    mentions = 0
    for number, line in enumerate(read_text(path).splitlines(), 1):
        words = "=".join(map(str.strip, line.partition("#")[0].split("="))).split()
        try:
            hosts = _parse_line(words) if words else []
        except ValueError as error:
            raise ValueError(f"{path}:{number}: {error}") from error
        if (mentions := mentions + len(hosts)) > MAX_MENTIONS:
            raise ValueError(
                f"{path}:{number}: with repeats, there are more than the limit of {MAX_MENTIONS} hosts"
            )
        for host in hosts:
            if host.slots == 0:
                continue
            if host.name in slots:
                slots[host.name] = (slots[host.name] or 1) + (host.slots or 1)
            else:
                slots[host.name] = host.slots
        if len(slots) > MAX_HOSTS:
            raise ValueError(f"{path} has more than the limit of {MAX_HOSTS} hosts")
    if not slots:
        raise ValueError(f"{path} names no host")
    return [Host(name, count) for name, count in slots.items()]


def _parse_line(words: list[str]) -> list[Host]:
    names = list(itertools.takewhile(lambda word: "=" not in word, words))
    _, comma, last = ",".join(names).rpartition(",")
    if comma and last.isdecimal():
        raise ValueError(f"write the number of ranks as slots={last}")
    hosts, slots = parse_hosts(" ".join(names)), None
    for word in words[len(names) :]:
        if match := _SLOTS.fullmatch(word):
            slots = int(match[1])
        elif not re.fullmatch(r"max[-_]slots=[0-9]+", word):
            raise ValueError(f"expected slots=N, not {word[:60]!r}")
    return hosts if slots is None else [Host(host.name, slots) for host in hosts]


def _expand_ranges(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part)
        if not match or (first := int(match[1])) > (last := int(match[2] or match[1])):
            raise ValueError(f"[{ranges[:60]}] is not a range such as [01-04,07]")
        if len(numbers) + last - first >= MAX_HOSTS:
            raise ValueError(f"there are more than the limit of {MAX_HOSTS} hosts")
        numbers += (str(value).zfill(len(match[1])) for value in range(first, last + 1))
    return numbers
