"""Interprets a call: of the project's own code, of a library in the table, or of something unknown."""

import ast
import re
from collections.abc import Callable

from rankrun_preflight.scan import arrays, library, names, python
from rankrun_preflight.scan.arguments import Arguments
from rankrun_preflight.scan.decorators import decorated
from rankrun_preflight.scan.events import HIDDEN, Event
from rankrun_preflight.scan.frame import Frame
from rankrun_preflight.scan.syntax import last_name, place_of
from rankrun_preflight.scan.things import Bound, Class, Function, Instance, Thing, Undecorated
from rankrun_preflight.scan.values import (
    AGREED,
    ANY,
    ARRAYS,
    COMPILED,
    COMPUTED,
    GROUP,
    RAGGED,
    SETTLED,
    UNKNOWN,
    Value,
    either,
)

_AGREES = re.compile(r"broadcast|bcast|reduce|gather|(?<!a)(?<!no_)sync|(global|dist)_(mean|sum|max|min)")
_EVALUATIONS = ("evaluate", "predict", "validate", "test")
_AGREED = Value(marks=AGREED | SETTLED)


def call(frame: Frame, node: ast.Call, evaluate: Callable[[Frame, ast.expr], Value]) -> Value:
    receiver = UNKNOWN
    if isinstance(node.func, ast.Attribute):
        receiver = evaluate(frame, node.func.value)
        callee = read_attribute(frame, node.func, receiver, is_called=True)
    else:
        callee = evaluate(frame, node.func)
    positional = [evaluate(frame, each) for each in node.args]
    named = {each.arg or "**": evaluate(frame, each.value) for each in node.keywords}
    if not frame.lanes:
        return UNKNOWN
    arguments, count = Arguments(node, positional, named), len(frame.events)
    if callee.marks & COMPILED:
        return arrays.run_compiled(frame, callee, arguments)
    results = [call_thing(frame, thing, arguments, len(callee.things) == 1) for thing in callee.things]
    result = results[0] if results else _call_unknown(frame, arguments)
    for other in results[1:]:
        result = either(result, other)
    for value in arguments.all:
        frame.program.hand_over(value)
        if value.things and not isinstance(next(iter(callee.things), ""), Function | Bound):
            frame.lose_sight()  # a library may call it, or iterate over it
    if receiver is not UNKNOWN and not (result.things or result.lanes):
        result = python.call_method(frame, receiver, arguments) or result
    exchanges = any(
        e.kind not in (HIDDEN, "barrier") or e.label in _EVALUATIONS for e in frame.events[count:]
    )
    # A reduction to one rank leaves the others as they were.
    is_named_so = _AGREES.search(last_name(node)) and "torch.distributed.reduce" not in callee.things
    if is_named_so:
        _agree_in_place(frame, node)
    # A function that also broadcasts may well return the rank, as one that sets the job up does.
    is_agreed = (exchanges and is_named_so) if result.lanes else (exchanges or is_named_so)
    return _agreed(result) if is_agreed else result


def read_attribute(frame: Frame, node: ast.Attribute, owner: Value, is_called: bool = False) -> Value:
    name, value = node.attr, frame.variables.get(place_of(node) or ".")
    if value is None:
        value = frame.program.attributes.read(frame, owner, name, node)
        if value.things and not is_called:
            value = names.as_listed(frame, value, node)
        if owner.variation and name == ("shape" if owner.marks & RAGGED else "data"):
            return Value(variation=owner.variation, marks=owner.marks & RAGGED)
        if owner.marks & (COMPUTED | AGREED) and not value.things:
            return Value(marks=owner.marks & (COMPUTED | AGREED))
    return value if is_called else names.guessed(frame, value, "?.", name, node)


def call_thing(frame: Frame, thing: Thing, arguments: Arguments, sure: bool) -> Value:
    method = frame.program.attributes.method
    match thing:
        case "rankrun.flags.gated" if arguments.positional[1:]:
            _enter_gated(frame, arguments.positional[1], arguments.node)
        case str():
            return library.call(frame, thing, arguments, sure)
        case Instance():
            found = method(thing, "__call__") or method(thing, "forward")
            return call_thing(frame, found, arguments, False) if found else _call_unknown(frame, arguments)
        case Class():
            if found := method(Instance(thing), "__init__"):
                call_thing(frame, found, arguments, sure)
            frame.program.reach(thing)
            return Value((Instance(thing),))
        case Bound(function, receiver):
            return _call_named(frame, function, arguments.after(Value((receiver,))), sure)
        case Function():
            return _call_named(frame, thing, arguments, sure)
        case Undecorated(function):
            return _call_body(frame, function, arguments, sure)
    return UNKNOWN


def _enter_gated(frame: Frame, make_context: Value, node: ast.Call) -> None:
    def enter() -> None:
        for thing in make_context.things:
            manager = call_thing(frame, thing, Arguments(node, [], {}), False)
            frame.emit(frame.program.context_events(manager), node)

    frame.fork(frame.program.world.value("is-first", frame.site(node), False), node, enter, lambda: None)


def _call_named(frame: Frame, function: Function, arguments: Arguments, sure: bool) -> Value:
    if frame.program.knowledge.has_own and frame.program.knowledge.is_own(function.qualified):
        return library.call(frame, function.qualified, arguments, sure)
    wrapper = decorated(frame.program, function)
    if wrapper.marks & COMPILED:
        return arrays.run_compiled(frame, wrapper, arguments)
    if wrapper.variation:
        frame.fork(
            wrapper, function.node, lambda: _call_body(frame, function, arguments, False), lambda: UNKNOWN
        )
        return UNKNOWN
    if wrapper.things and isinstance(wrapper.things[0], Function):
        return _call_body(frame, wrapper.things[0], arguments, sure)
    # A decorator that is not understood may do anything with it.
    return _call_body(frame, function, arguments, sure and not function.has_unknown_decorator)


def _call_body(frame: Frame, function: Function, arguments: Arguments, sure: bool) -> Value:
    summary, node = frame.program.summary_for(function, arguments), arguments.node
    frame.take_in(summary, node, sure)
    return names.guessed(frame, summary.result, "?.", function.name, node)


def _call_unknown(frame: Frame, arguments: Arguments) -> Value:
    node, name = arguments.node, last_name(arguments.node)
    if isinstance(node.func, ast.Attribute):
        if name == "backward" and frame.program.averages_gradients(frame.module):
            frame.emit([Event(HIDDEN, name, ())], node)
        return library.call(frame, f"?.{name}", arguments, False)
    if frame.function and name in frame.variables:
        frame.emit([Event(HIDDEN, name, (), hunch=(frame.function, name))], node)
    frame.effects.uses_arguments = True
    frame.lose_sight()
    return names.guessed(frame, UNKNOWN, "?.", name, node)


def _agree_in_place(frame: Frame, node: ast.Call) -> None:
    given = (*node.args, *(each.value for each in node.keywords))
    for part in (part for argument in given for part in getattr(argument, "elts", [argument])):
        while isinstance(part, ast.Subscript) or (isinstance(part, ast.Attribute) and part.attr == "data"):
            part = part.value
        value = frame.variables.get(place := place_of(part), UNKNOWN)
        is_a_setting = value.things or value.marks & GROUP or "rank" in place or value.constant is not ANY
        if place and not is_a_setting:
            frame.variables[place] = _AGREED


def _agreed(result: Value) -> Value:
    """What has been through a collective is the same everywhere."""
    if result.marks & GROUP:
        return result
    if result.items:
        return Value(items=tuple(each if each.lanes or each.things else _AGREED for each in result.items))
    return Value(result.things, marks=result.marks & ARRAYS | _AGREED.marks)
