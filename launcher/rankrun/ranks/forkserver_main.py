"""Run under the ranks' interpreter: looks at how it has started, then becomes the template.

The template has the script on its command line, and would run it if our `sitecustomize` were passed over.
"""

import ast
import ctypes
import os
import re
import signal
import site
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from rankrun.inrank.forkserver import JOB_SIGNALS, ORDERS, ROOM_FOR_VARIABLES

_PR_SET_PDEATHSIG = 1
_TELLS_PROCESSES_APART = re.compile(rb"RANK|WORLD_SIZE|MASTER_(ADDR|PORT)|getpid")
# What a `sitecustomize` may use, since a fork inherits the effect. Debian's installs apport's hook.
_INHERITED = frozenset({"ImportError", "apport_python_hook", "atexit", "gc"})


def main(channel: str, orders: str, *argv: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    if doubt := _doubt():
        os.write(int(channel), b"!" + doubt.encode(errors="replace"))
        return
    for signum in JOB_SIGNALS:  # as the keeper leaves them for a rank
        if signum != signal.SIGHUP:
            signal.signal(signum, signal.SIG_DFL)
    # Not `os.environ`, to which Python may have added a locale.
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    environment = {name: value for name, _, value in (entry.partition(b"=") for entry in entries if entry)}
    environment[ORDERS.encode()] = f"{channel} {orders}".ljust(ROOM_FOR_VARIABLES).encode()
    os.execvpe(argv[0], argv, environment)


def _doubt() -> str:
    if "_rankrun.import_hooks" not in sys.modules:
        return "the interpreter does not load rankrun's hook"
    if sys.gettrace() or sys.getprofile() or "coverage" in sys.modules:
        return "the interpreter is traced"
    if "usercustomize" in sys.modules:
        return "there is a usercustomize"
    ours = tuple(
        str(path) for name in ("rankrun", "rankrun_preflight") for path in sys.modules[name].__path__
    )
    custom = PathFinder.find_spec("sitecustomize")  # ours has left the path
    if custom and custom.origin and not _is_inherited(custom.origin):
        return f"{custom.origin} runs in each process"
    for path in _run_at_start():
        if not str(path).startswith(ours) and _TELLS_PROCESSES_APART.search(path.read_bytes()):
            return f"{path} runs in each process"
    return ""


def _is_inherited(path: str) -> bool:
    for node in ast.walk(ast.parse(Path(path).read_bytes())):
        match node:
            case ast.Name(name) | ast.alias(name) | ast.ImportFrom(name) if name not in _INHERITED:
                return False
    return True


def _run_at_start() -> list[Path]:
    """The .pth files, and the modules that they have imported."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    loaded = (
        getattr(module, "__dict__", {}).get("__file__")
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in (*sys.stdlib_module_names, *_INHERITED)
    )
    paths = [*(path for folder in folders for path in Path(folder).glob("*.pth")), *filter(None, loaded)]
    return [Path(path) for path in paths if os.path.isfile(path)]
