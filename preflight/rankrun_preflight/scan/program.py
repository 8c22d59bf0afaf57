"""The analysis of a whole program: its modules, a summary of each function, and the suspects found so far."""

import ast
import functools
import os
import re
from collections import deque
from collections.abc import Iterable

from rankrun_preflight.guard import Guard
from rankrun_preflight.scan import calls, expressions, statements
from rankrun_preflight.scan.arguments import Arguments, parameters
from rankrun_preflight.scan.attributes import Attributes
from rankrun_preflight.scan.decorators import decorated
from rankrun_preflight.scan.events import Event, Gate
from rankrun_preflight.scan.frame import Frame
from rankrun_preflight.scan.knowledge import Knowledge
from rankrun_preflight.scan.project import Project, Unreadable, read
from rankrun_preflight.scan.summary import Effects, Summary
from rankrun_preflight.scan.suspects import Divergence, Doubts, Suspects
from rankrun_preflight.scan.things import Bound, Class, Function, Import, Instance, Module
from rankrun_preflight.scan.values import (
    ANY,
    SETTLED,
    UNKNOWN,
    WORLD_SIZE,
    Value,
    constant,
)
from rankrun_preflight.scan.world import World
from rankrun_preflight.userfiles import stamp

_MAX_DEPTH = 60
_MAX_SUMMARIES = 8
_MAX_FOLLOWED = 40
_REBINDS = re.compile(r"(?:^|[:;])[ \t]*(?:global|nonlocal) +([\w, ]+)", re.MULTILINE)
_SHARDS = re.compile(r"\bMesh\(|make_mesh\(|NamedSharding|create_device_mesh")
_AVERAGES = re.compile(r"DistributedDataParallel|fully_shard|FullyShardedDataParallel")
_IN_PROGRESS = Summary((), UNKNOWN, Effects(is_blind=True))


class Program:
    def __init__(self, project: Project, knowledge: Knowledge, world: World) -> None:
        self.project, self.knowledge, self.world = project, knowledge, world
        self.attributes, self.suspects = Attributes(self), Suspects()
        self.modules: dict[str, Module] = {}
        self.unreadable: dict[str, Unreadable] = {}
        self._main = ""
        self._depth = 0
        self._cuts = 0  # how often a recursive call has met a summary that was still in progress
        self._incomplete: list[tuple[Function, object]] = []
        self._setters_run: set[Function] = set()
        self._pending: deque[Function] = deque()
        # What may run although no call of it is seen, and so may hold a collective's partner.
        self._imports: list[tuple[Import, bool]] = []
        self._callbacks: list[Function] = []
        self._reached: set[Class] = set()
        self._averages = functools.cache(lambda path: bool(_AVERAGES.search(self.modules[path].text)))

    @property
    def doubts(self) -> Doubts:
        return self.suspects.doubts

    def scan(self, paths: Iterable[str]) -> list[Divergence]:
        """All of each file, as the main script, and whatever it calls."""
        for path in paths:
            module, self._main = self.module(path), path
            self.suspects.doubts = Doubts()
            if module.variables is None or "__main__" in module.text:
                events = self._run_module(module, "__main__")
                if any(event.sure and event.is_gated for event in events):
                    self._look_for_partners()
                self.suspects.confirm(events, self.world.exact)
            self._pending += module.definitions
            while self._pending:
                self._examine(self._pending.popleft())
        return list(self.suspects.divergences(self._shards))

    def module(self, path: str) -> Module:
        if path not in self.modules:
            module = self.modules[path] = Module(path, self.project.qualified(path))
            if not os.path.isdir(path):
                module.stamp = stamp(path)
                if isinstance(found := read(path), Unreadable):
                    self.unreadable[path] = found
                else:
                    module.text, module.tree = found
                    module.lines = module.text.split("\n")
        return self.modules[path]

    def globals_of(self, module: Module) -> dict[str, Value]:
        if module.variables is None:
            module.events = self._run_module(module, "")
        return module.variables or {}

    def frame_around(self, module: Module, closure: tuple[dict[str, Value], ...]) -> Frame:
        """For what stands beside a definition: its bases, decorators and annotations."""
        return Frame(self, module, None, closure)

    def evaluate(self, frame: Frame, node: ast.expr) -> Value:
        return expressions.evaluate(frame, node)

    def define(
        self, frame: Frame, node: ast.FunctionDef | ast.AsyncFunctionDef, owner: Class | None
    ) -> Function:
        function = Function(node, frame.module, frame.scopes, owner)
        frame.definitions.append(function)
        return function

    def reach(self, kind: Class) -> None:
        """A framework may call any method of an object that it is given."""
        if kind not in self._reached:
            self._reached.add(kind)
            self._pending += kind.methods.values()
            self._callbacks += [method for name, method in kind.methods.items() if name == "__del__"]

    def hand_over(self, value: Value) -> None:
        """Whoever is given a function may call it."""
        for thing in value.things:
            if isinstance(thing, Function) and not thing.summaries:
                self._pending.append(thing)
            if isinstance(thing, Function | Bound):
                self._callbacks.append(thing.function if isinstance(thing, Bound) else thing)

    def note_import(self, frame: Frame, found: Import) -> None:
        self._imports.append((found, frame.gate is not None))

    def averages_gradients(self, module: Module) -> bool:
        """Whether a backward pass here is likely to be that of a wrapped model."""
        return self._averages(module.path) or self._averages(self._main)

    def context_events(self, manager: Value) -> tuple[Event, ...]:
        """Of `__enter__` and `__exit__` together, since ranks often meet in one and the other."""
        events: list[Event] = []
        for thing in (thing for thing in manager.things if isinstance(thing, Instance)):
            for name in ("__enter__", "__exit__"):
                if method := self.attributes.method(thing, name):
                    events += self.summary_of(method.function, {}).events
        return self.suspects.pair_off(events, report=False)

    def summary_for(self, function: Function, arguments: Arguments) -> Summary:
        """Interpreted anew only for arguments that could change what it does."""
        general = self.summary_of(function, {})
        minds_constants = general.events or general.result.variation or general.effects.reads_environment
        if not (minds_constants or any(_tells(value, general) for value in arguments.all)):
            return general
        given = arguments.bound_to(function)
        telling = {name: value for name, value in given.items() if _tells(value, general)}
        return self.summary_of(function, telling) if telling else general

    def summary_of(self, function: Function, given: dict[str, Value]) -> Summary:
        key = tuple((name, _without_trail(value)) for name, value in given.items())
        if summary := function.summaries.get(key):
            self._cuts += summary is _IN_PROGRESS
            return summary
        if self._depth >= _MAX_DEPTH or len(function.summaries) >= _MAX_SUMMARIES:
            return function.summaries.get((), _IN_PROGRESS)
        function.summaries[key], cuts = _IN_PROGRESS, self._cuts
        summary = function.summaries[key] = self.interpret(function, given)
        if self._cuts > cuts:
            self._incomplete.append((function, key))
        return summary

    def run_for_what_it_sets(self, method: Function) -> None:
        """It may well call the method that asks, whose summary is not ready. Such summaries are not kept."""
        if method not in self._setters_run and () not in method.summaries:
            self._setters_run.add(method)
            first, cuts = len(self._incomplete), self._cuts
            self.summary_of(method, {})
            for function, key in self._incomplete[first:]:
                function.summaries.pop(key, None)
            self._incomplete[first:], self._cuts = [], cuts

    def interpret(self, function: Function, given: dict[str, Value]) -> Summary:
        frame, node = Frame(self, function.module, function, function.closure), function.node
        around = self.frame_around(function.module, function.closure)
        for parameter in parameters(function):
            if not (value := given.get(parameter.arg)):
                things = self.attributes.annotated(around, parameter.annotation)
                value = Value(things) if things else UNKNOWN
            frame.variables[parameter.arg] = value
        if (owner := function.owner) and frame.variables and not function.has_decorator("staticmethod"):
            receiver = owner if function.has_decorator("classmethod") else Instance(owner)
            frame.variables[next(iter(frame.variables))] = Value((receiver,))
        body = [ast.copy_location(ast.Return(node.body), node)] if isinstance(node, ast.Lambda) else node.body
        self._run(frame, body)
        if frame.captured:
            frame.captured.update(frame.variables)
        if not given:
            self._pending += frame.definitions
        result = frame.result()
        if not (result.things or result.variation or result.marks & ~SETTLED):
            things = self.attributes.annotated(around, getattr(node, "returns", None))
            result = Value(things) if things else result
        events = () if frame.has_own_world else self.suspects.pair_off(frame.events, function.owner)
        if frame.is_deferred or isinstance(node, ast.AsyncFunctionDef):  # its body may never run
            events = tuple(event._replace(sure=False) for event in events)
        return Summary(events, result, frame.effects, frame.always_exits)

    def _look_for_partners(self) -> None:
        """In the top levels of the project's modules, and in functions such as exit handlers."""
        while self._imports or self._callbacks:
            if self._callbacks:
                events = self.summary_of(self._callbacks.pop(), {}).events
                self.doubts.note_leftovers(event for event in events if event.gate and not event.hunch)
                continue
            found, is_gated = self._imports.pop()
            for thing in self.attributes.resolve(Value((found,))).things:
                if isinstance(thing, Module):
                    self.globals_of(thing)
                    self.doubts.note_leftovers(e for e in thing.events if is_gated or e.gate)

    def _examine(self, function: Function) -> None:
        if function.decorated is None or () not in function.summaries:
            self.summary_of(function, {})
            if decorated(self, function) is not UNKNOWN:  # its decorator may be the gate
                frame = self.frame_around(function.module, function.closure)
                call = ast.copy_location(ast.Call(ast.Name(function.name), [], []), function.node)
                calls.call_thing(frame, function, Arguments(call, [], {"**": UNKNOWN}), False)
                self.suspects.pair_off(frame.events)

    def _run_module(self, module: Module, name: str) -> tuple[Event, ...]:
        frame = Frame(self, module, None, ())
        module.variables, module.definitions = frame.variables, frame.definitions
        frame.variables["__name__"] = constant(name)
        if "global " in module.text or "nonlocal " in module.text:
            module.rebound = set(re.findall(r"\w+", " ".join(_REBINDS.findall(module.text))))
        self._run(frame, module.tree.body if module.tree else [])
        module.variables = frame.variables
        return self.suspects.pair_off(frame.events) if not frame.has_own_world else ()

    def _run(self, frame: Frame, body: Iterable[ast.stmt]) -> None:
        self._depth += 1
        try:
            with Guard("the scan", unless=RecursionError) as guard:  # the rest is still worth scanning
                statements.run(frame, list(body))
            problem = guard.note
        except RecursionError:
            problem = "it is nested too deeply"
        finally:
            self._depth -= 1
        if problem:
            self.doubts.has_guessed = True
            self.unreadable.setdefault(frame.module.path, Unreadable(1, problem))

    def _shards(self, gate: Gate) -> bool:
        """Whether the gate is JAX's, in a program that makes a mesh near it."""
        near = [self.modules[site.file] for site in (gate.site, *gate.why.trail)]
        if "jax" not in near[1].text:
            return False
        for module in near:
            if _SHARDS.search(module.text):
                return True
            for value in list(self.globals_of(module).values()) if len(near) < _MAX_FOLLOWED else ():
                homes = (getattr(thing, "module", thing) for thing in self.attributes.resolve(value).things)
                near += [home for home in homes if isinstance(home, Module) and home not in near]
        return False


def _without_trail(value: Value) -> Value:
    return value._replace(variation=value.variation._replace(trail=())) if value.variation else value


def _tells(value: Value, general: Summary) -> bool:
    if value.variation or value.marks & ~(SETTLED | WORLD_SIZE):
        return True
    if value.things:
        is_library_object = any(name.endswith("()") for name in value.library_names)
        return general.effects.uses_arguments and (is_library_object or isinstance(value.things[0], Function))
    return value.constant is not ANY and bool(
        any(not event.hunch for event in general.events)
        or general.result.variation
        or general.effects.reads_environment
    )
