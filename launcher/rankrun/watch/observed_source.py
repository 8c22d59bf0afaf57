"""Adds to the ranks' observations what the source says about them, on the node that has that source."""

import ast
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rankrun.core.observations import Observation
from rankrun.watch.source import SourceCache

_SEEDING = re.compile(r"(^|\.)(manual_seed|set_seed|seed_everything|set_random_seed|PRNGKey|random\.key)$")
_RANK = re.compile(r"rank|proc(ess)?_?(id|index)|is_(main|master|chief|leader|root)", re.IGNORECASE)
# A task's number is the right value for these.
_OF_A_NODE = re.compile(r"node|host|machine|group|task|slurm|mpi|pmi|offset|base|first|start", re.IGNORECASE)
_GETTERS = ("get", "getenv")
_MODULE_METHODS = re.compile(r"forward\w*|\w+_step|\w*loss\w*|encode\w*|decode\w*")


def with_source(
    observations: Sequence[Observation], sources: SourceCache, redact: Callable[[str], str]
) -> tuple[Observation, ...]:
    """Returns each distinct observation once, for all the ranks that have made it."""
    merged: dict[str, tuple[Observation, list[int]]] = {}
    for each in observations:
        merged.setdefault(repr(replace(each, ranks=())), (each, []))[1].extend(each.ranks)
    completed = []
    for each, ranks in merged.values():
        if each.topic == "variable" and not _takes_it_for_its_rank(sources, each.sites["read"], each.subject):
            continue
        sites = {role: site for role, site in {**each.sites, **_likely_causes(each, sources)}.items() if site}
        lines = {site: sources.excerpt(site).text for site in sites.values()}
        completed.append(
            replace(each, ranks=tuple(ranks), value=redact(each.value), sites=sites, lines=lines)
        )
    return tuple(completed)


def _likely_causes(observation: Observation, sources: SourceCache) -> dict[str, str]:
    """The lines that would explain it if replicas turn out to differ."""
    if observation.topic != "replicas":
        return {}
    step, wrapper = observation.sites.get("step", ""), observation.sites.get("wrapper", "")
    causes = {"seed": _seeding_by_rank(sources, step) or _seeding_by_rank(sources, wrapper)}
    if wrapper and any(each.doubt == "bypassed" for each in observation.fingerprints):
        causes["bypass"] = _bypassing_call(sources, wrapper, step)
    return causes


def _calls(sources: SourceCache, site: str) -> Iterator[tuple[ast.Call, str]]:
    """Yields each call in the file of a site, with its own site."""
    if path := site.rpartition(":")[0]:
        yield from (
            (n, f"{path}:{n.lineno}") for n in ast.walk(sources.tree(path)) if isinstance(n, ast.Call)
        )


def _line_of(site: str) -> int:
    return int(site.rpartition(":")[2] or 0)


@functools.lru_cache(maxsize=64)
def _seeding_by_rank(sources: SourceCache, near: str) -> str:
    for call, site in _calls(sources, near):
        by_rank = any(_RANK.search(ast.unparse(each)) for each in call.args)
        if by_rank and _SEEDING.search(ast.unparse(call.func)):
            return site
    return ""


@functools.lru_cache(maxsize=64)
def _bypassing_call(sources: SourceCache, wrapper: str, step: str) -> str:
    """The last call before the step of `.module`, or of the name that the model had before it was wrapped."""
    wrapping = (call for call, site in _calls(sources, wrapper) if site == wrapper and call.args)
    names = {ast.unparse(call.args[0]) for call in wrapping}
    found = []
    for call, site in _calls(sources, step):
        callee = call.func
        if isinstance(callee, ast.Attribute) and _MODULE_METHODS.fullmatch(callee.attr):
            callee = callee.value
        text = ast.unparse(callee)
        if (text.endswith(".module") or text in names) and call.lineno <= _line_of(step):
            found.append(site)
    return max(found, key=_line_of, default="")


def _takes_it_for_its_rank(sources: SourceCache, site: str, variable: str) -> bool:
    """Whether the line gives the variable's value, unchanged and for good, to something named like a rank."""
    line = _line_of(site)
    for scope in ast.walk(sources.tree(site.rpartition(":")[0])):
        if not isinstance(scope, ast.Module | ast.FunctionDef):
            continue
        given = list(_named_values(scope))
        for name, value in given:
            is_here = value.lineno <= line <= (value.end_lineno or line)
            if (
                is_here
                and _RANK.search(name)
                and not _OF_A_NODE.search(name)
                and _is_first_choice(value, variable)
            ):
                return not any(
                    name == other and later.lineno > line and _may_replace(later) for other, later in given
                )
    return False


def _may_replace(value: ast.expr) -> bool:
    """The branch for a job without a scheduler gives a constant."""
    return not isinstance(value, ast.Constant)


def _named_values(scope: ast.Module | ast.FunctionDef) -> Iterator[tuple[str, ast.expr]]:
    """Yields what a scope assigns, passes by keyword or returns, each with its name."""
    nodes: list[ast.AST] = list(scope.body)
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    yield from zip(map(ast.unparse, target.elts), node.value.elts, strict=False)
                else:
                    yield ast.unparse(target), node.value
        elif isinstance(node, ast.keyword) and node.arg:
            yield f"{node.arg}= on line {node.lineno}", node.value
        elif isinstance(node, ast.Return) and node.value and isinstance(scope, ast.FunctionDef):
            yield f"{scope.name}() on line {node.lineno}", node.value
        if not isinstance(node, ast.FunctionDef):
            nodes += ast.iter_child_nodes(node)


def _is_first_choice(value: ast.expr, variable: str) -> bool:
    """A default is read even where it is not used, so only the first choice counts."""
    match value:
        case ast.Call(func=ast.Name(id="int" | "str"), args=[inner]) | ast.Compare(left=inner):
            return _is_first_choice(inner, variable)
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=[key, *_]) if name in _GETTERS:
            return isinstance(key, ast.Constant) and key.value == variable
        case ast.Subscript(slice=ast.Constant(value=key)):
            return key == variable
        case ast.BoolOp(values=[first, *_]) | ast.IfExp(body=first):
            return _is_first_choice(first, variable)
    return False
