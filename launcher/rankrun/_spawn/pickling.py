"""Packs a function for the ranks.

A script written for `xmp.spawn` is imported again by each rank, so that its top level takes effect there.
Where that cannot work, as in a notebook or without a `__main__` guard, the function travels by value.
"""

import ast
import contextlib
import dis
import functools
import inspect
import io
import json
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import current_process
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import cloudpickle

from rankrun_preflight.guard import Guard

# A stand-in script from which the checks can tell what a function uses. Its file may hold much else.

_MAX_PARTS = 500


def outline(fn: object) -> str:
    """An import for each module that it reaches through the user's own code, and that code as comments."""
    modules: set[str] = set()
    texts: list[str] = []
    seen: set[int] = set()
    queue = [fn]
    while queue and len(seen) < _MAX_PARTS:
        part = queue.pop(0)
        if id(part) in seen:
            continue
        seen.add(id(part))
        module = part if inspect.ismodule(part) else sys.modules.get(getattr(part, "__module__", None) or "")
        if isinstance(part, functools.partial):
            queue.append(part.func)
        elif module and _is_installed(module):
            modules.add(module.__name__)
            if inspect.isfunction(part) and hasattr(part, "__wrapped__"):  # a library's decorator
                queue.append(part.__wrapped__)
        elif inspect.isfunction(part):
            code = part.__code__
            modules.update(names_in(code, "IMPORT_NAME"))
            texts += [_source(part), *code.co_names, *map(repr, names_in(code, "LOAD_CONST"))]
            queue += [part.__globals__.get(name) for name in names_in(code, "LOAD_GLOBAL")]
            queue += _cells(part)
        elif inspect.isclass(part) or inspect.ismodule(part):
            queue += [*vars(part).values(), *getattr(part, "__bases__", ())]
        elif callable(part):
            queue.append(type(part.__self__) if inspect.ismethod(part) else type(part))
    comments = [f"# {ascii(line)[1:-1]}".replace("\\'", "'") for text in texts for line in text.splitlines()]
    if "torch_xla" in sys.modules and "'xla'" in texts:  # imported for its device alone
        modules.add("torch_xla")
    imports = [f"import {name}" for name in sorted(modules) if all(map(str.isidentifier, name.split(".")))]
    return "\n".join([*imports, "pass", *comments])


def names_in(code: CodeType, operation: str) -> Iterator[Any]:
    """The operands of one kind of instruction, in nested functions too."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == operation)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant, operation)


def _is_installed(module: ModuleType) -> bool:
    top, file = module.__name__.partition(".")[0], getattr(module, "__file__", None) or ""
    return top != "__main__" and (top in sys.stdlib_module_names or top == "rankrun" or "-packages/" in file)


def _source(function: Any) -> str:
    with Guard("the reading of a function's source"):  # it may have been typed at a prompt
        return inspect.getsource(function)
    return ""


def _cells(function: Any) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet filled
            yield cell.cell_contents


def pack(fn: Callable[..., Any], args: tuple[Any, ...], folder: Path) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    setup: dict[str, Any] = {"sys_path": [os.path.abspath(entry) for entry in sys.path], "sys_argv": sys.argv}
    setup["authkey"] = current_process().authkey.hex()  # for a manager's proxies
    main = sys.modules["__main__"]
    call = _by_reference((fn, args)) if _can_be_imported_again(main) else None
    if call and main.__spec__ and not main.__spec__.name.endswith("__main__"):
        setup["init_main_from_name"] = main.__spec__.name
    elif call and not main.__spec__:
        setup["init_main_from_path"] = os.path.abspath(main.__file__ or "")
    else:
        try:
            call = _by_value((fn, args))
        except Exception as error:
            raise TypeError(
                f"fn, its arguments or a global that it uses cannot be pickled: {error}"
            ) from error
    (folder / "setup").write_text(json.dumps(setup))
    (folder / "call").write_bytes(call or b"")
    (folder / "outline.py").write_text(outline(fn), "utf-8")
    if any(map(_is_shared_tensor, args)):
        sys.stderr.write("rankrun: each rank gets a copy of a shared tensor; return what it writes there\n")


def _is_shared_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor) and value.is_shared()


def _by_reference(call: object) -> bytes | None:
    with Guard("pickling by reference"):  # as it does for a lambda
        return pickle.dumps(call) + pickle.dumps({})
    return None


def _by_value(call: object) -> bytes:
    """With the file names and a notebook's cells, which tracebacks need and cloudpickle leaves out."""
    cells: dict[str, object] = {}

    def reduce_code(code: CodeType) -> Any:
        name = code.co_filename
        if not os.path.isfile(name) and (lines := linecache.getlines(name)):
            cells[name] = (0, None, lines, name)
        return marshal.loads, (marshal.dumps(code),)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            return reduce_code(value) if isinstance(value, CodeType) else super().reducer_override(value)

    Pickler(packed := io.BytesIO()).dump(call)
    return packed.getvalue() + pickle.dumps(cells)


def _can_be_imported_again(main: ModuleType) -> bool:
    """Whether we were called under the script's guard, and its functions need nothing that is made there."""
    try:
        tree = ast.parse(Path(main.__file__ or "").read_bytes())
    except (AttributeError, OSError, SyntaxError, ValueError):
        return False
    guards = [node for node in tree.body if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)]
    lines = [frame.f_lineno for frame in _module_frames() if frame.f_locals is vars(main)]
    if not lines or not any(guard.lineno <= lines[-1] <= (guard.end_lineno or 0) for guard in guards):
        return False
    rest = [node for node in tree.body if node not in guards]
    statements = (node for node in rest if not isinstance(node, ast.FunctionDef | ast.ClassDef))
    calls = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Call))
    if any(ast.unparse(call.func).endswith("spawn") for call in calls):
        return False
    made_under_guard = set(_bound_names(guards)) - set(_bound_names(rest))
    own = [value for value in vars(main).values() if getattr(value, "__module__", None) == "__main__"]
    needed = {getattr(value, "__name__", "") for value in own}
    for function in filter(inspect.isfunction, own):
        needed.update(names_in(function.__code__, "LOAD_GLOBAL"))
    return made_under_guard.isdisjoint(needed)


def _module_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "<module>":
            yield frame
        frame = frame.f_back


def _bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        else:
            yield from _bound_names(ast.iter_child_nodes(node))
