"""A call's arguments, and the parameters that they go to."""

import ast
from typing import NamedTuple

from rankrun_preflight.scan.things import Function
from rankrun_preflight.scan.values import UNKNOWN, Value, constant


class Arguments(NamedTuple):
    node: ast.Call
    positional: list[Value]
    named: dict[str, Value]

    @property
    def all(self) -> list[Value]:
        return [*self.positional, *self.named.values()]

    @property
    def first(self) -> Value:
        return self.positional[0] if self.positional else next(iter(self.named.values()), UNKNOWN)

    def after(self, receiver: Value) -> "Arguments":
        return self._replace(positional=[receiver, *self.positional])

    def bound_to(self, function: Function) -> dict[str, Value]:
        """By parameter, with the defaults that are constants."""
        spec = function.node.args
        names = [each.arg for each in (*spec.posonlyargs, *spec.args)]
        stars = [index for index, each in enumerate(self.node.args) if isinstance(each, ast.Starred)]
        known = (
            self.positional[: stars[0] + len(self.positional) - len(self.node.args)]
            if stars
            else self.positional
        )
        bound = {}
        if not stars and "**" not in self.named:
            defaults = [*zip(reversed(names), reversed(spec.defaults), strict=False)]
            defaults += [
                (each.arg, d) for each, d in zip(spec.kwonlyargs, spec.kw_defaults, strict=True) if d
            ]
            bound = {name: constant(node.value) for name, node in defaults if isinstance(node, ast.Constant)}
        bound.update(zip(names, known, strict=False))
        bound.update(
            {each.arg: self.named[each.arg] for each in parameters(function) if each.arg in self.named}
        )
        return bound


def parameters(function: Function) -> list[ast.arg]:
    spec = function.node.args
    return [*spec.posonlyargs, *spec.args, *spec.kwonlyargs, *filter(None, (spec.vararg, spec.kwarg))]
