"""Tells from a traced program what kind it is, before anything is compiled."""

import inspect
import math
import os
import sys
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rankrun.rehearsal.worker.jax.arrays import MOST_KNOWN_ELEMENTS, Array
from rankrun.rehearsal.worker.jax.internals import core, jax

_PRODUCTS = {"dot_general", "conv_general_dilated", "ragged_dot_general", "pallas_call"}
# What JAX's own functions trace to, which a script calls eagerly.
_MOST_EQUATIONS_OF_AN_OPERATION = 100


@dataclass
class Traits:
    primitives: Counter[str]
    title: str = ""  # where JAX's name for it would not tell the user
    most_elements: int = 0
    differentiates: bool = False
    has_imaginary_constants: bool = False
    is_eager: bool = False  # one of JAX's own functions, called outside any of the script's
    is_step: bool = False

    @property
    def is_small(self) -> bool:
        return self.most_elements <= MOST_KNOWN_ELEMENTS

    @property
    def is_a_model(self) -> bool:
        is_long = self.primitives.total() > _MOST_EQUATIONS_OF_AN_OPERATION
        return not _PRODUCTS.isdisjoint(self.primitives) or (is_long and not self.is_eager)

    @property
    def calls_back(self) -> bool:
        return any("callback" in name or name == "debug_print" for name in self.primitives)

    @property
    def has_kernels(self) -> bool:
        return "pallas_call" in self.primitives


def traits_of(closed: Any, donated: Sequence[bool]) -> Traits:
    traits = Traits(Counter())
    _node_facts(closed, traits, set())
    source = closed.jaxpr.debug_info.func_filename or ""
    if source.endswith("/pmap.py"):
        traits.title = _mapped_function()
    elif not source or source.startswith(f"{jax.__path__[0]}/"):
        traits.is_eager = not (traits.has_kernels or traits.differentiates)
    elif closed.jaxpr.debug_info.func_name == "<lambda>":
        traits.title = f"the lambda at {os.path.basename(source)}:{closed.jaxpr.debug_info.func_lineno}"
    taken, given = _weights(closed.in_avals), _weights(closed.out_avals)
    renews_state = bool(given) and 2 * _elements(taken & given) >= _elements(given)
    updates_in_place = any(isinstance(aval, jax.ref.AbstractRef) for aval in closed.in_avals)
    traits.is_step = not traits.is_eager and (
        (traits.differentiates and (renews_state or updates_in_place))
        or (renews_state and any(donated) and traits.is_a_model)
    )
    return traits


def _mapped_function() -> str:
    """pmap hides it in a function of its own."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename.endswith("/pmap.py") and "infer_params" in frame.f_locals:
            hidden = inspect.getclosurevars(frame.f_locals["infer_params"]).nonlocals
            if "wrapped_fun" in hidden:
                return str(hidden["wrapped_fun"].debug_info.func_name)
    return "pmap"


def _weights(avals: Sequence[Any]) -> Counter[tuple[int, ...]]:
    arrays = (aval for aval in avals if isinstance(aval, core.ShapedArray))
    return Counter(aval.shape for aval in arrays if jax.numpy.issubdtype(aval.dtype, jax.numpy.inexact))


def _elements(shapes: Counter[tuple[int, ...]]) -> int:
    return sum(math.prod(shape) * count for shape, count in shapes.items())


def _node_facts(program: Any, traits: Traits, seen: set[int]) -> None:
    jaxpr = getattr(program, "jaxpr", program)
    if id(jaxpr) in seen:
        return
    seen.add(id(jaxpr))
    constants = list(getattr(program, "consts", ()))
    variables = [*jaxpr.constvars, *jaxpr.invars]
    for equation in jaxpr.eqns:
        traits.primitives[equation.primitive.name] += 1
        traits.differentiates = traits.differentiates or "transpose(" in str(equation.source_info.name_stack)
        variables += equation.outvars
        constants += [each.val for each in equation.invars if isinstance(each, core.Literal)]
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple) else (parameter,):
                if isinstance(getattr(inner, "jaxpr", inner), core.Jaxpr):
                    _node_facts(inner, traits, seen)
    sizes = (math.prod(getattr(variable.aval, "shape", ())) for variable in variables)
    traits.most_elements = max(traits.most_elements, max(sizes, default=0))
    for constant in constants:
        data = getattr(constant, "_base_array", constant)
        traits.has_imaginary_constants |= isinstance(data, Array) and data.contents.is_imaginary
