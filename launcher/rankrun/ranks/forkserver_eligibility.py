"""Reasons for a cold start that the launcher can see by itself. Each function returns one, or nothing."""

import ast
import os
import re
import shutil
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib import machinery

from rankrun.core.plan import Command, Plan
from rankrun.runtimes.stale_variables import scrubbed
from rankrun_preflight.script.sources import parse
from rankrun_preflight.userfiles import stamp

# Read when a connection is made.
_OF_THE_NETWORK = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "no_grpc_proxy")


def about_the_plan(plan: Plan) -> str:
    command, preloaded = plan.command, plan.environment.get("LD_PRELOAD", "")
    reasons = {
        "--cold-start is set": plan.supervision.cold_start,
        "this is not Linux": sys.platform != "linux",
        "no rank is started": plan.preflight.only,
        "the command is not a Python script": command.kind == "program" or not command.target,
        "each rank is bound to its own CPUs": bool(plan.cpus),
        "the rank inherits PMI_FD": bool(plan.inherited_descriptors),
        "each rank sees its own GPU": plan.virtual_local_rank,
        "each rank has its own arguments": command.argv(0) != command.argv(1),
        "LD_PRELOAD is set": any("malloc" not in name for name in re.findall(r"[^\s:]+", preloaded)),
    }
    reason = next((reason for reason, holds in reasons.items() if holds), "")
    return reason or _about_the_interpreter(command.python, plan.environment.get("PATH"))


def settled_at_import(environment: Mapping[str, str]) -> dict[str, str]:
    """All but the variables that native code is known not to read on import, which a fork may get later."""
    rest = scrubbed(environment).items()
    return {name: value for name, value in rest if not name.startswith(("RANKRUN_", *_OF_THE_NETWORK))}


def about_the_variables(rank: Mapping[str, str], forkserver: Mapping[str, str], read: Collection[str]) -> str:
    if differing := settled_at_import(rank).items() ^ forkserver.items():
        return f"a rank has its own {min(differing)[0]}"
    missed = sorted(name for name in read if name in rank and name not in forkserver)
    return f"the imports read {missed[0]}" if missed else ""


def about_the_files(
    stamps: Mapping[str, str], folder: str, found: Collection[str], missing: Collection[str]
) -> str:
    """The template imports without the script's `folder`, which comes first on a rank's path."""
    if changed := [path for path, then in stamps.items() if stamp(path) != then]:
        return f"{changed[0]} has changed"
    endings = machinery.all_suffixes()
    try:
        for entry in os.listdir(folder):
            name, path = entry.partition(".")[0], os.path.join(folder, entry)
            if name not in found and name not in missing:
                continue
            is_package = entry == name and any(os.path.isfile(f"{path}/__init__{end}") for end in endings)
            is_namespace = entry == name and name in missing and os.path.isdir(path)
            if entry[len(name) :] in endings or entry.endswith(".so") or is_package or is_namespace:
                return f"{path} takes the place of a module"
    except OSError as error:
        return f"cannot list {folder}: {error.strerror}"
    return ""


def _about_the_interpreter(python: str, search_path: str | None) -> str:
    path = os.path.realpath(shutil.which(python, path=search_path) or python)
    try:
        with open(path, "rb") as file:
            is_plain = file.read(4) == b"\x7fELF" and os.path.basename(path).startswith("python")
    except OSError:
        is_plain = False
    return "" if is_plain else f"{python} is not a plain interpreter"


# The imports that a script makes before it does anything else, as far as they are safe to make for it.

_FRAMEWORKS = ("torch", "jax")
# Known neither to read a rank's variables nor to open a device on import. Of the first, only the names.
_PACKAGES = frozenset("jax jax.experimental torch torch.utils tqdm".split())
_TREES = tuple(
    f"{name}."
    for name in """
    jax.distributed jax.experimental.multihost_utils jax.experimental.mesh_utils jax.lax jax.nn jax.numpy
    jax.random jax.sharding jax.tree_util numpy torch._dynamo torch.amp torch.autograd torch.backends
    torch.cuda torch.distributed torch.distributions torch.func torch.multiprocessing torch.nn torch.optim
    torch.profiler torch.utils.checkpoint torch.utils.data tqdm.auto tqdm.tqdm tqdm.trange yaml
    """.split()
)
_STANDARD = sys.stdlib_module_names - set(
    "antigravity curses idlelib readline rlcompleter this tkinter turtle turtledemo".split()
)
_LARGEST_SOURCE = 1 << 20


@dataclass
class LeadingImports:
    """Each statement is a module and the names taken from it. `stamps` are of the files that say so."""

    statements: list[tuple[str, ...]] = field(default_factory=list)
    stamps: dict[str, str] = field(default_factory=dict)


def leading_imports(command: Command, folder: str) -> LeadingImports:
    """Empty unless they include a framework. `folder` is the first entry of the script's `sys.path`."""
    reader = _Reader(folder)
    if command.kind == "script":
        reader.read(command.target or "")
    elif command.kind == "module" and reader.enter(name := command.target or ""):
        reader.enter(f"{name}.__main__")
    statements = reader.found.statements
    while statements and statements[-1][0].partition(".")[0] not in _FRAMEWORKS:
        statements.pop()
    return reader.found


class _Reader:
    """Each method returns whether it met nothing but imports that are safe."""

    def __init__(self, folder: str) -> None:
        self.found = LeadingImports()
        self._folder = folder

    def read(self, path: str) -> bool:
        if path in self.found.stamps:
            return True
        try:
            if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST_SOURCE:  # a pipe is read once
                return False
            self.found.stamps[path] = stamp(path)
            with open(path, "rb") as file:
                tree = parse(file.read(), path)
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            return False
        return all(map(self._follow, tree.body))

    def enter(self, module: str) -> bool:
        """For one of the job's own modules, after the packages that it is in."""
        path = self._folder
        for part in module.split("."):
            path = os.path.join(path, part)
            package = os.path.join(path, "__init__.py")
            if not self.read(package if os.path.isfile(package) else f"{path}.py"):
                return False
        return True

    def _follow(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(ast.Constant(str())):
                return True
            case ast.Import(aliases):
                return all(self._import(alias.name, ()) for alias in aliases)
            case ast.ImportFrom(str(module), aliases, 0):
                return self._import(module, tuple(alias.name for alias in aliases))
        return False

    def _import(self, module: str, names: tuple[str, ...]) -> bool:
        top = module.partition(".")[0]
        if any(os.path.isfile(os.path.join(self._folder, top + end)) for end in (".py", "/__init__.py")):
            return self.enter(module) and not names  # a name may be a module that we have not read
        if top == "rankrun":  # it changes nothing, and is left to the script
            return True
        if not (module + "".join(names)).isascii() or not (top in _STANDARD or _is_known(module)):
            return False
        is_known = top in _STANDARD or all(n[0].isupper() or _is_known(f"{module}.{n}") for n in names)
        self.found.statements.append((module, *names) if is_known else (module,))
        return is_known


def _is_known(module: str) -> bool:
    return module in _PACKAGES or f"{module}.".startswith(_TREES)
