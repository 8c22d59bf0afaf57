"""Tells a `while` loop that only waits for something from one that gets somewhere, by its source."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

_ADVANCES = frozenset(
    "add append backward dump extend insert next pop popleft put remove save send step update write".split()
)
_CLOCKS = frozenset("time monotonic perf_counter process_time now".split())
_ONLY_LOOKS = frozenset("exists isfile is_file is_set is_alive is_completed empty done poll locked".split())
_TRIES_A_FILE = frozenset("exists isfile is_file isdir open touch mkdir link symlink flock lockf".split())
_LOGS = frozenset("print print_exc log info warn warning error exception".split())
_NAMES_A_LOCK = re.compile(r"(?<![bc])lock", re.IGNORECASE)
_SAYS_IT_WAITS = re.compile(r"waiting|retry|trying again|not ready|\byet\b", re.IGNORECASE)
_LEAVES = (ast.Break, ast.Return)


@dataclass(frozen=True)
class PollingLoop:
    """A `while` loop that seems to do nothing but wait for a condition.

    If it `only_waits`, that is certain, so even its use of a CPU is no work. If it `says_it_waits`, what it
    prints is no work. It `retries` if it ends as soon as one attempt raises no error.
    """

    site: str
    only_waits: bool = False
    names_a_lock: bool = False
    says_it_waits: bool = False
    retries: bool = False


def as_polling_loop(path: str, loop: ast.While) -> PollingLoop | None:
    """Returns None if the loop gets somewhere, or ends by itself."""
    calls, counters = _calls(loop), set(_counters(loop))
    if counters & _names(loop.test):
        return None
    if "sleep" in calls and calls & _TRIES_A_FILE and _NAMES_A_LOCK.search(ast.unparse(loop)):
        return PollingLoop(f"{path}:{loop.lineno}", _only_waits(loop), names_a_lock=True, says_it_waits=True)
    changing = counters | _CLOCKS | set(_times(loop))
    if any(_names(test) & changing for test in _exit_tests(loop)):
        return None
    retries = "sleep" in calls and any(map(_is_last_attempt, loop.body))
    texts = (node.value for node in ast.walk(loop) if isinstance(node, ast.Constant))
    says_it_waits = any(isinstance(text, str) and _SAYS_IT_WAITS.search(text) for text in texts)
    says_it_waits |= "is_completed" in _calls(loop.test)  # it polls a collective
    advances = calls & _ADVANCES or any(isinstance(n, ast.Yield | ast.YieldFrom) for n in ast.walk(loop))
    if not retries and (advances or (counters - _delays(loop) and not says_it_waits)):
        return None
    says_it_waits = says_it_waits or (retries and bool(calls & _LOGS))
    return PollingLoop(f"{path}:{loop.lineno}", _only_waits(loop), False, says_it_waits, retries)


def name_of(node: ast.AST) -> str:
    """Returns the name of a variable or an attribute, or an empty string for any other node."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _names(code: ast.AST) -> set[str]:
    return set(map(name_of, ast.walk(code))) - {"", "self"}


def _calls(code: ast.AST) -> set[str]:
    return {name_of(node.func) for node in ast.walk(code) if isinstance(node, ast.Call)}


def _counters(loop: ast.While) -> Iterator[str]:
    """Yields the variables that the loop deletes from, or computes from their own earlier values."""
    for node in ast.walk(loop):
        if isinstance(node, ast.AugAssign):
            yield from _names(node.target)
        elif isinstance(node, ast.Delete):
            yield from _names(node)
        elif isinstance(node, ast.Assign):
            yield from _names(node.targets[0]) & _names(node.value)


def _delays(loop: ast.While) -> set[str]:
    """Returns the variables that the loop sleeps for. One that grows is a back-off, and no progress."""
    sleeps = (node for node in ast.walk(loop) if isinstance(node, ast.Call) and name_of(node.func) == "sleep")
    return {name_of(argument) for sleep in sleeps for argument in sleep.args}


def _times(loop: ast.While) -> Iterator[str]:
    """Yields the variables that the loop computes from a clock."""
    for node in ast.walk(loop):
        if isinstance(node, ast.Assign) and _calls(node.value) & _CLOCKS:
            yield from _names(node.targets[0])


def _exit_tests(loop: ast.While) -> Iterator[ast.expr]:
    """Yields the conditions on which a loop ends without an error."""
    yield loop.test
    for node in ast.walk(loop):
        if isinstance(node, ast.If) and any(isinstance(each, _LEAVES) for each in (*node.body, *node.orelse)):
            yield node.test


def _is_last_attempt(statement: ast.stmt) -> bool:
    """Whether a statement is a `try` that leaves the loop unless it catches an error."""
    if not (isinstance(statement, ast.Try) and statement.handlers):
        return False
    last = (statement.orelse or statement.body)[-1]
    while isinstance(last, ast.With):
        last = last.body[-1]
    return isinstance(last, _LEAVES)


def _only_waits(loop: ast.While) -> bool:
    is_empty = all(isinstance(each, ast.Pass | ast.Continue | ast.Expr) for each in loop.body)
    return is_empty and _calls(loop) <= {*_ONLY_LOOKS, "sleep"}
