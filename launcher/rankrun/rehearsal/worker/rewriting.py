"""Compiles the user's code, and the trainers' own loops, so that loops can be cut short and handlers seen."""

import ast
import builtins
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any

from rankrun.inrank.call_sites import OWN, kind_of
from rankrun.rehearsal.worker import handlers, loops
from rankrun.rehearsal.worker.imports import spec_from_others

_LOOP, _CAUGHT = "__rehearsed_loop__", "__rehearsed_handler__"
# Installed libraries whose loops drive a job's steps.
_DRIVERS = [
    "transformers.trainer",
    "trl.trainer",
    "lightning.pytorch.loops",
    "pytorch_lightning.loops",
    "composer.trainer",
    "megatron.training",
    "torchtitan.train",
    "torchtitan.trainer",
]
# These read a function's bytecode, or trace it once.
_COMPILES = re.compile(r"jit|kernel|vectorize|script")


def install() -> None:
    setattr(builtins, _LOOP, loops.Loop)
    setattr(builtins, _CAUGHT, handlers.note_caught)
    # Python's own finders are classes. Those that packages have put before them stay first.
    first_own = next(place for place, finder in enumerate(sys.meta_path) if isinstance(finder, type))
    sys.meta_path.insert(first_own, _Finder())


def also_rewrite(package: str) -> None:
    _DRIVERS.append(package)


def compiled(tree: ast.Module, path: str) -> CodeType:
    return compile(ast.fix_missing_locations(_Rewriter(path).visit(tree)), path, "exec", dont_inherit=True)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, path: str) -> None:
        self._path = path

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_compiled = any(_COMPILES.search(ast.unparse(decorator)) for decorator in node.decorator_list)
        return node if is_compiled else self.generic_visit(node)

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.body[-1], ast.Raise):
            noting = ast.Expr(ast.Call(ast.Name(_CAUGHT, ast.Load()), [], []))
            node.body.insert(0, ast.copy_location(noting, node))
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if _yields(node):
            return node
        match node.iter:
            case ast.Call(func=ast.Name(id="enumerate"), args=[inner, *_]) if not isinstance(
                inner, ast.Starred
            ):
                node.iter.args[0] = self._loop(node, inner)  # which has a length, where enumerate has none
            case _:
                node.iter = self._loop(node, node.iter)
        return node

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        self.generic_visit(node)
        if _yields(node):
            return [node]
        name = f"__rehearsed_loop_{node.lineno}__"
        begin = ast.Assign([ast.Name(name, ast.Store())], self._loop(node, ast.Constant(...)))
        goes_on = ast.Call(ast.Attribute(ast.Name(name, ast.Load()), "goes_on", ast.Load()), [], [])
        node.test = ast.copy_location(ast.BoolOp(ast.And(), [goes_on, node.test]), node.test)
        end = ast.Assign([ast.Name(name, ast.Store())], ast.Constant(None))
        return [ast.copy_location(begin, node), node, ast.copy_location(end, node)]

    def _loop(self, node: ast.For | ast.While, over: ast.expr) -> ast.expr:
        may_leave = any(isinstance(inner, ast.Break | ast.Return) for inner in ast.walk(node))
        facts = [over, ast.Constant(f"{self._path}:{node.lineno}"), ast.Constant(may_leave)]
        call = ast.Call(ast.Name(_LOOP, ast.Load()), facts, [])
        return ast.copy_location(call, over if hasattr(over, "lineno") else node)


def _yields(node: ast.AST) -> bool:
    """Such a loop feeds another, which is the one to cut: data that ran out early would change the job."""
    inner = (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.FunctionDef))
    return isinstance(node, ast.Yield | ast.YieldFrom) or any(map(_yields, inner))


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Never from the cache of bytecode, nor into it."""
        return compiled(ast.parse(self.get_data(self.path), self.path), self.path)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        spec = spec_from_others(self, name, path)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            drives = any(f"{name}.".startswith(f"{driver}.") for driver in _DRIVERS)
            if drives or (kind_of(spec.origin) == OWN and not name.startswith("rankrun")):
                spec.loader = _Loader(name, spec.origin)
        return spec
