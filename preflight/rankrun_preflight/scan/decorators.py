"""What a decorated function's name stands for."""

import ast
from typing import TYPE_CHECKING

from rankrun_preflight.scan import arrays
from rankrun_preflight.scan.arguments import parameters
from rankrun_preflight.scan.syntax import last_name
from rankrun_preflight.scan.things import TRANSPARENT, Function, Undecorated
from rankrun_preflight.scan.values import COMPILED, UNKNOWN, Value

if TYPE_CHECKING:
    from rankrun_preflight.scan.program import Program


def decorated(program: "Program", function: Function) -> Value:
    """A wrapper, a compiled function, or with a variation, the test of which ranks run it."""
    if function.decorated is None:
        function.decorated = UNKNOWN
        for node in reversed(getattr(function.node, "decorator_list", ())):
            if last_name(node) not in TRANSPARENT:
                function.decorated = _apply(program, function, node) or function.decorated
    return function.decorated


def _apply(program: "Program", function: Function, node: ast.expr) -> Value | None:
    frame = program.frame_around(function.module, function.closure)
    decorator = program.evaluate(frame, node)
    named = program.evaluate(frame, node.func) if isinstance(node, ast.Call) else decorator
    for name in named.library_names:
        if (role := program.knowledge.look_up("roles", name)) == "first-rank-only":
            return program.world.value("is-first", frame.site(node), False)
        if role == "compiles" and not decorator.marks:
            decorator = arrays.compiled(name, {}, ())
    if decorator.marks & COMPILED:
        return decorator._replace(things=(function,))
    maker = next(iter(decorator.things), None)
    return _wrapper(program, function, maker) if isinstance(maker, Function) and parameters(maker) else None


def _wrapper(program: "Program", function: Function, maker: Function) -> Value | None:
    inner = function.decorated if function.decorated and function.decorated.things else None
    given = {parameters(maker)[0].arg: inner or Value((Undecorated(function),))}
    wrapper = program.interpret(maker, given).result
    if not isinstance(made := next(iter(wrapper.things), None), Function):
        return None
    outer, own = program.summary_of(made, {}), function.summaries.get(())
    # A wrapper that is not seen to call the function may still do so.
    return wrapper if own and (outer.events or not own.events) else None
