"""The launcher's side of the warm start: it decides whether the ranks can be forked, and runs the forkserver.

The forkserver (inrank/forkserver.py) imports the framework once, and each rank is a fork of it. If a fork
could behave differently from a new process, the ranks start cold instead: each as a new process.
"""

import ast
import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import machinery

from rankrun.core.child_output import ErrorPipe
from rankrun.core.interpreter import argv_for
from rankrun.core.membership import slurm_step_variables
from rankrun.core.plan import Command, Plan
from rankrun.core.report import new_hash_seed
from rankrun.inrank.forkserver import LONGEST_MESSAGE
from rankrun.runtimes.environment import path_with_hook, script_directory, without_rank_variables
from rankrun_preflight.guard import debug, guard_and_report
from rankrun_preflight.hardware import raise_soft_limits
from rankrun_preflight.script import parse
from rankrun_preflight.userfiles import stamp

# This environment variable tells a rank how it was started: "warm", or "cold: " and the reason.
START_VARIABLE = "RANKRUN_START"
# A first import from a network file system can take minutes.
_IMPORT_SECONDS = 300
_FORK_SECONDS = 5
_EXIT_SECONDS = 1
_PR_SET_CHILD_SUBREAPER = 36

Stdio = tuple[int | None, int | None, int | None]


@dataclass(frozen=True)
class Forked:
    """A forked reaper, which is the launcher's child. `descriptors` maps our file descriptors to its own."""

    pid: int
    descriptors: Mapping[int, int]


class Forkserver:
    """The launcher's handle on the forkserver. Whatever goes wrong here, the job starts cold instead.

    `cold_reason` says why nothing can be forked, if so. In a job of one node the forkserver starts at once,
    and the job must then use its `hash_seed`. It preloads `imports`, or else the script's leading ones.
    """

    def __init__(self, plan: Plan, imports: "LeadingImports | None" = None) -> None:
        self._plan = plan
        self._imports = LeadingImports()
        self.cold_reason = self._fault = ""
        self._environment: dict[str, str] = {}
        self.hash_seed: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._started = asyncio.Event()
        self._loading: asyncio.Task[None] | None = None
        self._preloaded: dict[str, list[str]] = {}
        self._has_printed = False
        with self._guard():
            self.cold_reason = _check_plan(plan)
            if not self.cold_reason:
                self._imports = imports or leading_imports(plan.command, script_directory(plan))
                self.cold_reason = (
                    "" if self._imports.statements else "the script does not begin with torch or JAX"
                )
        if self.cold_reason:
            self._started.set()
        elif plan.rendezvous.nnodes == 1:
            self.start(new_hash_seed())

    def start(self, hash_seed: int | None) -> None:
        """Starts the forkserver, or restarts it with another hash seed, since a fork inherits the seed."""
        chosen = self._plan.environment.get("PYTHONHASHSEED")
        if self.cold_reason or (self._process and (chosen or hash_seed == self.hash_seed)):
            return
        self._kill()
        plan, self.hash_seed = self._plan, hash_seed
        with self._guard():
            environment = {**plan.environment, "PYTHONPATH": path_with_hook(plan)}
            self._environment = _fixed_at_import(environment, plan)
            if hash_seed is not None and not chosen:
                self._environment["PYTHONHASHSEED"] = str(hash_seed)
            self._process = self._spawn()
        self._started.set()

    async def started(self) -> None:
        await self._started.wait()

    async def ready(self) -> None:
        """Returns when it can fork, or is known to be unable to."""
        await self.started()
        while not (self.cold_reason or self._preloaded):
            self._loading = self._loading or asyncio.create_task(self._load())
            await asyncio.wait([self._loading])

    def why_cold(self, environments: Sequence[Mapping[str, str]]) -> str:
        """Why ranks with these environment variables must start cold, or an empty string."""
        cold_reason = ""
        with self._guard():
            cold_reason = self._why_cold(environments)
        cold_reason = cold_reason or self.cold_reason
        debug(f"the ranks start cold: {cold_reason}" if cold_reason else "the ranks start warm")
        return cold_reason

    def take_fault(self) -> str:
        """Returns, once, the fault of ours or the death of the forkserver that prevented the warm start."""
        fault, self._fault = self._fault, ""
        return fault

    def _why_cold(self, environments: Sequence[Mapping[str, str]]) -> str:
        if self.cold_reason or not self._preloaded:
            return self.cold_reason or "the forkserver is not ready"
        if self._has_printed:  # under torchrun, each rank would print it
            return "the imports print something"
        for environment in environments:
            read = self._preloaded["variables"]
            if cold_reason := _check_environment(environment, self._environment, read, self._plan):
                return cold_reason
            if ("RANKRUN_HOOK" in environment) != self._plan.supervision.watch:
                return "the ranks cannot be watched"
        directory = script_directory(self._plan)
        return _check_files(
            self._imports.stamps, directory, self._preloaded["found"], self._preloaded["missing"]
        )

    def fork(
        self,
        reaper: Sequence[str],
        directory: str,
        descriptors: Sequence[int],
        children: Sequence[tuple[Sequence[str], Mapping[str, str], Stdio]],
    ) -> Forked | None:
        """Forks a reaper with these children, or returns None if they must start cold.

        Each child's command is either that of the ranks, or one from `argv_for`.
        """
        if self._preloaded and not self.cold_reason:
            with self._guard():
                return self._fork(reaper, directory, descriptors, children)
        return None

    def _fork(
        self,
        reaper: Sequence[str],
        directory: str,
        descriptors: Sequence[int],
        children: Sequence[tuple[Sequence[str], Mapping[str, str], Stdio]],
    ) -> Forked | None:
        requests = [({"argv": reaper, "directory": directory, "children": len(children)}, [*descriptors, 2])]
        for argv, environment, stdio in children:
            own = {name: value for name, value in environment.items() if name not in self._environment}
            distinct = list({number for number in stdio if number is not None})
            request: dict[str, object] = {
                "helper": argv[2:] if argv[1] == "-c" else [],
                "variables": {**own, START_VARIABLE: "warm"},
                "streams": [None if number is None else distinct.index(number) for number in stdio],
            }
            requests.append((request, distinct))
        try:
            with _adopting_orphans():
                for request, numbers in requests:
                    socket.send_fds(self._channel, [json.dumps(request).encode()], numbers)
                pid = json.loads(self._channel.recv(LONGEST_MESSAGE))["pid"]
                theirs = json.loads(self._channel.recv(LONGEST_MESSAGE))["descriptors"]
            ours = [number for _, numbers in requests for number in numbers]
            return Forked(pid, dict(zip(ours, theirs, strict=True)))
        except (OSError, ValueError, KeyError) as error:
            self._give_up("the forkserver could not fork", error)
            return None

    def retire_unless_restarts(self) -> None:
        if not self._plan.may_restart:
            self.close()

    def close(self) -> None:
        self._end("the forkserver has ended")

    def _end(self, cold_reason: str) -> None:
        self.cold_reason = self.cold_reason or cold_reason
        self._started.set()
        self._kill()

    def _guard(self) -> contextlib.AbstractContextManager[None]:
        return guard_and_report("the warm start", self._on_fault)

    def _on_fault(self, fault: str) -> None:
        self._fault = fault
        self._end(fault)

    def _give_up(self, cold_reason: str, error: Exception) -> None:
        debug(f"{cold_reason}: {error!r}")
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._fault = self._output.describe_death(self._process.wait(_EXIT_SECONDS))
        self._end(cold_reason)

    def _kill(self) -> None:
        if self._process:
            self._stop_listening()
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)  # also whatever its imports have started
            with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck on a dead mount
                self._process.wait(_FORK_SECONDS)
            self._channel.close()
            self._output.close()
        if self._loading:
            self._loading.cancel()
        self._process, self._loading, self._preloaded = None, None, {}

    def _spawn(self) -> subprocess.Popen[bytes]:
        command = self._plan.command
        raise_soft_limits()  # the launcher may not have done so yet
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.settimeout(_FORK_SECONDS)
        self._output = ErrorPipe("the forkserver")
        sink = self._output.sink
        watch = "watched" if self._plan.supervision.watch else "unwatched"
        config = " ".join([watch, *map(",".join, self._imports.statements)])
        words = (str(theirs.fileno()), config, *command.argv(0))
        try:
            return subprocess.Popen(
                argv_for(command.python, "rankrun.ranks.forkserver_main", *words),
                env=self._environment,
                stdout=sink,
                stderr=sink,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        finally:
            theirs.close()
            os.close(sink)

    async def _load(self) -> None:
        with self._guard():
            await self._await_imports()

    async def _await_imports(self) -> None:
        answered = asyncio.Event()
        asyncio.get_running_loop().add_reader(self._channel.fileno(), answered.set)
        self._output.listen()
        try:
            await asyncio.wait_for(answered.wait(), _IMPORT_SECONDS)
            self._stop_listening()
            self._output.read()
            self._has_printed = not self._output.is_empty
            answer = self._channel.recv(LONGEST_MESSAGE)
            if answer.startswith(b"!"):
                return self._end(answer[1:].decode(errors="replace"))
            self._preloaded = json.loads(answer)
        except (OSError, ValueError, asyncio.TimeoutError) as error:
            self._give_up("the forkserver did not finish its imports", error)

    def _stop_listening(self) -> None:
        if self._loading:
            self._loading.get_loop().remove_reader(self._channel.fileno())


class SharedForkserver(Forkserver):
    """A forkserver that outlives its job, and serves later ones that run the same command.

    It `has_failed` if ranks started cold although their plan allowed a warm start.
    """

    has_failed = False

    def why_cold(self, environments: Sequence[Mapping[str, str]]) -> str:
        cold_reason = super().why_cold(environments)
        self.has_failed = bool(cold_reason) and not _check_plan(self._plan)
        return cold_reason

    def suits(self, plan: Plan) -> bool:
        """Whether a new forkserver for this plan would do no better."""
        if self._process and self._process.poll() is not None:  # it was killed
            return False
        return _start_conditions(plan) == _start_conditions(self._plan)

    def close(self) -> None:
        if not self._preloaded:  # the wait for its imports cannot move to another job's event loop
            self.discard()

    def discard(self) -> None:
        super().close()


def _start_conditions(plan: Plan) -> object:
    return (
        plan.command.argv(0),
        _fixed_at_import(plan.environment, plan),
        plan.supervision.watch,
        _check_plan(plan),
    )


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Makes the launcher a subreaper for a moment, so that the orphaned reaper becomes its child."""
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0):
        raise OSError("this kernel has no subreapers")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0), 0, 0, 0)


# Eligibility: each `_check_` function returns a reason to start cold, or an empty string.

# These are read only when a connection is made.
_NETWORK_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "no_grpc_proxy")


def _check_plan(plan: Plan) -> str:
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
    return reason or _check_interpreter(command.python, plan.environment.get("PATH"))


def _fixed_at_import(environment: Mapping[str, str], plan: Plan) -> dict[str, str]:
    """The environment variables that must already be right when the framework is imported.

    That is all of them, except those that native code is known not to read on import, which a fork can get
    later.
    """
    rest = without_rank_variables(environment).items()
    later: tuple[str, ...] = ("RANKRUN_", *_NETWORK_VARIABLES)
    if plan.rendezvous.working_nodes:  # these change when a spare takes over
        later += tuple(slurm_step_variables((), 0))
    return {name: value for name, value in rest if not name.startswith(later)}


def _check_environment(
    rank: Mapping[str, str], forkserver: Mapping[str, str], read: Collection[str], plan: Plan
) -> str:
    """Compares a rank's environment with the forkserver's, given the names that the imports `read`."""
    if differing := _fixed_at_import(rank, plan).items() ^ forkserver.items():
        return f"a rank has its own {min(differing)[0]}"
    missed = sorted(name for name in read if name in rank and name not in forkserver)
    return f"the imports read {missed[0]}" if missed else ""


def _check_files(
    stamps: Mapping[str, str], directory: str, found: Collection[str], missing: Collection[str]
) -> str:
    """Looks for a changed script, and for a file beside it that would shadow a preloaded module.

    The forkserver imports without the script's `directory`, which comes first in a rank's `sys.path`.
    """
    if changed := [path for path, old_stamp in stamps.items() if stamp(path) != old_stamp]:
        return f"{changed[0]} has changed"
    endings = machinery.all_suffixes()
    try:
        for entry in os.listdir(directory):
            name, path = entry.partition(".")[0], os.path.join(directory, entry)
            if name not in found and name not in missing:
                continue
            is_package = entry == name and any(os.path.isfile(f"{path}/__init__{end}") for end in endings)
            is_namespace = entry == name and name in missing and os.path.isdir(path)
            if entry[len(name) :] in endings or entry.endswith(".so") or is_package or is_namespace:
                return f"{path} shadows a module"
    except OSError as error:
        return f"cannot list {directory}: {error.strerror}"
    return ""


def _check_interpreter(python: str, search_path: str | None) -> str:
    path = os.path.realpath(shutil.which(python, path=search_path) or python)
    try:
        with open(path, "rb") as file:
            is_plain = file.read(4) == b"\x7fELF" and os.path.basename(path).startswith("python")
    except OSError:
        is_plain = False
    return "" if is_plain else f"{python} is not a plain interpreter"


# Leading imports: those that a script makes before anything else, as far as they are safe to preload.

_FRAMEWORKS = ("torch", "jax")
# These are known neither to read a rank's environment variables nor to open a device on import. The packages
# are safe with all their submodules.
_SAFE_MODULES = frozenset("jax jax.experimental torch torch.utils tqdm".split())
_SAFE_PACKAGES = tuple(
    f"{name}."
    for name in """
    jax.distributed jax.experimental.multihost_utils jax.experimental.mesh_utils jax.lax jax.nn jax.numpy
    jax.random jax.sharding jax.tree_util numpy torch._dynamo torch.amp torch.autograd torch.backends
    torch.cuda torch.distributed torch.distributions torch.func torch.multiprocessing torch.nn torch.optim
    torch.profiler torch.utils.checkpoint torch.utils.data tqdm.auto tqdm.tqdm tqdm.trange yaml
    """.split()
)
_SAFE_STANDARD_MODULES = sys.stdlib_module_names - set(
    "antigravity curses idlelib readline rlcompleter this tkinter turtle turtledemo".split()
)
_LARGEST_SOURCE = 1 << 20


@dataclass
class LeadingImports:
    """The imports to preload. Each statement is a module, followed by the names imported from it.

    `stamps` holds the state of each source file that was read, to detect an edit before a restart.
    """

    statements: list[tuple[str, ...]] = field(default_factory=list)
    stamps: dict[str, str] = field(default_factory=dict)


def leading_imports(command: Command, directory: str) -> LeadingImports:
    """The imports to preload, up to the last of a framework. `directory` is the script's `sys.path[0]`."""
    reader = _ImportReader(directory)
    if command.kind == "script":
        reader.read(command.target or "")
    elif command.kind == "module" and reader.enter(name := command.target or ""):
        reader.enter(f"{name}.__main__")
    statements = reader.found.statements
    while statements and statements[-1][0].partition(".")[0] not in _FRAMEWORKS:
        statements.pop()
    return reader.found


class _ImportReader:
    """Collects leading imports. Each method returns whether it found nothing but safe imports."""

    def __init__(self, directory: str) -> None:
        self.found = LeadingImports()
        self._directory = directory

    def read(self, path: str) -> bool:
        if path in self.found.stamps:
            return True
        try:
            # A pipe can be read only once.
            if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST_SOURCE:
                return False
            self.found.stamps[path] = stamp(path)
            with open(path, "rb") as file:
                tree = parse(file.read(), path)
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            return False
        return all(map(self._follow, tree.body))

    def enter(self, module: str) -> bool:
        """Reads one of the job's own modules, after the packages that contain it."""
        path = self._directory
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
        if any(os.path.isfile(os.path.join(self._directory, top + end)) for end in (".py", "/__init__.py")):
            return self.enter(module) and not names  # a name may be a module that we have not read
        if top == "rankrun":  # it has no side effects, and is left for the script to import
            return True
        if not (module + "".join(names)).isascii() or not (top in _SAFE_STANDARD_MODULES or _is_safe(module)):
            return False
        is_safe = top in _SAFE_STANDARD_MODULES or all(
            n[0].isupper() or _is_safe(f"{module}.{n}") for n in names
        )
        self.found.statements.append((module, *names) if is_safe else (module,))
        return is_safe


def _is_safe(module: str) -> bool:
    return module in _SAFE_MODULES or f"{module}.".startswith(_SAFE_PACKAGES)
