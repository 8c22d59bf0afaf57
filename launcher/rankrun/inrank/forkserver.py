"""The forkserver, which imports the framework once and forks each rank from that process (a warm start).

ranks/forkserver.py starts it with a rank's own command line, and it stops in `sitecustomize`. There it
preloads the script's leading imports. Then, on each request, it forks a reaper and that reaper's children. A
rank is a fork that returns from `sitecustomize`, so Python itself goes on to run the script as `__main__`.

Each child waits on a socket, its gate, until the reaper releases it. Up to then a cold start can still take
over.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import atexit
import gc
import io
import os
import sys

from . import call_sites, gaps, import_hooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# This environment variable holds the forkserver's socket, whether to watch, and the imports to preload.
# It is padded, because a rank's own variables overwrite it in /proc/self/environ.
CONFIG_VARIABLE = "RANKRUN_FORKSERVER"
ROOM_FOR_VARIABLES = 16 << 10
LONGEST_MESSAGE = 1 << 17
# A scheduler may send these to every process of the job, so the forkserver blocks them.
JOB_SIGNALS = [getattr(_signal, f"SIG{name}") for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2")]
_DEVICE_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel", "/dev/vfio/", "/dev/neuron")
_END_OF_ENVIRONMENT = 48  # the index of env_end among the fields of /proc/self/stat that follow the name
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A rank that sets this ends with it after its exit handlers, without finalizing its objects.
quick_exit_code: "int | None" = None


def prepare() -> None:
    """Registers our exit handler. Call it before any other is registered, so that it runs last."""
    atexit.register(_at_exit)


def serve() -> None:
    """Runs the forkserver. It returns only in a rank, because returning runs the script."""
    try:
        config = os.environ.pop(CONFIG_VARIABLE)
        descriptor, _, *statements = config.split()
        channel = _socket.socket(fileno=int(descriptor))
        os.set_inheritable(channel.fileno(), False)
        imports = [(module, names) for module, *names in (each.split(",") for each in statements)]
        try:
            preloaded = _preload(imports, channel.fileno())
        except _CannotForkError as reason:
            channel.send(b"!" + str(reason).encode(errors="replace"))
            raise
        _send(
            channel, variables=[*preloaded.variables], found=[*preloaded.found], missing=[*preloaded.missing]
        )
        while not _fork_process_tree(channel, preloaded, f"{CONFIG_VARIABLE}={config}"):
            pass
    except BaseException:  # noqa: BLE001  (the launcher reports the exit, and starts the ranks cold)
        os._exit(1)


def _fork_process_tree(channel: _socket.socket, preloaded: "_Preloaded", placeholder: str) -> bool:
    """Serves one request for a reaper and its children. Returns whether this process is now a rank."""
    reaper = _receive(channel)
    children = [_receive(channel) for _ in range(reaper["children"])]
    descriptors = [number for each in (reaper, *children) for number in each["descriptors"]]
    if intermediate := os.fork():
        os.waitpid(intermediate, 0)
        _send(channel, descriptors=descriptors)
        for number in descriptors:
            os.close(number)
        return False
    os.setsid()  # leave the process group that is killed with the forkserver
    if pid := os.fork():  # the launcher adopts the orphan, so the reaper can outlive the forkserver
        _send(channel, pid=pid)
        os._exit(0)
    channel.close()
    os.setsid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    gates: dict[int, _socket.socket] = {}
    for child in children:
        try:
            ours, theirs = _socket.socketpair()
            pid = os.fork()
        except OSError:  # the reaper starts the other children cold
            break
        if not pid:
            for gate in (ours, *gates.values()):
                gate.close()
            _become_child(child, descriptors, theirs, preloaded, placeholder)
            return True
        theirs.close()
        gates[pid] = ours
    _become_reaper(reaper, gates)
    return False


def _become_reaper(reaper: "dict[str, Any]", gates: "dict[int, _socket.socket]") -> None:
    """Executes the reaper. The children and the subreaper attribute both survive `exec`."""
    for gate in gates.values():
        gate.recv(1)  # each child has its own session by now, or has died
        os.set_inheritable(gate.fileno(), True)
    channel, _, console = reaper["descriptors"]
    os.dup2(console, 1)
    os.dup2(console, 2)
    os.close(console)
    os.chdir(reaper["directory"])
    waiting = [str(number) for pid, gate in gates.items() for number in (pid, gate.fileno())]
    os.execv(reaper["argv"][0], [*reaper["argv"], str(channel), *waiting])


def _become_child(
    child: "dict[str, Any]",
    descriptors: "list[int]",
    gate: _socket.socket,
    preloaded: "_Preloaded",
    placeholder: str,
) -> None:
    """Sets a fork up as a rank or a helper, and waits until the reaper opens its gate."""
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, _signal.SIGKILL)
    for stream, position in enumerate(child["streams"]):
        if position is not None:
            os.dup2(child["descriptors"][position], stream)
    for number in descriptors:
        os.close(number)
    _set_environment(child["variables"], placeholder)
    _reset_process_state(preloaded.unseeded)
    gate.send(b".")
    if not gate.recv(1):
        os._exit(1)
    gate.close()
    if child["helper"]:
        _run_helper(*child["helper"])
    _attach_hook()
    for warning in preloaded.warnings:
        sys.modules["warnings"]._showwarnmsg_impl(warning)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, JOB_SIGNALS)


def _run_helper(code: str, *arguments: str) -> None:
    """Runs the probe server or the store, as `python -c` would."""
    _disable_hooks()
    sys.argv[:] = ["-c", *arguments]
    exec(code, {"__name__": "__main__"})
    os._exit(0)


def _receive(channel: _socket.socket) -> "dict[str, Any]":
    import json

    text, attached, _, _ = channel.recvmsg(LONGEST_MESSAGE, _socket.CMSG_SPACE(16))
    numbers = [number for _, _, data in attached for number in memoryview(data).cast("i")]
    return {**json.loads(text), "descriptors": numbers}


def _send(channel: _socket.socket, **message: object) -> None:
    import json

    channel.send(json.dumps(message).encode())


def _prctl(option: int, value: int) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


# Preloading


class _CannotForkError(BaseException):
    """The ranks must start cold. It is not an `Exception`, so a library's `except` does not catch it."""


class _Preloaded:
    """What the preloaded imports did that could have come out differently in a rank.

    `variables` are the environment variables that they read or changed. `found` and `missing` are the
    top-level modules that they looked for. Each rank reseeds the `unseeded` generators, and prints the
    `warnings`.
    """

    def __init__(self) -> None:
        self.variables: set[str] = set()
        self.found: set[str] = set()
        self.missing: set[str] = set()
        self.unseeded: list[Any] = []
        self.warnings: list[Any] = []
        self.cold_reason = ""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> None:
        """As a finder, records each top-level import, and keeps user code from running in the forkserver."""
        if path is not None:
            return
        spec = import_hooks.find_spec_after(self, name)
        (self.found if spec and spec.origin else self.missing).add(name)
        if not (spec and spec.has_location and spec.origin):
            return
        if call_sites.package_of(spec.origin):
            if _is_loading_a_backend():
                self.cold_reason = f"torch loads the device backend {name}"
        elif not spec.origin.startswith(call_sites.STANDARD_LIBRARY):
            self.cold_reason = f"{spec.origin} is not an installed module"
        if self.cold_reason:
            raise _CannotForkError(self.cold_reason)


def _preload(imports: "list[tuple[str, list[str]]]", channel: int) -> _Preloaded:
    """Runs the script's leading imports. Raises `_CannotForkError` if the ranks must start cold."""
    preloaded, before, gc_was_enabled = _Preloaded(), dict(os.environ), gc.isenabled()
    cpus = os.sched_getaffinity(0)
    gc.disable()  # imports create little garbage, and looking for it takes a fifth of their time
    sys.meta_path.insert(0, preloaded)
    restore = _record_side_effects(preloaded)
    try:
        for module, names in imports:
            if _may_make_a_temp_dir(module, names):
                break
            _import_as_the_script(module, names)
        for module in ("ctypes", "json"):  # this module needs them, and the frameworks import them anyway
            __import__(module)
    except Exception as error:  # noqa: BLE001  (an import can raise anything, which each rank then shows)
        raise _CannotForkError(f"an import failed: {error!r}") from None
    finally:
        restore()
        sys.meta_path.remove(preloaded)
    preloaded.variables.update(name for name, _ in before.items() ^ os.environ.items())
    if os.sched_getaffinity(0) != cpus:  # the threads that a fork restarts would all get the same CPUs
        raise _CannotForkError("the imports bind the process to some CPUs")
    if reason := preloaded.cold_reason or _why_not_forkable(channel):
        raise _CannotForkError(reason)
    _freeze_gc()
    if gc_was_enabled:
        gc.enable()
    return preloaded


def _record_side_effects(preloaded: _Preloaded) -> "Callable[[], None]":
    """Records reads of `os.environ`, unseeded generators and warnings, until the result is called."""
    import random
    import warnings

    environ: Any = type(os.environ)
    generator: Any = random.Random
    printer: Any = sys.modules.get("_py_warnings", warnings)  # where Python 3.14 keeps it
    read, seed, show = environ.__getitem__, generator.seed, printer._showwarnmsg_impl

    def recording_read(mapping: object, name: str) -> object:
        preloaded.variables.add(os.fsdecode(name))
        return read(mapping, name)

    def recording_seed(instance: object, a: object = None, version: int = 2) -> None:
        preloaded.unseeded[:] = [other for other in preloaded.unseeded if other is not instance]
        if a is None:
            preloaded.unseeded.append(instance)
        seed(instance, a, version)

    def recording_show(warning: "Any") -> None:
        if call_sites.package_of(warning.filename):
            preloaded.warnings.append(warning)
        else:  # it would name our importing line instead of the script's; printing it forces a cold start
            show(warning)

    def restore() -> None:
        environ.__getitem__, generator.seed, printer._showwarnmsg_impl = read, seed, show

    environ.__getitem__, generator.seed = recording_read, recording_seed
    printer._showwarnmsg_impl = recording_show
    return restore


def _import_as_the_script(module: str, names: "list[str]") -> "Any":
    """Imports as `__main__`, the only importer for which Python shows a DeprecationWarning."""
    return eval(f"__import__({module!r}, None, None, {names!r})", {"__name__": "__main__"})


def _may_make_a_temp_dir(module: str, names: "list[str]") -> bool:
    if module.partition(".")[0] != "torch":
        return False
    from .compat.torch import import_may_make_a_temp_dir

    return import_may_make_a_temp_dir(_import_as_the_script("torch", []), module, names)


def _is_loading_a_backend() -> bool:
    if "torch" not in sys.modules:
        return False
    from .compat.torch import is_loading_a_device_backend

    return is_loading_a_device_backend()


def _why_not_forkable(channel: int) -> str:
    # OpenBLAS stops its threads at a fork and restarts them on use, so a throwaway fork gets rid of those.
    if len(os.listdir("/proc/self/task")) > 1:
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
    if _has_lasting_threads():
        return "the imports start a thread"
    if _has_children():
        return "the imports start a process"
    for name in os.listdir("/proc/self/fd"):
        if int(name) not in (0, 1, 2, channel) and os.path.lexists(path := f"/proc/self/fd/{name}"):
            return f"the imports keep {os.readlink(path)} open"
    with open("/proc/self/maps", errors="replace") as maps:
        if any(device in line for line in maps if " /dev/" in line for device in _DEVICE_FILES):
            return "the imports open a device"
    finalizers = getattr(getattr(sys.modules.get("weakref"), "finalize", None), "_registry", {})
    if any("TemporaryDirectory" in getattr(each.func, "__qualname__", "") for each in finalizers.values()):
        return "the imports make a temporary directory"
    return ""


def _has_children() -> bool:
    try:
        return os.waitpid(-1, os.WNOHANG)[0] == 0 or _has_children()
    except ChildProcessError:
        return False


def _has_lasting_threads() -> bool:
    import time

    for _ in range(20):  # a joined thread stays listed for a moment
        if len(os.listdir("/proc/self/task")) == 1:
            return False
        time.sleep(0.01)
    return True


def _freeze_gc() -> None:
    """Keeps the garbage collector away from the preloaded objects.

    A collection writes to every object, and so copies the pages that the ranks share. The collections at exit
    would take longer than all the rest of a short job.
    """
    gc.freeze()
    # The script's globals must be collected when it ends, so it gets a `__main__` that is not frozen.
    frozen, fresh = sys.modules["__main__"], type(sys)("__main__")
    vars(fresh).update(vars(frozen))
    sys.modules.update({name: fresh for name, module in sys.modules.items() if module is frozen})


def _at_exit() -> None:
    if quick_exit_code is None:
        _unfreeze_gc_if_needed()
        return
    import ctypes

    try:
        ctypes.CDLL(None).fflush(None)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(quick_exit_code)


def _unfreeze_gc_if_needed() -> None:
    """A frozen object could keep alive one that has yet to flush or to clean up."""
    try:
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")} - {_socket.socket}
        unfinished = (each for each in objects if type(each) in kinds)
        matters = not all(isinstance(each, io.IOBase) and each.closed for each in unfinished)
    except Exception:  # noqa: BLE001  (a class can run any code on attribute access)
        matters = True
    if matters:
        gc.unfreeze()


# After the fork: giving a child what a new process would have had of its own


def _set_environment(variables: "dict[str, str]", placeholder: str) -> None:
    """Sets the child's environment variables, in `os.environ` and in /proc/self/environ.

    `placeholder` is the last entry of /proc/self/environ, and is overwritten.
    """
    import ctypes

    os.environ.update(variables)
    import_hooks.AT_START.update(variables)
    import_hooks.AT_START.pop(placeholder.partition("=")[0], None)
    with open("/proc/self/stat", "rb") as file:
        start = int(file.read().rpartition(b") ")[2].split()[_END_OF_ENVIRONMENT]) - len(placeholder) - 1
    entries = b"".join(os.fsencode(f"{name}={value}\0") for name, value in variables.items())
    if (
        start <= 0
        or len(entries) > len(placeholder)
        or ctypes.string_at(start, len(placeholder)) != placeholder.encode()
    ):
        raise OSError("the environment is not where it should be")
    ctypes.memmove(start, entries.ljust(len(placeholder), b"\0"), len(placeholder))


def _reset_process_state(unseeded: "list[Any]") -> None:
    """Reseeds random generators, and resets other state that processes must not share.

    The `random` module reseeds its own global generator at a fork.
    """
    modules: dict[str, Any] = sys.modules
    for generator in unseeded:
        generator.seed()
    if hasattr(modules.get("numpy.random"), "set_bit_generator"):  # `seed` would drop its SeedSequence
        modules["numpy.random"].set_bit_generator(modules["numpy.random"].MT19937())
    elif "numpy.random" in modules:
        modules["numpy.random"].seed()
    if "torch" in modules:  # the GPUs' generators are created and seeded on first use
        modules["torch"].default_generator.seed()
    if "multiprocessing" in modules:
        modules["multiprocessing"].current_process().authkey = os.urandom(32)
    if "threading" in modules:
        modules["threading"].main_thread()._set_native_id()
    stdout: Any = sys.stdout
    if not stdout.write_through:  # without -u
        stdout.reconfigure(line_buffering=stdout.isatty())


def _attach_hook() -> None:
    if agent := os.environ.get("RANKRUN_HOOK"):
        with gaps.Guard("the rank is not watched"):
            from . import hook

            hook.attach(agent)


def _disable_hooks() -> None:
    """Stops patching imports and recording collectives, in a helper process that is not a rank."""
    import_hooks.uninstall()
    recorder: Any = sys.modules.get(f"{__package__}.recorder")
    if recorder:
        recorder.begin = lambda: None
