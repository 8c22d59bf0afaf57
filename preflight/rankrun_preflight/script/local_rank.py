"""Finds a script that relies on its launcher for the option --local_rank.

DeepSpeed's launcher and torch.distributed.launch pass that option. torchrun and rankrun set only LOCAL_RANK.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rankrun_preflight.findings import Location
from rankrun_preflight.script.sources import parse

SPELLINGS = ("--local_rank", "--local-rank")
# The functions that return parsed arguments, by their usual names.
_PARSES = re.compile(r"pars(?!.*dataclass)|(\b|_)(args|arguments|opts?|options)$")
# Hugging Face's TrainingArguments and its subclasses replace the value with LOCAL_RANK's.
_CORRECTS = re.compile(r"(Arguments|Config)$")
_VARIABLE = re.compile(r"LOCAL_RANK|SLURM_LOCALID|get_(node_)?local_rank")


@dataclass(frozen=True)
class LocalRankOption:
    """`default` is the value that the script gets without the option, as source text."""

    spelling: str
    default: str
    declared: Location
    used: Location


def find_local_rank_option(texts: Mapping[str, str]) -> LocalRankOption | None:
    """Returns None unless these sources, by path, use the option's value and never get it another way."""
    if not any(spelling in text for text in texts.values() for spelling in SPELLINGS):
        return None
    try:
        trees = {
            path: parse(text, path) for path, text in texts.items() if re.search("local.rank|pars", text)
        }
        return _find(trees)
    except (SyntaxError, ValueError, RecursionError):  # the ranks' Python may be newer than this one
        return None


def _find(trees: Mapping[str, ast.Module]) -> LocalRankOption | None:
    for path, tree in trees.items():
        for call in _calls(tree, "add_argument"):
            spellings = [text for word in call.args if (text := _text(word)) in SPELLINGS]
            named = {keyword.arg: keyword.value for keyword in call.keywords}
            default = ast.unparse(named.get("default", ast.Constant(None)))
            # A default that is computed may come from the environment.
            if not spellings or not re.fullmatch(r"None|'?-?[0-9]+'?", default):
                continue
            if used := _first_use(trees, _text(named.get("dest")) or "local_rank"):
                return LocalRankOption(spellings[0], default, Location(path, call.lineno), used)
    return None


def _first_use(trees: Mapping[str, ast.Module], attribute: str) -> Location | None:
    namespaces = {name for tree in trees.values() for name in _namespaces(tree)} or {"args"}
    if any(_overwrites(tree, attribute) for tree in trees.values()):
        return None
    uses = [
        (Location(path, node.lineno), parents)
        for path, tree in trees.items()
        for node, parents in _walk(tree, ())
        if isinstance(node, ast.Attribute) and node.attr == attribute
        if ast.unparse(node.value) in namespaces and not _is_harmless(parents)
    ]
    # deepspeed.initialize corrects the namespace that it is given, so only the lines above it count.
    for path, tree in trees.items():
        for call in _calls(tree, "initialize"):
            given = [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "args")]
            if namespaces.intersection(map(ast.unparse, given)):
                uses = [
                    (where, parents)
                    for where, parents in uses
                    if where.file == path and where.line < call.lineno and _is_in_scope(call, parents)
                ]
    return uses[0][0] if uses else None


def _overwrites(tree: ast.Module, attribute: str) -> bool:
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name, ast.Store()) if name == attribute:
                if ast.unparse(owner) != "self":
                    return True
            case ast.Subscript(ast.Call(ast.Name("vars")), key, ast.Store()) if _text(key) == attribute:
                return True
    return any(
        attribute in (*map(_text, call.args), *(keyword.arg for keyword in call.keywords))
        for call in _calls(tree, "setattr", "set_defaults", "update")
    )


def _namespaces(tree: ast.Module) -> Iterator[str]:
    """The names that hold parsed arguments."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name) | ast.Tuple([ast.Name(name), *_])], ast.Call(function)):
                if _PARSES.search(_last_name(function)):
                    yield name


def _is_harmless(parents: tuple[ast.AST, ...]) -> bool:
    """Whether the value is only a fallback for LOCAL_RANK, or goes to something that corrects it."""
    statement = next(node for node in reversed(parents) if isinstance(node, ast.stmt))
    conditions = [node.test for node in parents if isinstance(node, ast.If)]
    holders = {
        ast.unparse(node.targets[0])
        for node in ast.walk(parents[0])
        if isinstance(node, ast.Assign) and _VARIABLE.search(ast.unparse(node.value))
    }
    # The statement may assign such a name, choose by one, or be a function's last resort.
    related: list[ast.AST] = [statement, *conditions]
    if isinstance(statement, ast.Return):
        related += [node for node in parents if isinstance(node, ast.FunctionDef)][-1:]
    choices = [*conditions, *(node for node in parents if isinstance(node, ast.IfExp | ast.BoolOp))]
    choices += statement.targets[:1] if isinstance(statement, ast.Assign) else []
    if any(_VARIABLE.search(ast.unparse(node)) for node in related):
        return True
    if any(ast.unparse(part) in holders for node in choices for part in ast.walk(node)):
        return True
    match parents[-2:]:
        case (ast.Call(function), ast.keyword("local_rank")):
            return bool(_CORRECTS.search(_last_name(function)))
    return False


def _is_in_scope(call: ast.Call, parents: tuple[ast.AST, ...]) -> bool:
    """Whether the call is in the function, or else the module, that is the innermost of these parents."""
    scope = next(node for node in reversed(parents) if isinstance(node, ast.FunctionDef | ast.Module))
    return call in ast.walk(scope)


def _walk(node: ast.AST, parents: tuple[ast.AST, ...]) -> Iterator[tuple[ast.AST, tuple[ast.AST, ...]]]:
    """Each node with its parents, outermost first, in the order of the source."""
    yield node, parents
    for child in ast.iter_child_nodes(node):
        yield from _walk(child, (*parents, node))


def _calls(tree: ast.Module, *names: str) -> Iterator[ast.Call]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Call) and _last_name(node.func) in names)


def _last_name(function: ast.expr) -> str:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def _text(node: ast.expr | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
