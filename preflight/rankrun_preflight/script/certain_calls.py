"""Proves facts about a script, such as that it initialises a process group, without running it.

A small interpreter follows the syntax tree from the top of the script into its own functions. A fact is
certain if a library call proves it on every path that could end in success. A path that raises, or exits with
an error, does not count, because refusing a job that would fail anyway does no harm.
"""

import ast
import functools
import operator
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankrun_preflight.ranksets import LAUNCHER_VARIABLES, WORLD_SIZE_VARIABLE
from rankrun_preflight.script.sources import Source, imported_base, names_in

# This runs before every launch. Past either limit, a call of the script's own code is assumed to end the job.
_MAX_STEPS, _MAX_DEPTH = 20_000, 16
# A function with one of these decorators still runs when it is called.
_PLAIN_DECORATORS = ("record", "no_grad", "inference_mode", "staticmethod", "classmethod")
_COMMAND_DECORATORS = ("hydra.main", "click.command", "click.option", "click.argument")
# These call the function that they are given.
_RUNNERS = ("absl.app.run", "fire.Fire", "typer.run", "tyro.cli")
_EXITS = ("exit", "_exit", "quit", "SystemExit", "execl", "execlp", "execv", "execve", "execvp", "execvpe")
_REWRITE_GLOBALS = ("exec", "globals")
_CHANGE_VARIABLES = ("os.environ.pop", "os.environ.update", "os.environ.clear")
# Any other context manager may swallow an error.
_PLAIN_CONTEXTS = (
    "open",
    "tempfile.TemporaryDirectory",
    "torch.no_grad",
    "torch.device",
    "torch.cuda.device",
)
# These never initialise a process group behind the script's back.
_NEVER_INITIALISE = sys.stdlib_module_names | {"torch", "numpy"}
_TRUE_IN_ANY_JOB = ("torch.distributed.is_available", "torch.distributed.is_torchelastic_launched")
_TRUE_ON_A_GPU = ("torch.cuda.is_available", "torch.distributed.is_nccl_available")
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_CONSTANTS = (type(None), bool, int, str)
_COMPOUND_STATEMENTS = ast.If | ast.For | ast.While | ast.Match | ast.With
# The code within these may never run.
_DEFERRED_EXPRESSIONS = ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
UNKNOWN = object()


class Situation(NamedTuple):
    """What is assumed about the launch. False means that nothing is assumed, and not the opposite."""

    has_peers: bool = False
    has_gpu: bool = False


class LauncherVariable(NamedTuple):
    """The value of an environment variable such as RANK, as a string or as a number, with its minimum."""

    name: str
    least: int
    is_text: bool = True


class Call(NamedTuple):
    """A call of a library, by its dotted name. A starred argument leaves "*" among the `named`."""

    name: str
    positional: Sequence[object]
    named: dict[str, object]

    def argument(self, position: int, name: str) -> object:
        """The argument at that position or with that name, or None if it is not given."""
        if position < len(self.positional):
            return self.positional[position]
        return self.named.get(name, UNKNOWN if "*" in self.named else None)


class _Dotted(NamedTuple):
    """A module, a built-in or something in a library, known only by its dotted name."""

    name: str


@dataclass(eq=False)
class _Scope:
    package: str
    names: "ChainMap[str, object]" = field(default_factory=ChainMap)
    is_function: bool = False
    returns: list[tuple[frozenset[str], object]] = field(default_factory=list)


class _Function(NamedTuple):
    """One of the script's functions. `runs_when_called` is false if other code may keep it from running."""

    node: ast.FunctionDef
    scope: _Scope
    runs_when_called: bool
    receiver: "tuple[_Class] | tuple[()]" = ()


@dataclass(eq=False)
class _Class:
    """One of the script's classes, or an instance of it."""

    members: dict[str, object]
    bases: list[object]


def find_certain_facts(
    sources: Sequence[Source], situations: Iterable[Situation], proved_by: Callable[[Call], Iterable[str]]
) -> dict[Situation, frozenset[str]]:
    """The facts that are certain in each situation. The first of the `sources` is the script."""
    rebound = {name for source in sources for name in _rebound_in(source.tree.body)}
    return {each: _Walk(sources, each, proved_by, rebound).facts() for each in situations}


class _Walk:
    """One walk through the script.

    `_proved` has the facts that hold on every path to the present statement, and is None if no path leads
    there. `_endings` has those facts for each point at which the script may end successfully.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        situation: Situation,
        proved_by: Callable[[Call], Iterable[str]],
        rebound: set[str],
    ) -> None:
        self._situation, self._proved_by = situation, proved_by
        self._rebound = {name.lstrip(".") for name in rebound}
        self._shared = {name for name in rebound if name[0] != "."}
        self._sources = {**{_module_name(source): source for source in sources[1:]}, "__main__": sources[0]}
        self._modules: dict[str, _Scope] = {}
        self._variables = dict.fromkeys(LAUNCHER_VARIABLES, 0)  # the least value of each
        self._variables[WORLD_SIZE_VARIABLE] = 2 if situation.has_peers else 1
        self._proved: frozenset[str] | None = frozenset()
        self._endings: list[frozenset[str]] = []
        self._may_be_initialised = False
        self._steps = self._depth = 0

    def facts(self) -> frozenset[str]:
        self._import("__main__")
        self._may_end()
        return _common_facts(self._endings) or frozenset()

    def _may_end(self) -> None:
        if self._proved is not None:
            self._endings.append(self._proved)

    def _import(self, name: str) -> None:
        if (source := self._sources.get(name)) and name not in self._modules:
            self._modules[name] = _Scope(source.package, ChainMap({"__name__": name}))
            self._run(source.tree.body, self._modules[name])

    def _one_of(self, scope: _Scope, *paths: Callable[[], object]) -> object:
        """Follows each path from here, and keeps the facts, variables and result on which they all agree."""
        proved, names = self._proved, scope.names.maps[0]
        before, ends = dict(names), []
        for path in paths:
            self._proved = proved
            result = path()
            if self._proved is not None:
                ends.append((self._proved, result, dict(names)))
            names.clear()
            names.update(before)
        self._proved = _common_facts([end[0] for end in ends])
        for name in {name for end in ends for name in end[2]}:
            names[name] = _common_value([end[2][name] for end in ends if name in end[2]])
        return _common_value([end[1] for end in ends])

    def _maybe(self, scope: _Scope, path: Callable[[], object]) -> None:
        self._one_of(scope, path, lambda: None)

    def _branch(
        self, test: object, scope: _Scope, then: Callable[[], object], otherwise: Callable[[], object]
    ) -> object:
        if (holds := _truth(test)) is None:
            return self._one_of(scope, then, otherwise)
        return then() if holds else otherwise()

    def _run(self, block: Sequence[ast.stmt], scope: _Scope) -> None:
        for node in block:
            if self._proved is None:
                return
            if isinstance(node, _COMPOUND_STATEMENTS):
                self._compound_statement(node, scope)
            elif hasattr(node, "handlers"):  # `try`, with `except` or `except*`
                self._try(node, scope)
            else:
                self._statement(node, scope)

    def _statement(self, node: ast.stmt, scope: _Scope) -> None:
        match node:
            case ast.Import() | ast.ImportFrom():
                self._bind_import(node, scope)
            case ast.FunctionDef():
                scope.names[node.name] = _Function(node, scope, self._runs_when_called(node, scope))
            case ast.ClassDef():
                methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
                scope.names[node.name] = _Class(
                    {m.name: _Function(m, scope, self._runs_when_called(m, scope)) for m in methods},
                    [self._evaluate(base, scope) for base in node.bases],
                )
            case ast.AsyncFunctionDef():
                scope.names[node.name] = UNKNOWN
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                scope.names[name] = self._evaluate(value, scope)
            case ast.Return(result):
                returned = self._evaluate(result, scope) if result else None
                if self._proved is not None:
                    scope.returns.append((self._proved, returned))
                self._proved = None
            case ast.Raise(error):
                self._raise(error, scope)
            case _:
                self._evaluate(node, scope)

    def _raise(self, error: ast.expr | None, scope: _Scope) -> None:
        if error and self._evaluate(error, scope) == _Dotted("SystemExit"):
            self._may_end()
        self._proved = None

    def _compound_statement(self, node: ast.stmt, scope: _Scope) -> None:
        def running(block: Sequence[ast.stmt]) -> Callable[[], None]:
            return functools.partial(self._run, block, scope)

        match node:
            case ast.If(test, body, orelse):
                self._branch(self._evaluate(test, scope), scope, running(body), running(orelse))
            case ast.For(_, over, body, orelse) | ast.While(over, body, orelse):
                self._forget(node, scope)
                self._evaluate(over, scope)
                self._maybe(scope, running(body))
                self._maybe(scope, running(orelse))
                self._forget(node, scope)
            case ast.Match(subject, cases):
                self._evaluate(subject, scope)
                self._forget(node, scope)
                self._one_of(scope, *(running(case.body) for case in cases), lambda: None)
            case ast.With(items, body):
                for item in items:
                    self._evaluate(item, scope)
                if all(self._is_plain_context(item.context_expr, scope) for item in items):
                    self._run(body, scope)
                else:
                    self._one_of(scope, running(body), lambda: self._forget(node, scope))

    def _try(self, node: Any, scope: _Scope) -> None:
        def after_an_error(block: Sequence[ast.stmt], goes_on: bool = True) -> None:
            self._forget(node, scope)
            self._run(block, scope)
            if not goes_on:
                self._proved = None

        handlers = [functools.partial(after_an_error, handler.body) for handler in node.handlers]
        clean_up = functools.partial(after_an_error, node.finalbody, goes_on=False)  # it may return or exit
        self._one_of(scope, lambda: self._run([*node.body, *node.orelse], scope), *handlers, clean_up)
        self._run(node.finalbody, scope)

    def _forget(self, statement: ast.stmt, scope: _Scope) -> None:
        scope.names.update(dict.fromkeys(_assigned_in(statement), UNKNOWN))

    def _bind_import(self, node: ast.Import | ast.ImportFrom, scope: _Scope) -> None:
        for name in names_in(node, scope.package):
            self._import(name)
        for alias in node.names:
            if isinstance(node, ast.Import):
                top = alias.name.partition(".")[0]
                scope.names[alias.asname or top] = _Dotted(alias.name if alias.asname else top)
            elif alias.name != "*":
                module = _Dotted(imported_base(node, scope.package))
                scope.names[alias.asname or alias.name] = self._member(module, alias.name)
            elif starred := self._modules.get(imported_base(node, scope.package)):
                scope.names.update({n: value for n, value in starred.names.items() if n[0] != "_"})

    def _runs_when_called(self, node: ast.FunctionDef, scope: _Scope) -> bool:
        names = (self._callee_name(decorator, scope) for decorator in node.decorator_list)
        return all(n in _COMMAND_DECORATORS or n.rpartition(".")[2] in _PLAIN_DECORATORS for n in names)

    def _is_plain_context(self, node: ast.expr, scope: _Scope) -> bool:
        return self._callee_name(node, scope) in _PLAIN_CONTEXTS

    def _callee_name(self, node: ast.expr, scope: _Scope) -> str:
        node = node.func if isinstance(node, ast.Call) else node
        if isinstance(node, ast.Attribute):
            return f"{self._callee_name(node.value, scope)}.{node.attr}"
        value = self._evaluate(node, scope) if isinstance(node, ast.Name) else UNKNOWN
        return value.name if isinstance(value, _Dotted) else ""

    def _evaluate(self, node: ast.AST, scope: _Scope) -> object:
        self._steps += 1
        match node:
            case ast.Constant(value):
                return value if isinstance(value, _CONSTANTS) else UNKNOWN
            case ast.UnaryOp():
                return self._unary(node, scope)
            case ast.Name():
                return self._name(node, scope)
            case ast.Attribute():
                return self._attribute(node, scope)
            case ast.Subscript():
                return self._subscript(node, scope)
            case ast.Compare(left, [operation], [right]):
                return self._compare(operation, self._evaluate(left, scope), self._evaluate(right, scope))
            case ast.IfExp(test, one, other):
                arms = (functools.partial(self._evaluate, arm, scope) for arm in (one, other))
                return self._branch(self._evaluate(test, scope), scope, *arms)
            case ast.BoolOp(logic, operands):
                return self._combine(isinstance(logic, ast.And), operands, scope)
            case ast.Call():
                return self._call(node, scope)
        return self._children(node, scope)

    def _children(self, node: ast.AST, scope: _Scope) -> object:
        """Evaluates the parts of a node that is not modelled, which may do anything with their values."""
        if not isinstance(node, _DEFERRED_EXPRESSIONS):
            for child in ast.iter_child_nodes(node):
                self._escape(self._evaluate(child, scope), scope)
        return UNKNOWN

    def _unary(self, node: ast.UnaryOp, scope: _Scope) -> object:
        match node:
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number
            case ast.UnaryOp(ast.Not(), operand):
                holds = _truth(self._evaluate(operand, scope))
                return UNKNOWN if holds is None else not holds
        return self._children(node, scope)

    def _name(self, node: ast.Name, scope: _Scope) -> object:
        name = node.id
        if not isinstance(node.ctx, ast.Load):
            scope.names[name] = UNKNOWN
            return UNKNOWN
        found = scope.names.get(name, _Dotted(name))
        is_local = scope.is_function and name in scope.names.maps[0] and name not in self._shared
        return found if is_local else self._unless_rebound(name, found)

    def _attribute(self, node: ast.Attribute, scope: _Scope) -> object:
        owner = self._evaluate(node.value, scope)
        if node.attr == "__dict__":
            self._escape(owner, scope)
        return self._member(owner, node.attr)

    def _subscript(self, node: ast.Subscript, scope: _Scope) -> object:
        is_environ = self._evaluate(node.value, scope) == _Dotted("os.environ")
        key = self._evaluate(node.slice, scope)
        if not is_environ:
            return UNKNOWN
        if not isinstance(node.ctx, ast.Load):
            self._change_variable(key)
        return self._variable(key)

    def _escape(self, value: object, scope: _Scope, is_run: bool = False) -> None:
        """Passes a value to code that is not followed, which may call a function or change a module."""
        if isinstance(value, _Function):
            function = value._replace(runs_when_called=value.runs_when_called and is_run)
            self._call_function(function, Call("", (), {"*": UNKNOWN}), scope)
        elif isinstance(value, _Dotted) and value.name in self._modules:
            _forget_constants(self._modules[value.name].names)

    def _change_variable(self, name: object) -> None:
        """Forgets an environment variable that the script changes, or all of them if its name is unknown."""
        self._variables = {n: v for n, v in self._variables.items() if isinstance(name, str) and n != name}

    def _unless_rebound(self, name: str, value: object) -> object:
        """The value, unless it is a constant that code which was not followed may have changed."""
        return UNKNOWN if name in self._rebound and isinstance(value, _CONSTANTS) else value

    def _member(self, owner: object, name: str) -> object:
        if isinstance(owner, _Class):
            found = owner.members.get(name)
            inherited = (self._member(base, name) for base in owner.bases if isinstance(base, _Class))
            found = found or next((each for each in inherited if each is not UNKNOWN), UNKNOWN)
            return found._replace(receiver=(owner,)) if isinstance(found, _Function) else found
        if not isinstance(owner, _Dotted):
            return UNKNOWN
        dotted, module = f"{owner.name}.{name}", self._modules.get(owner.name)
        # A library that is used from a checkout is among the sources, and is still known by its names.
        if module and name in module.names and not any(self._proved_by(Call(dotted, (), {}))):
            return self._unless_rebound(name, module.names[name])
        return _Dotted(dotted)

    def _variable(self, name: object) -> object:
        is_set = isinstance(name, str) and name in self._variables
        return LauncherVariable(str(name), self._variables[str(name)]) if is_set else UNKNOWN

    def _compare(self, operation: ast.cmpop, left: object, right: object) -> object:
        if isinstance(operation, ast.In | ast.NotIn):
            is_set = right == _Dotted("os.environ") and self._variable(left) is not UNKNOWN
            return isinstance(operation, ast.In) if is_set else UNKNOWN
        compare = _COMPARISONS[type(operation)]
        if right is None and isinstance(left, (*_CONSTANTS, LauncherVariable)):
            return compare(left, None) if isinstance(operation, ast.Is | ast.IsNot) else UNKNOWN
        if isinstance(left, LauncherVariable) and not left.is_text and isinstance(right, int):
            answers = {compare(n, right) for n in (left.least, max(left.least, right), abs(right) + 2)}
            return answers.pop() if len(answers) == 1 else UNKNOWN
        return compare(left, right) if type(left) is type(right) and isinstance(left, int | str) else UNKNOWN

    def _combine(self, is_and: bool, operands: Sequence[ast.expr], scope: _Scope) -> object:
        first = self._evaluate(operands[0], scope)
        if not operands[1:] or _truth(first) is (not is_and):
            return first
        rest = functools.partial(self._combine, is_and, operands[1:], scope)
        return self._one_of(scope, rest, lambda: UNKNOWN) if _truth(first) is None else rest()

    def _call(self, node: ast.Call, scope: _Scope) -> object:
        callee = self._evaluate(node.func, scope)
        positional = [self._evaluate(each, scope) for each in node.args]
        named = {each.arg or "*": self._evaluate(each.value, scope) for each in node.keywords}
        if stars := [index for index, each in enumerate(node.args) if isinstance(each, ast.Starred)]:
            positional, named["*"] = positional[: stars[0]], UNKNOWN
        call = Call(callee.name if isinstance(callee, _Dotted) else "", positional, named)
        last_name = call.name.rpartition(".")[2] or getattr(node.func, "attr", "")
        if self._proved is None:
            return UNKNOWN
        if last_name in self._rebound and isinstance(node.func, ast.Attribute):  # it may have been replaced
            self._maybe(scope, lambda: self._invoke(callee, call, scope))
            return UNKNOWN
        if last_name in _EXITS and not isinstance(callee, _Function):
            if last_name.startswith("exec") or not _truth(call.argument(0, "status")):
                self._may_end()
            if call.name:  # a method of an unknown object may only be named like an exit
                self._proved = None
            return UNKNOWN
        return self._invoke(callee, call, scope)

    def _invoke(self, callee: object, call: Call, scope: _Scope) -> object:
        if isinstance(callee, _Function):
            return self._call_function(callee, call, scope)
        if isinstance(callee, _Class):
            self._invoke(self._member(callee, "__init__"), call, scope)
            for base in callee.bases:
                if isinstance(base, _Dotted):
                    self._call_library(call._replace(name=base.name), scope)
            return callee
        for given in (*call.positional, *call.named.values()):
            self._escape(given, scope, is_run=call.name in _RUNNERS)
        return self._call_library(call, scope)

    def _call_library(self, call: Call, scope: _Scope) -> object:
        name, first = call.name, call.argument(0, "")
        facts, (package, dot, _) = frozenset(self._proved_by(call)), name.partition(".")
        if self._proved is not None:
            self._proved |= facts
        if facts or (dot and package not in _NEVER_INITIALISE):
            self._may_be_initialised = True
        if name in _REWRITE_GLOBALS:
            _forget_constants(scope.names.maps[-1])
        elif name in _CHANGE_VARIABLES:
            self._change_variable(first)
        elif name in ("os.getenv", "os.environ.get"):
            return self._variable(first)
        elif name == "int" and isinstance(first, LauncherVariable):
            return first._replace(is_text=False)
        elif name == "torch.distributed.is_initialized" and not self._may_be_initialised:
            return False
        elif name in _TRUE_IN_ANY_JOB or (name in _TRUE_ON_A_GPU and self._situation.has_gpu):
            return True
        return UNKNOWN

    def _call_function(self, function: _Function, call: Call, caller: _Scope) -> object:
        if self._steps > _MAX_STEPS or self._depth >= _MAX_DEPTH:
            self._may_end()
            return UNKNOWN
        if not function.runs_when_called or _is_generator(function.node):
            self._maybe(caller, lambda: self._run_body(function, Call("", (), {"*": UNKNOWN})))
            return UNKNOWN
        return self._run_body(function, call)

    def _run_body(self, function: _Function, call: Call) -> object:
        names = function.scope.names.new_child(self._parameters(function, call))
        scope = _Scope(function.scope.package, names, is_function=True)
        self._depth += 1
        self._run([*function.node.body, ast.Return(None)], scope)
        self._depth -= 1
        self._proved = _common_facts([proved for proved, _ in scope.returns])
        return _common_value([result for _, result in scope.returns])

    def _parameters(self, function: _Function, call: Call) -> dict[str, object]:
        spec, decorators = function.node.args, [*map(ast.unparse, function.node.decorator_list)]
        ordered = [each.arg for each in (*spec.posonlyargs, *spec.args)]
        others = [each.arg for each in (*spec.kwonlyargs, spec.vararg, spec.kwarg) if each]
        bound = dict.fromkeys([*ordered, *others], UNKNOWN)
        if "*" not in call.named and not decorators:  # a command's decorator fills them in
            for name, default in zip(reversed(ordered), reversed(spec.defaults), strict=False):
                bound[name] = default.value if isinstance(default, ast.Constant) else UNKNOWN
        receiver = () if "staticmethod" in decorators else function.receiver
        bound.update(zip(ordered, (*receiver, *call.positional), strict=False))
        bound.update({name: value for name, value in call.named.items() if name in bound})
        return bound


def _forget_constants(names: MutableMapping[str, object]) -> None:
    names.update({n: UNKNOWN for n, value in names.items() if n[0] != "_" and isinstance(value, _CONSTANTS)})


def _module_name(source: Source) -> str:
    stem = os.path.basename(source.path).removesuffix(".py")
    return source.package if stem == "__init__" else f"{source.package}.{stem}".lstrip(".")


def _rebound_in(block: Sequence[ast.AST]) -> Iterator[str]:
    """The names that are declared global or nonlocal, and the assigned attributes, with a leading dot."""
    for node in block:
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from node.names
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                parts = getattr(target, "elts", [target])
                yield from (f".{part.attr}" for part in parts if isinstance(part, ast.Attribute))
        elif hasattr(node, "body") or isinstance(node, ast.Match):
            for name in ("body", "orelse", "handlers", "finalbody", "cases"):
                yield from _rebound_in(getattr(node, name, ()))


def _common_facts(sets: Sequence[frozenset[str]]) -> frozenset[str] | None:
    return frozenset.intersection(*sets) if sets else None


def _common_value(values: Sequence[object]) -> object:
    return values[0] if values and values.count(values[0]) == len(values) else UNKNOWN


def _truth(value: object) -> bool | None:
    if isinstance(value, LauncherVariable):
        return True if value.is_text or value.least else None
    return bool(value) if isinstance(value, _CONSTANTS) else None


@functools.cache
def _assigned_in(statement: ast.stmt) -> list[str]:
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [node.id for node in names if not isinstance(node.ctx, ast.Load)]


@functools.cache
def _is_generator(function: ast.FunctionDef) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(function))
