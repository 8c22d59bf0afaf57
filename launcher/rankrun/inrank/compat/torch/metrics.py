"""Notes the name of the metric that a small collective is about. Collectives pair up by order, not by name.

The name is known for Lightning's `log`, and in a loop of the script whose variable is called `key`, `name`
or the like.
"""

import dis
import functools
import re
import sys
from types import CodeType
from typing import Any

from ... import call_sites, observations, stack_sample
from . import groups

_MAX_ELEMENTS = 8
_NAMING_VARIABLES = ("k", "key", "name", "metric", "metric_name", "metric_key", "tag")
# A helper may lie between the loop and the collective.
_USER_FRAMES = 2
# Ranks with different experts or stages may rightly combine figures of different parameters.
_PARAMETER = re.compile(r"(weight|bias)$|(^|\.)\d+\.[a-z]")


def note_if_named(sequence: groups.GroupSequence, tensor: Any) -> None:
    """Call it right after the collective has been recorded."""
    if tensor.numel() > _MAX_ELEMENTS or not (observations.metric_names.is_on and sequence.group):
        return
    with observations.metric_names:
        if found := _find_name():
            call = f"{sequence.name} #{sequence.group.position}"
            observations.note_metric(sequence.world, sequence.members, call, *found)


def _find_name() -> "tuple[str, str] | None":
    frame: Any = sys._getframe(2)
    remaining = _USER_FRAMES
    while frame and remaining:
        code = frame.f_code
        if code in _lightning_code:
            meta = stack_sample.read_variable("self", frame).meta
            return meta.name, _lightning_sites.get((meta.fx, meta.name), "")
        if call_sites.is_user_file(code.co_filename):
            remaining -= 1
            if variable := _naming_variable(code, frame.f_lasti):
                name = stack_sample.read_variable(variable, frame)
                is_a_metric = type(name) is str and not _PARAMETER.search(name)
                return (name, f"{code.co_filename}:{frame.f_lineno}") if is_a_metric else None
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=1024)
def _naming_variable(code: CodeType, offset: int) -> str:
    """The first variable of the innermost loop around an instruction, if it is likely to hold a name."""
    instructions, variable = list(dis.get_instructions(code)), ""
    for index, each in enumerate(instructions):
        if each.opname == "FOR_ITER" and each.offset < offset < each.argval:
            stored = next(later.argval for later in instructions[index:] if later.opname.startswith("STORE"))
            variable = stored[0] if isinstance(stored, tuple) else stored
    return variable if variable in _NAMING_VARIABLES else ""


_lightning_code: "set[CodeType]" = set()
_lightning_sites: "dict[tuple[str, str], str]" = {}


def adapt_lightning(result: Any) -> None:
    """Learns which functions reduce a logged value, and which line has logged it."""
    metric = result._ResultMetric
    _lightning_code.update((metric.update.__code__, metric.compute.__code__))
    initialize = metric.__init__

    @functools.wraps(initialize)
    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        initialize(self, *arguments, **options)
        with observations.metric_names:
            _lightning_sites[self.meta.fx, self.meta.name] = observations.caller()

    metric.__init__ = __init__
