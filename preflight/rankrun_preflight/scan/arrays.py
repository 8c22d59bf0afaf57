"""JAX arrays that span the processes. A computation on one is a collective that no name shows."""

import ast

from rankrun_preflight.scan.arguments import Arguments
from rankrun_preflight.scan.events import HIDDEN, Event
from rankrun_preflight.scan.frame import Frame
from rankrun_preflight.scan.syntax import last_name
from rankrun_preflight.scan.things import Function, Thing
from rankrun_preflight.scan.values import (
    ARRAYS,
    COMPILED,
    COMPUTED,
    SETTLED,
    SHARDED,
    SPANNING,
    UNKNOWN,
    Value,
)

_REDUCTIONS = frozenset("sum mean max min all any norm std var dot matmul einsum argmax".split())
_REMARK = ", a computation on a global array"
_SPANNING_OPTIONS = ("axis_name", "in_shardings", "out_shardings")


def call(frame: Frame, name: str, arguments: Arguments) -> Value | None:
    if name == "jax.device_put":
        places = (each for value in arguments.all[1:] for each in value.library_names)
        return Value(marks=SHARDED) if any(each.endswith("NamedSharding()") for each in places) else None
    operand = next((value for value in arguments.all if value.marks & ARRAYS), None)
    return operate(frame, operand, arguments) if operand and name.startswith("jax.numpy.") else None


def operate(frame: Frame, operand: Value, arguments: Arguments) -> Value:
    """A result is mostly a copy on each process, which reduces it by itself."""
    if operand.marks & SHARDED and (name := last_name(arguments.node)) in _REDUCTIONS:
        frame.emit([Event(HIDDEN, name, (), remark=_REMARK)], arguments.node)
    return Value(marks=COMPUTED | SETTLED)


def compiled(name: str, options: dict[str, Value], things: tuple[Thing, ...]) -> Value:
    places_data = any(options[key].constant is not None for key in options.keys() & _SPANNING_OPTIONS)
    spans = places_data or name.endswith(("pjit", "shard_map"))
    return Value(tuple(t for t in things if isinstance(t, Function)), marks=COMPILED | SPANNING * spans)


def run_compiled(frame: Frame, callee: Value, arguments: Arguments) -> Value:
    frame.effects.uses_arguments = True
    if not (callee.marks & SPANNING or any(value.marks & ARRAYS for value in arguments.all)):
        return UNKNOWN
    bodies = [thing.node for thing in callee.things if isinstance(thing, Function)]
    # Work on each element by itself exchanges nothing.
    if not bodies or any(isinstance(n, ast.Call | ast.MatMult) for body in bodies for n in ast.walk(body)):
        frame.emit([Event(HIDDEN, last_name(arguments.node) or "jit", (), remark=_REMARK)], arguments.node)
    return Value(marks=COMPUTED)
