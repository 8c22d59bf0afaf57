"""Makes the script's first imports, and notes all that might have come out differently in a rank."""

import _socket
import gc
import io
import os
import sys

# Keeps the garbage collector off what the template has imported.
#
# A collection writes to every object, and so copies the pages that the ranks share. Those at exit take longer
# than all the rest of a short job.


def freeze() -> None:
    gc.freeze()
    # The script's own namespace must be collected at its end, so it gets one that is not frozen.
    frozen, fresh = sys.modules["__main__"], type(sys)("__main__")
    vars(fresh).update(vars(frozen))
    sys.modules.update({name: fresh for name, module in sys.modules.items() if module is frozen})


def thaw_if_it_matters() -> None:
    """At exit. A frozen object could keep alive one of the script's that has yet to flush or to clean up."""
    try:
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")} - {_socket.socket}
        unfinished = (each for each in objects if type(each) in kinds)
        matters = not all(isinstance(each, io.IOBase) and each.closed for each in unfinished)
    except Exception:  # any class may have its own idea of an attribute
        matters = True
    if matters:
        gc.unfreeze()


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STANDARD = os.path.dirname(os.__file__) + "/"
_INSTALLED = ("/site-packages/", "/dist-packages/")
_DEVICE_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel", "/dev/vfio/", "/dev/neuron")


class Doubt(BaseException):
    """Not an `Exception`, so that it gets past a library's `try: import ...`."""


class Preloaded:
    """`found` and `missing` are the top-level modules that were looked for. Ranks show the `warnings`."""

    def __init__(self) -> None:
        self.variables: set[str] = set()
        self.found: set[str] = set()
        self.missing: set[str] = set()
        self.unseeded: list[Any] = []
        self.warnings: list[Any] = []
        self.doubt = ""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> None:
        """As a finder, it only looks on, and keeps the user's own code from running in the template."""
        if path is not None:
            return
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        (self.found if spec and spec.origin else self.missing).add(name)
        if not (spec and spec.has_location and spec.origin):
            return
        if any(folder in spec.origin for folder in _INSTALLED):
            if _is_loading_a_backend():
                self.doubt = f"torch loads the device backend {name}"
        elif not spec.origin.startswith(_STANDARD):
            self.doubt = f"{spec.origin} is not an installed module"
        if self.doubt:
            raise Doubt(self.doubt)


def preload(imports: "list[tuple[str, list[str]]]", channel: int) -> Preloaded:
    """Raises `Doubt`."""
    seen, before, collects = Preloaded(), dict(os.environ), gc.isenabled()
    cpus = os.sched_getaffinity(0)
    gc.disable()  # little of an import is garbage, and looking for it takes a fifth of the time
    sys.meta_path.insert(0, seen)
    environ: Any = type(os.environ)
    read = environ.__getitem__
    import random
    import warnings

    printer: Any = sys.modules.get("_py_warnings", warnings)  # where Python 3.14 keeps it
    show = printer._showwarnmsg_impl
    # A warning that names the importing line would name ours, so it is printed, and the start is cold.
    printer._showwarnmsg_impl = lambda w: seen.warnings.append(w) if "-packages/" in w.filename else show(w)
    generator: Any = random.Random
    seed = generator.seed

    def noting_read(mapping: object, name: str) -> object:
        seen.variables.add(os.fsdecode(name))
        return read(mapping, name)

    def noting_seed(instance: object, a: object = None, version: int = 2) -> None:
        seen.unseeded[:] = [other for other in seen.unseeded if other is not instance]
        seen.unseeded += [instance] * (a is None)
        seed(instance, a, version)

    environ.__getitem__, generator.seed = noting_read, noting_seed
    try:
        for module, names in imports:
            if _may_make_a_folder(module, names):
                break
            _import_as_the_script(module, names)
        for module in ("ctypes", "json"):  # for our own use; the frameworks have imported them
            __import__(module)
    except Exception as error:
        raise Doubt(f"an import failed: {error!r}") from None
    finally:
        environ.__getitem__, generator.seed = read, seed
        printer._showwarnmsg_impl = show
        sys.meta_path.remove(seen)
    seen.variables.update(name for name, _ in before.items() ^ os.environ.items())
    if os.sched_getaffinity(0) != cpus:  # threads that a fork starts anew would all be bound alike
        raise Doubt("the imports bind the process to some CPUs")
    if doubt := seen.doubt or _why_not_forkable(channel):
        raise Doubt(doubt)
    freeze()
    if collects:
        gc.enable()
    return seen


def _import_as_the_script(module: str, names: "list[str]") -> "Any":
    """Python shows a module's DeprecationWarning only if `__main__` imports it."""
    return eval(f"__import__({module!r}, None, None, {names!r})", {"__name__": "__main__"})


def _may_make_a_folder(module: str, names: "list[str]") -> bool:
    """In older releases, many parts that `import torch` leaves out make one, which no ranks may share."""
    if module.partition(".")[0] != "torch":
        return False
    folder = _import_as_the_script("torch", []).__path__[0]
    if module in sys.modules and vars(sys.modules[module]).keys() >= set(names):
        return False
    try:
        with open(f"{folder}/distributed/nn/jit/instantiator.py", "rb") as file:
            return b"TemporaryDirectory" in file.read()
    except OSError:
        return False


def _is_loading_a_backend() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_import_device_backends":
        frame = frame.f_back
    if frame is None:
        return False
    return "backend_extension" in frame.f_locals  # before that, it only looks for them


def _why_not_forkable(channel: int) -> str:
    # OpenBLAS ends its threads at a fork, and restarts them on use.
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
        return "the imports make a temporary folder"
    return ""


def _has_children() -> bool:
    try:
        return os.waitpid(-1, os.WNOHANG)[0] == 0 or _has_children()
    except ChildProcessError:
        return False


def _has_lasting_threads() -> bool:
    import time

    for _ in range(20):  # a thread that has been joined is listed a moment longer
        if len(os.listdir("/proc/self/task")) == 1:
            return False
        time.sleep(0.01)
    return True
