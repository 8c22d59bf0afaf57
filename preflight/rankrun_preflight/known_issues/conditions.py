"""The catalogue's conditions, such as `package torch >= 2.1 < 2.4 or not variable NCCL_ALGO`."""

import operator
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from rankrun_preflight.compiler_flags import VARIABLES, canonical
from rankrun_preflight.known_issues.facts import (
    DEVICES,
    KINDS,
    RUNTIMES,
    VALUELESS,
    VERSIONED,
    Fact,
    Facts,
    Subject,
)
from rankrun_preflight.spelling import did_you_mean

_WORD = re.compile(r"""'[^']*'|"[^"]*"|[<>=!]+|[^\s<>=!'"]+|\S""")
_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MAX_LENGTH = 2000
_OPERATORS = ("==", "!=", *_ORDERS)
_CHOICES = {"runtime": RUNTIMES, "device": DEVICES}
_VERSION = re.compile(r"[0-9]{1,18}(\.[0-9]{1,18})*")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)")


class Clause(NamedTuple):
    """Holds if the subject is present and passes every comparison."""

    negated: bool
    subject: Subject
    comparisons: tuple[tuple[str, str | Subject], ...]


Condition = tuple[Clause, ...]


def parse_condition(text: str) -> Condition:
    """The clauses that `or` joins. Raises ValueError with the cause."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"it is longer than the limit of {_MAX_LENGTH:,} characters")
    groups: list[list[str]] = [[]]
    for word in _WORD.findall(text):
        if word in ("'", '"'):
            raise ValueError("a quote is not closed")
        if word == "or":
            groups.append([])
        else:
            groups[-1].append(word)
    return tuple(map(_parse_clause, groups))


def evidence(conditions: Iterable[Condition], facts: Facts) -> list[Fact] | None:
    """The facts that make all conditions hold, or None from the first that does not."""
    found: list[Fact] = []
    for condition in conditions:
        for clause in condition:
            seen = _satisfying(clause, facts)
            if bool(seen) != clause.negated:
                found += seen
                break
        else:
            return None
    return found


def _parse_clause(words: list[str]) -> Clause:
    negated = words[:1] == ["not"]
    if negated:
        del words[0]
    subject = _take_subject(words)
    comparisons: list[tuple[str, str | Subject]] = []
    while words:
        sign = words.pop(0)
        if subject.kind in VALUELESS:
            raise ValueError(f"unexpected {sign}: {subject.kind} takes one word, or text in quotes")
        if sign not in _OPERATORS:
            hint = "; give each condition as its own item" if sign == "and" else ""
            raise ValueError(f"expected one of {' '.join(_OPERATORS)}, not {sign}{hint}")
        if not words:
            raise ValueError(f"a value must follow {sign}")
        if subject.kind in VERSIONED and words[0] in ("package", "release"):
            comparisons.append((sign, _take_subject(words)))
        else:
            comparisons.append((sign, _valid_value(subject.kind, sign, _unquoted(words.pop(0)))))
    return Clause(negated, subject, tuple(comparisons))


def _take_subject(words: list[str]) -> Subject:
    if not words:
        raise ValueError("the condition is incomplete")
    kind = words.pop(0)
    _require(kind, KINDS, "subject")
    count = len(KINDS[kind])
    own = tuple(_unquoted(word) for word in words[:count] if word not in _OPERATORS)
    if len(own) < count or not all(own):
        raise ValueError(f"expected {kind} {' '.join(KINDS[kind])}")
    del words[:count]
    if kind == "flag":
        _require(own[0], VARIABLES, "variable of flags")
    return Subject(kind, own)


def _valid_value(kind: str, sign: str, value: str) -> str:
    if sign in _ORDERS and not (_VERSION if kind in VERSIONED else _NUMBER).fullmatch(value):
        raise ValueError(f"{sign} needs a {'version' if kind in VERSIONED else 'number'}, not {value}")
    if kind in _CHOICES:
        for choice in value.split("|"):
            _require(choice, _CHOICES[kind], kind)
    return value


def _require(word: str, names: Iterable[str], what: str) -> None:
    if word not in names:
        raise ValueError(f"unknown {what} {word}{did_you_mean(word, names) or '; use ' + ', '.join(names)}")


def _unquoted(word: str) -> str:
    return word[1:-1] if word[0] in "'\"" else word


def _satisfying(clause: Clause, facts: Facts) -> list[Fact]:
    seen, others = facts.about(clause.subject), []
    versioned = clause.subject.kind in VERSIONED
    for sign, wanted in clause.comparisons:
        if isinstance(wanted, Subject):
            other = next(iter(facts.about(wanted)), None)
            release = _VERSION.match(other.value) if other else None
            if not other or not release:
                return []
            others.append(other)
            wanted = release[0]
        seen = [fact for fact in seen if _compare(fact.value, sign, wanted, versioned)]
    return seen + others if seen else []


def _compare(value: str, sign: str, wanted: str, versioned: bool) -> bool:
    if versioned and not _VERSION.match(value):
        return False  # nothing can be said of an unknown version
    if sign not in _ORDERS:
        return any(_equal(value, choice, versioned) for choice in wanted.split("|")) == (sign == "==")
    if versioned:
        return _ORDERS[sign](_version(value), _version(wanted))
    return bool(_NUMBER.fullmatch(value)) and _ORDERS[sign](float(value), float(wanted))


def _equal(value: str, wanted: str, versioned: bool) -> bool:
    if "*" in wanted:
        return fnmatchcase(value.lower(), wanted.lower())
    if versioned and _VERSION.fullmatch(wanted):
        return _version(value) == _version(wanted)
    return canonical(value).lower() == canonical(wanted).lower()


def _version(text: str) -> list[int]:
    """The leading numbers, so that 2.9, 2.9.0 and 2.9.0rc1+cpu are one release."""
    match = _VERSION.match(text)
    numbers = [int(part) for part in match[0].split(".")] if match else []
    while numbers and not numbers[-1]:
        numbers.pop()
    return numbers
