"""Pickles a function for the ranks, and describes it to the checks.

A script written for `xmp.spawn` expects each rank to import it again, so that its top-level code runs there.
Where that cannot work, as in a notebook or without a `__main__` guard, the function is pickled by value.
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

from rankrun.inrank.call_sites import package_of
from rankrun_preflight.guard import Guard

_MAX_REFERENTS = 500


def pack(fn: Callable[..., Any], args: tuple[Any, ...], directory: Path) -> None:
    """Writes the files from which the ranks load the call, and the stub script for the checks."""
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    # These are the keys of `multiprocessing.spawn.prepare`.
    setup: dict[str, Any] = {"sys_path": [os.path.abspath(entry) for entry in sys.path], "sys_argv": sys.argv}
    setup["authkey"] = current_process().authkey.hex()  # lets a multiprocessing manager's proxies connect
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
    (directory / "setup").write_text(json.dumps(setup))
    (directory / "call").write_bytes(call or b"")
    (directory / "stub.py").write_text(stub_script([fn]), "utf-8")
    if any(map(_is_shared_tensor, args)):
        sys.stderr.write("rankrun: each rank gets a copy of a shared tensor; return what it writes there\n")


def _is_shared_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor) and value.is_shared()


def _by_reference(call: object) -> bytes | None:
    with Guard("pickling by reference"):  # it fails for a lambda, for example
        return pickle.dumps(call) + pickle.dumps({})
    return None


def _by_value(call: object) -> bytes:
    """Pickles the call, followed by the source of any notebook cells that it uses.

    Tracebacks need that source and the code's file names, both of which cloudpickle leaves out.
    """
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
    """Whether the ranks can get the function by importing the main script.

    `spawn` must be called only under the `__main__` guard, and the script's functions must not use a name
    that is bound only there.
    """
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
        needed.update(_operands(function.__code__, "LOAD_GLOBAL"))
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


def stub_script(functions: Iterable[object]) -> str:
    """Returns a script from which the checks can tell what functions use, since their file may do much else.

    It imports each installed module that the functions reach through the user's own code, and holds the
    text of that code as comments.
    """
    modules, texts = _reachable_from(functions)
    if "torch_xla" in sys.modules and "'xla'" in texts:  # the script imported it only to register the device
        modules.add("torch_xla")
    imports = [f"import {name}" for name in sorted(modules) if all(map(str.isidentifier, name.split(".")))]
    comments = [f"# {ascii(line)[1:-1]}".replace("\\'", "'") for text in texts for line in text.splitlines()]
    return "\n".join([*imports, "pass", *comments])


def _reachable_from(functions: Iterable[object]) -> tuple[set[str], list[str]]:
    """Returns the modules that functions use, and the source, names and constants of the user's code."""
    modules: set[str] = set()
    texts: list[str] = []
    seen: set[int] = set()
    queue = list(functions)
    while queue and len(seen) < _MAX_REFERENTS:
        value = queue.pop(0)
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, functools.partial):
            queue.append(value.func)
        elif (module := _module_of(value)) and _is_installed(module):
            modules.add(module.__name__)
            if inspect.isfunction(value) and hasattr(value, "__wrapped__"):  # a library's decorator
                queue.append(value.__wrapped__)
        elif inspect.isfunction(value):
            code = value.__code__
            modules.update(_operands(code, "IMPORT_NAME"))
            texts += [_source(value), *code.co_names, *map(repr, _operands(code, "LOAD_CONST"))]
            queue += [value.__globals__.get(name) for name in _operands(code, "LOAD_GLOBAL")]
            queue += _closure_values(value)
        elif inspect.isclass(value) or inspect.ismodule(value):
            queue += [*vars(value).values(), *getattr(value, "__bases__", ())]
        elif callable(value):
            queue.append(type(value.__self__) if inspect.ismethod(value) else type(value))
    return modules, texts


def _module_of(value: object) -> ModuleType | None:
    return value if inspect.ismodule(value) else sys.modules.get(getattr(value, "__module__", None) or "")


def _operands(code: CodeType, operation: str) -> Iterator[Any]:
    """Yields the operands of one kind of bytecode instruction, including those in nested functions."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == operation)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _operands(constant, operation)


def _is_installed(module: ModuleType) -> bool:
    top, file = module.__name__.partition(".")[0], getattr(module, "__file__", None) or ""
    if top == "__main__":
        return False
    return top in sys.stdlib_module_names or top == "rankrun" or bool(package_of(file))


def _source(function: Any) -> str:
    with Guard("the reading of a function's source"):  # it may have been typed at a prompt
        return inspect.getsource(function)
    return ""


def _closure_values(function: Any) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable is not bound yet
            yield cell.cell_contents
