"""Resolves imports and attributes: of modules, of classes and their instances, and of libraries."""

import ast
import functools
import os
import re
from typing import TYPE_CHECKING

from rankrun_preflight.scan.frame import Frame
from rankrun_preflight.scan.syntax import assigned_in, last_name
from rankrun_preflight.scan.things import Bound, Class, Function, Import, Instance, Module, Thing
from rankrun_preflight.scan.values import FALSE, OBJECT, UNKNOWN, Value, blend, either

if TYPE_CHECKING:
    from rankrun_preflight.scan.program import Program

# Being one of these says nothing of an object.
_PLAIN = (
    "typing.",
    "abc.",
    "collections.",
    "torch.Tensor",
    "torch.nn.Module",
    "enum.",
    "argparse.",
    "contextlib.",
)
_PLAIN_TYPES = frozenset("int float str bool bytes list dict tuple set Any".split())
_MAX_NAME = 120
_MAX_SETTERS = _MAX_OVERRIDES = 4


class Attributes:
    def __init__(self, program: "Program") -> None:
        self._program = program
        self._overrides = functools.cache(self._find_overrides)
        self._imports: dict[Import, Value] = {}

    def resolve(self, value: Value) -> Value:
        if Import not in map(type, value.things):
            return value
        first, *others = (self._imported(t) if type(t) is Import else Value((t,)) for t in value.things)
        for other in others:
            first = either(first, other)
        return first

    def read(self, frame: Frame, owner: Value, name: str, node: ast.AST) -> Value:
        found = UNKNOWN
        for thing in owner.things:
            value = UNKNOWN
            if isinstance(thing, str):
                value = Value((f"{thing}.{name}",)) if len(thing) < _MAX_NAME else UNKNOWN
            elif isinstance(thing, Module):
                value = self.of_module(thing, name)
            elif isinstance(thing, Instance | Class):
                value = self._of_object(frame, thing, name, node)
            if value is not UNKNOWN:
                found = value if found is UNKNOWN else either(found, value)
        return found

    def of_module(self, module: Module, name: str, with_submodules: bool = True) -> Value:
        value = self._program.globals_of(module).get(name)
        if value is not None and (value := self.resolve(value)) is not UNKNOWN:
            return value.from_outside()
        folder = module.path.removesuffix("/__init__.py")
        is_package = not folder.endswith(".py")
        if with_submodules and is_package and (path := self._program.project.find(folder, name)):
            return Value((self._program.module(path),))
        for star in module.starred:
            value = self._imported(star._replace(parts=(*star.parts, name)))
            if value is not UNKNOWN and not value.library_names:
                return value
        return UNKNOWN

    def method(self, receiver: Instance | Class, name: str) -> Bound | None:
        kind = receiver.of if isinstance(receiver, Instance) else receiver
        found = (each.methods.get(name) for each in self.lineage(kind) if isinstance(each, Class))
        return next((Bound(function, receiver) for function in found if function), None)

    def lineage(self, kind: Class) -> tuple[Class | str, ...]:
        if kind.lineage is None:
            kind.lineage = (kind,)  # in case it is its own ancestor
            frame = self._program.frame_around(kind.module, kind.closure)
            named = (base.value if isinstance(base, ast.Subscript) else base for base in kind.node.bases)
            bases = [thing for base in named for thing in self._program.evaluate(frame, base).things]
            lines = (
                self.lineage(b) if isinstance(b, Class) else (b,) for b in bases if isinstance(b, Class | str)
            )
            kind.lineage = tuple(dict.fromkeys([kind, *(each for line in lines for each in line)]))
        return kind.lineage

    def annotated(self, frame: Frame, node: ast.expr | None) -> tuple[Thing, ...]:
        """The instance that an annotation promises."""
        if node is None or (isinstance(node, ast.Name) and node.id in _PLAIN_TYPES):
            return ()
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
            node = ast.Name(node.value)
        if isinstance(node, ast.BinOp):
            return self.annotated(frame, node.left) or self.annotated(frame, node.right)
        if isinstance(node, ast.Subscript):
            return self.annotated(frame, node.slice) if last_name(node.value) == "Optional" else ()
        if not isinstance(node, ast.Name | ast.Attribute):
            return ()
        things = self._program.evaluate(frame, node).things
        outside = (f"{t}()" for t in things if isinstance(t, str) and _is_a_library_class(t))
        return (*(Instance(thing) for thing in things if isinstance(thing, Class)), *outside)

    def store(self, frame: Frame, name: str, value: Value) -> None:
        """Only what an attribute refers to, and that it differs by rank, outlive the method that sets it."""
        if not (frame.function and (owner := frame.function.owner)):
            return
        if frame.gate and frame.is_gated and value.constant is True:
            value = blend(value, frame.lanes, FALSE, ~frame.lanes, frame.gate.why)
        if value.things or value.variation or value.marks & ~OBJECT.marks:
            value = value.from_outside()
            known = owner.stored.get(name)
            owner.stored[name] = value if known is None else either(known, value)

    def _of_object(self, frame: Frame, receiver: Instance | Class, name: str, node: ast.AST) -> Value:
        if bound := self.method(receiver, name):
            function = bound.function
            if function.has_decorator("property", "cached_property"):
                summary = self._program.summary_of(function, {})
                frame.emit(summary.events, node, sure=False)
                return summary.result.from_outside()
            if function.has_decorator("abstractmethod") and (overrides := self._overrides(function)):
                return Value(overrides)
            is_plain = isinstance(receiver, Class) and not function.has_decorator("classmethod")
            return Value((function if is_plain or function.has_decorator("staticmethod") else bound,))
        lineage = self.lineage(receiver.of if isinstance(receiver, Instance) else receiver)
        for each in lineage:
            if isinstance(each, Class) and (value := self._stored(each, name) or self._declared(each, name)):
                return value
        libraries = (each for each in lineage if isinstance(each, str) and _is_a_library_class(each))
        return Value((f"{base}().{name}",)) if (base := next(libraries, None)) else UNKNOWN

    def _stored(self, kind: Class, name: str) -> Value | None:
        setters = self._setters(kind).get(name, [])
        for setter in setters[:_MAX_SETTERS]:
            self._program.run_for_what_it_sets(setter)
        if (value := kind.stored.get(name)) is None:
            return (self._declared(kind, name) or UNKNOWN) if setters else None
        if value.variation and value.variation.kind == "data":  # another method may have reduced it since
            return UNKNOWN
        return value.loosened() if setters[1:] else value

    def _declared(self, kind: Class, name: str) -> Value | None:
        for member in kind.node.body:
            if isinstance(member, ast.AnnAssign) and getattr(member.target, "id", "") == name:
                things = self.annotated(
                    self._program.frame_around(kind.module, kind.closure), member.annotation
                )
                return Value(things) if things else UNKNOWN
        return None

    def _find_overrides(self, abstract: Function) -> tuple[Bound, ...]:
        """In the subclasses that stand in its own folder."""
        if not (base := abstract.owner):
            return ()
        derives, found = re.compile(rf"^class \w+\([^)]*\b{base.node.name}\b", re.MULTILINE), []
        for path in self._program.project.siblings_with(abstract.module.path, derives):
            values = self._program.globals_of(self._program.module(path)).values()
            for kind in [thing for value in values for thing in value.things if isinstance(thing, Class)]:
                if kind is not base and abstract.name in kind.methods and base in self.lineage(kind):
                    found.append(Bound(kind.methods[abstract.name], Instance(kind)))
        return tuple(found[:_MAX_OVERRIDES])

    def _setters(self, kind: Class) -> dict[str, list[Function]]:
        if kind.setters is None:
            kind.setters = {}
            for method in kind.methods.values():
                for place in set(assigned_in(getattr(method.node, "body", []))):
                    if place.startswith("self."):
                        kind.setters.setdefault(place[len("self.") :], []).append(method)
        return kind.setters

    def _imported(self, found: Import) -> Value:
        if found not in self._imports:
            self._imports[found] = UNKNOWN  # in case modules import it from each other
            self._imports[found] = self._follow(found)
        return self._imports[found]

    def _follow(self, found: Import) -> Value:
        program, parts = self._program, found.parts
        if found.level:
            path: str | None = os.path.normpath(os.path.join(found.importer.path, *[os.pardir] * found.level))
            path = program.project.find(*os.path.split(path or "")) or path
        elif path := program.project.top_package(parts[0], found.importer.path):
            parts = parts[1:]
        if path is None or (path == found.importer.path and not found.level and not parts):
            return Value((".".join(found.parts),))
        for index, part in enumerate(parts, 1):
            folder, is_last = path.removesuffix("/__init__.py"), index == len(parts)
            inner = None if folder.endswith(".py") else program.project.find(folder, part)
            # A package's own name for something comes before its file of that name.
            if inner is None or (is_last and path != found.importer.path):
                value = self.of_module(program.module(path), part) if is_last else UNKNOWN
                is_foreign = value is UNKNOWN and not path.endswith(".py") and not found.level
                return Value((".".join(found.parts),)) if is_foreign else value
            path = inner
        return Value((program.module(path),))


def _is_a_library_class(name: str) -> bool:
    return "." in name and not name.startswith(_PLAIN)
