"""Packs a function for the ranks.

A script written for `xmp.spawn` is imported again by each rank, so that its top level takes effect there.
Where that cannot work, as in a notebook or without a `__main__` guard, the function travels by value.
"""

import ast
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
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import cloudpickle


def pack(fn: Callable[..., Any], args: tuple[Any, ...], folder: Path) -> str:
    """Returns a source file from which the checks can tell the function's framework."""
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    setup: dict[str, Any] = {"sys_path": [os.path.abspath(entry) for entry in sys.path], "sys_argv": sys.argv}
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
    return _source_of(fn, folder)


def _by_reference(call: object) -> bytes | None:
    try:
        return pickle.dumps(call) + pickle.dumps({})
    except Exception:  # such as a lambda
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
    lines = [frame.f_lineno for frame in _stack() if frame.f_locals is vars(main)]
    if not lines or not any(guard.lineno <= lines[-1] <= (guard.end_lineno or 0) for guard in guards):
        return False
    rest = [node for node in tree.body if node not in guards]
    statements = (node for node in rest if not isinstance(node, ast.FunctionDef | ast.ClassDef))
    if any("spawn(" in ast.unparse(node) for node in statements):
        return False
    made_under_guard = set(_bound_names(guards)) - set(_bound_names(rest))
    own = [value for value in vars(main).values() if getattr(value, "__module__", None) == "__main__"]
    needed = {getattr(value, "__name__", "") for value in own}
    for function in filter(inspect.isfunction, own):
        needed.update(_names(function.__code__, "LOAD_GLOBAL"))
    return made_under_guard.isdisjoint(needed)


def _stack() -> Iterator[FrameType]:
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


def _names(code: CodeType, operation: str) -> Iterator[Any]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == operation)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant, operation)


def _source_of(fn: Callable[..., Any], folder: Path) -> str:
    """Its file, or else an outline of it: the modules, names and texts that it uses."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    function = inspect.unwrap(fn if inspect.isroutine(fn) else type(fn).__call__)
    code: CodeType | None = getattr(function, "__code__", None)
    lines = []
    if code and code.co_filename.endswith(".py") and os.path.isfile(code.co_filename):
        return os.path.abspath(code.co_filename)
    if code:
        used = [function.__globals__.get(name) for name in _names(code, "LOAD_GLOBAL")]
        modules = [
            *(module.__name__ for module in used if inspect.ismodule(module)),
            *_names(code, "IMPORT_NAME"),
        ]
        lines = [f"import {name}" for name in modules if name and all(map(str.isidentifier, name.split(".")))]
        lines += [
            ascii(text) for text in (*code.co_names, *_names(code, "LOAD_CONST")) if isinstance(text, str)
        ]
    (folder / "outline.py").write_text("\n".join(lines), "utf-8")
    return str(folder / "outline.py")
