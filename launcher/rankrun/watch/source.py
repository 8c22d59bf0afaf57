"""Reads source code to find the statements that decide whether a line is reached, and loops that poll."""

import ast
import builtins
import concurrent.futures
import functools
import importlib.util
import os
import re
from collections.abc import Callable, Iterator

from rankrun.core.snapshots import GuardKind, SourceExcerpt, SourceGuard
from rankrun.watch.loops import PollingLoop, as_polling_loop, name_of
from rankrun_preflight.guard import debug
from rankrun_preflight.ranksets import LAUNCHER_VARIABLES, WORLD_SIZE_VARIABLE
from rankrun_preflight.threads import start_thread

_MAX_BYTES = 2 << 20
# The source may be on the very file system that has stalled the job.
_READ_SECONDS = 2.0
_MAX_TEXT = 100
_MAX_GUARDS = 12
_MAX_HOPS = 3
# Names in code that hold a rank. The names of settings in `ranksets` are wider: a `worker_id` in code is
# usually that of a data loader.
_READS_RANK = re.compile(r"(^|_)(rank|ordinal)$|process_(index|id)|host_id|^here$", re.IGNORECASE)
_READS_INDEX = re.compile(r"process_index|host_id|ordinal$")
_IS_FIRST = re.compile(r"^is_.*(main|master|zero|chief|first)|^should_save$", re.IGNORECASE)
_RANK_VARIABLES = frozenset(LAUNCHER_VARIABLES) - {WORLD_SIZE_VARIABLE}
_SETS_PORT = re.compile(r"""MASTER_PORT(["']\] *=[^=]|["'] *[:,] *[^ "'\d]|=)""")
# Any other context manager may swallow an error.
_NON_SWALLOWING_MANAGER = re.compile(
    r"(torch|jax|dist|tempfile)\.|(open|nullcontext|[\w.]*\.(no_sync|accumulate))\("
)
_TRIES: tuple[type[ast.Try], ...] = (ast.Try, getattr(ast, "TryStar", ast.Try))
_JUMPS = (ast.Return, ast.Continue, ast.Break, ast.Raise)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef)


class SourceCache:
    """A cache of the user's source files, which answers questions about their lines."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact
        self.excerpt = functools.lru_cache(maxsize=4096)(self._excerpt)
        self.may_catch = functools.lru_cache(maxsize=4096)(self._may_catch)
        self.loop_at = functools.lru_cache(maxsize=4096)(self._loop_at)
        self._file = functools.lru_cache(maxsize=64)(self._read)

    def tree(self, path: str) -> ast.Module:
        return self._file(path).tree

    def _excerpt(self, site: str) -> SourceExcerpt:
        path, _, line = site.rpartition(":")
        source = self._file(path)
        guards = tuple(source.guards(int(line)))[:_MAX_GUARDS]
        return SourceExcerpt(source.text(int(line)), guards, source.line_that_sets_port)

    def _may_catch(self, path: str, line: int) -> bool:
        return self._file(path).may_catch(line)

    def _loop_at(self, path: str, line: int) -> tuple[bool, PollingLoop | None]:
        """Returns whether a line is in a loop of its own function, and that loop if it polls."""
        loop = self._file(path).innermost_loop(line)
        return loop is not None, as_polling_loop(path, loop) if isinstance(loop, ast.While) else None

    def _read(self, path: str) -> "_SourceFile":
        try:
            text = start_thread(lambda: _read_source(path)).result(_READ_SECONDS)
        except (OSError, SyntaxError, ValueError, concurrent.futures.TimeoutError) as error:
            debug(f"the watch cannot read {path}: {error!r}")
            text = ""
        return _SourceFile(path, text, self._redact)


def _read_source(path: str) -> str:
    if not os.path.isfile(path) or os.path.getsize(path) > _MAX_BYTES:
        return ""
    with open(path, "rb") as file:
        return importlib.util.decode_source(file.read())


class _SourceFile:
    def __init__(self, path: str, text: str, redact: Callable[[str], str]) -> None:
        self._path, self._lines, self._redact = path, text.split("\n"), redact
        try:
            self.tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):  # the rank's Python may be newer
            self.tree = ast.parse("")

    def text(self, line: int) -> str:
        text = self._redact("".join(self._lines[line - 1 : line]).partition("  #")[0].strip())
        return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}..."

    def guards(self, line: int) -> list[SourceGuard]:
        """Returns the statements that guard a line within its own function, innermost first."""
        guards: list[SourceGuard] = []
        node: ast.AST = self.tree
        while block := next((b for b in _blocks(node) if any(_contains(each, line) for each in b)), None):
            if isinstance(node, _SCOPES):
                guards.clear()
            guards += self._around(node, block)
            inner = next(each for each in block if _contains(each, line))
            for earlier in block[: block.index(inner)]:
                guards += self._exits(earlier)
            node = inner
        if isinstance(node, ast.If | ast.While) and self._rank_test(node.test):  # as in `if main and f():`
            guards.append(self._guard("if", node, node.test))
        return guards[::-1]

    def innermost_loop(self, line: int) -> ast.AST | None:
        """Returns the innermost loop around a line within its own function."""
        loop = None
        node: ast.AST = self.tree
        while block := next((b for b in _blocks(node) if any(_contains(each, line) for each in b)), None):
            node = next(each for each in block if _contains(each, line))
            if isinstance(node, _SCOPES):
                loop = None
            elif isinstance(node, ast.For | ast.AsyncFor | ast.While):
                loop = node
        return loop

    def may_catch(self, line: int) -> bool:
        """Whether a RuntimeError at a line may be swallowed. All errors of the backends are RuntimeErrors."""
        if not self.tree.body:
            return True
        catches = False
        node: ast.AST = self.tree
        while block := next((b for b in _blocks(node) if any(_contains(each, line) for each in b)), None):
            if isinstance(node, _SCOPES):
                catches = False
            elif isinstance(node, _TRIES) and block[0] is node.body[0]:
                swallowing = (each for each in node.handlers if not _always_raises_again(each))
                catches |= any(_covers_runtime_errors(each.type) for each in swallowing)
                catches |= _may_leave(node.finalbody)
            elif isinstance(node, ast.With | ast.AsyncWith):
                catches |= not all(_NON_SWALLOWING_MANAGER.match(ast.unparse(item)) for item in node.items)
            node = next(each for each in block if _contains(each, line))
        return catches

    @functools.cached_property
    def line_that_sets_port(self) -> str:
        lines = (number for number, text in enumerate(self._lines, 1) if _SETS_PORT.search(text))
        return next((f"{self._path}:{number}: {self.text(number)}" for number in lines), "")

    def _around(self, node: ast.AST, block: list[ast.AST]) -> Iterator[SourceGuard]:
        if isinstance(node, ast.If) and "__name__" not in self.text(node.lineno):
            yield self._guard("if", node, node.test, branch=block[0] is node.body[0])
        elif isinstance(node, ast.For | ast.While) and block[0] is node.body[0]:
            yield self._guard("loop", node, node.iter if isinstance(node, ast.For) else node.test)
            yield from (guard for each in block for guard in self._exits(each, (ast.Break, ast.Return)))
        elif isinstance(node, ast.Try) and block[0] is node.body[0]:
            swallowing = (each for each in node.handlers if not isinstance(each.body[-1], ast.Raise))
            yield from (self._handler(node, handler) for handler in swallowing)

    def _exits(self, node: ast.AST, jumps: tuple[type, ...] = _JUMPS) -> Iterator[SourceGuard]:
        """Yields the conditions under which a statement jumps away."""
        if isinstance(node, ast.If):
            if any(isinstance(last, jumps) or _is_exit(last) for last in (node.body[-1], *node.orelse[-1:])):
                yield self._guard("exit", node, node.test)
            yield from (guard for each in (*node.body, *node.orelse) for guard in self._exits(each, jumps))
        elif isinstance(node, ast.Try):
            for handler in node.handlers:
                if isinstance(handler.body[-1], jumps) and not isinstance(handler.body[-1], ast.Raise):
                    yield self._handler(node, handler)

    def _handler(self, node: ast.Try, handler: ast.ExceptHandler) -> SourceGuard:
        found = next((each for statement in node.body for each in self._raises(statement)), None)
        note = f"{self._site(found)}: {self.text(found.lineno)}" if found else ""
        return SourceGuard("handler", self._site(handler), self.text(handler.lineno), raises=note)

    def _raises(self, code: ast.AST, hops: int = _MAX_HOPS) -> Iterator[ast.Raise]:
        """Yields the `raise` statements in some code, following calls to functions of the same file."""
        nodes = list(ast.walk(code))
        yield from (node for node in nodes if isinstance(node, ast.Raise))
        for name in dict.fromkeys(
            name_of(node.func) for node in nodes if hops and isinstance(node, ast.Call)
        ):
            yield from self._raises(self._functions[name], hops - 1) if name in self._functions else ()

    def _guard(self, kind: GuardKind, node: ast.stmt, test: ast.expr, branch: bool = True) -> SourceGuard:
        where, selected_rank, by_index = self._rank_test(test) or ("", None, False)
        return SourceGuard(
            kind, self._site(node), self.text(node.lineno), branch, where, selected_rank, by_index=by_index
        )

    def _rank_test(self, test: ast.AST, hops: int = _MAX_HOPS) -> tuple[str, int | None, bool] | None:
        """Finds how a condition depends on the rank, following names to their definitions in the same file.

        Returns the site that reads the rank, the rank that is singled out, and whether that is the runtime's
        own process index.
        """
        found = None
        for node in ast.walk(test):
            if _IS_FIRST.search(name_of(node)):
                return self._site(node), 0, _reads_index(node)
            if _reads_rank(node):
                found = found or (self._site(node), None, False)
            elif isinstance(node, ast.Compare) and isinstance(last := node.comparators[-1], ast.Constant):
                selects_one = isinstance(node.ops[-1], ast.Eq | ast.NotEq) or last.value == 0
                left = getattr(node.left, "func", node.left)
                if selects_one and type(last.value) is int and _reads_rank(left):
                    return self._site(node), last.value, _reads_index(left)
        definitions = (
            each for node in ast.walk(test) if hops for each in self._definitions.get(name_of(node), ())
        )
        return found or next(filter(None, (self._rank_test(each, hops - 1) for each in definitions)), None)

    @functools.cached_property
    def _functions(self) -> dict[str, ast.AST]:
        return {node.name: node for node in ast.walk(self.tree) if isinstance(node, _SCOPES)}

    @functools.cached_property
    def _definitions(self) -> dict[str, list[ast.expr]]:
        definitions: dict[str, list[ast.expr]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, _SCOPES):
                returned = [n.value for n in ast.walk(node) if isinstance(n, ast.Return) and n.value]
                definitions[node.name] = returned[:4]
            elif isinstance(node, ast.Assign) and (name := name_of(node.targets[0])):
                definitions.setdefault(name, [node.value])
        return definitions

    def _site(self, node: ast.AST) -> str:
        return f"{self._path}:{getattr(node, 'lineno', 0)}"


def _always_raises_again(handler: ast.ExceptHandler) -> bool:
    """Whether a handler always re-raises the same exception.

    An exception of another class may be caught further out, or may end the script successfully.
    """
    last = handler.body[-1]
    is_same = isinstance(last, ast.Raise) and (last.exc is None or name_of(last.exc) == handler.name)
    return is_same and not _may_leave(handler.body[:-1])


def _may_leave(block: list[ast.stmt]) -> bool:
    nodes = (node for statement in block for node in ast.walk(statement))
    return any(isinstance(node, _JUMPS) or (isinstance(node, ast.Expr) and _is_exit(node)) for node in nodes)


def _covers_runtime_errors(kinds: ast.expr | None) -> bool:
    """Whether an `except` clause may catch a RuntimeError.

    A class that is not built in may be the backend's.
    """
    if isinstance(kinds, ast.Tuple):
        return any(map(_covers_runtime_errors, kinds.elts))
    name = name_of(kinds) if kinds else "BaseException"
    kind = getattr(builtins, name, None)
    return issubclass(RuntimeError, kind) if isinstance(kind, type) else name != "OutOfMemoryError"


def _reads_rank(node: ast.AST) -> bool:
    return bool(_READS_RANK.search(name_of(node))) or (
        isinstance(node, ast.Constant) and node.value in _RANK_VARIABLES
    )


def _reads_index(node: ast.AST) -> bool:
    return bool(_READS_INDEX.search(name_of(node)))


def _blocks(node: ast.AST) -> Iterator[list[ast.AST]]:
    for name in ("body", "handlers", "orelse", "finalbody", "cases"):
        if isinstance(block := getattr(node, name, None), list):
            yield block


def _contains(node: ast.AST, line: int) -> bool:
    first, last = (node.pattern, node.body[-1]) if isinstance(node, ast.match_case) else (node, node)
    return getattr(first, "lineno", 0) <= line <= getattr(last, "end_lineno", 0)


def _is_exit(node: ast.stmt) -> bool:
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and ast.unparse(call.func).endswith(("exit", "quit"))
