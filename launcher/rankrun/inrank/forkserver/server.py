"""The template's life: it preloads, then forks a keeper with its children each time that it is asked.

The children wait at a gate until the keeper opens it, so up to then a cold start can still take over.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import atexit
import os
import sys

from .. import gaps, import_hooks
from . import JOB_SIGNALS, LONGEST_MESSAGE, ORDERS
from . import preload as freezing
from .preload import Doubt, Preloaded, preload

# Gives a fork of the template what a new process would have had of its own.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_END_OF_ENVIRONMENT = 48  # among the fields of /proc/self/stat that follow the name


def take_variables(variables: "dict[str, str]", room: str) -> None:
    """`room` is the last entry of the environment that the kernel shows, and is written over."""
    import ctypes

    os.environ.update(variables)
    import_hooks.AT_START.update(variables)
    import_hooks.AT_START.pop(room.partition("=")[0], None)
    with open("/proc/self/stat", "rb") as file:
        start = int(file.read().rpartition(b") ")[2].split()[_END_OF_ENVIRONMENT]) - len(room) - 1
    entries = b"".join(os.fsencode(f"{name}={value}\0") for name, value in variables.items())
    if start <= 0 or len(entries) > len(room) or ctypes.string_at(start, len(room)) != room.encode():
        raise OSError("the environment is not where it should be")
    ctypes.memmove(start, entries.ljust(len(room), b"\0"), len(room))


def refresh(unseeded: "list[Any]") -> None:
    """`random` reseeds its own generator at a fork."""
    modules: dict[str, Any] = sys.modules
    for generator in unseeded:
        generator.seed()
    if hasattr(modules.get("numpy.random"), "set_bit_generator"):  # `seed` would drop its SeedSequence
        modules["numpy.random"].set_bit_generator(modules["numpy.random"].MT19937())
    elif "numpy.random" in modules:
        modules["numpy.random"].seed()
    if "torch" in modules:  # those of the devices are made, and seeded, on first use
        modules["torch"].default_generator.seed()
    if "multiprocessing" in modules:
        modules["multiprocessing"].current_process().authkey = os.urandom(32)
    if "threading" in modules:
        modules["threading"].main_thread()._set_native_id()
    stdout: Any = sys.stdout
    if not stdout.write_through:  # without -u
        stdout.reconfigure(line_buffering=stdout.isatty())


def take_part() -> None:
    if agent := os.environ.get("RANKRUN_HOOK"):
        with gaps.Guard("the rank is not watched"):
            from .. import hook

            hook.attach(agent)


def stand_aside() -> None:
    """A helper is no rank: its later imports are left as they are, and its collectives go unrecorded."""
    import_hooks.uninstall()
    ledger: Any = sys.modules.get(f"{import_hooks.__package__}.recorder")
    if ledger:
        ledger.begin = lambda: None


_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def prepare() -> None:
    """Call it before anything else is registered to run at exit."""
    atexit.register(freezing.thaw_if_it_matters)


def serve() -> None:
    """Returns only in a rank. Anywhere else, that would run the script."""
    try:
        orders = os.environ.pop(ORDERS)
        descriptor, _, *statements = orders.split()
        channel = _socket.socket(fileno=int(descriptor))
        os.set_inheritable(channel.fileno(), False)
        imports = [(module, names) for module, *names in (each.split(",") for each in statements)]
        try:
            seen = preload(imports, channel.fileno())
        except Doubt as doubt:
            channel.send(b"!" + str(doubt).encode(errors="replace"))
            raise
        _send(channel, variables=[*seen.variables], found=[*seen.found], missing=[*seen.missing])
        while not _fork_scope(channel, seen, f"{ORDERS}={orders}"):
            pass
    except BaseException:
        os._exit(1)


def _fork_scope(channel: _socket.socket, seen: Preloaded, room: str) -> bool:
    """Returns whether this is now a rank."""
    reaper = _receive(channel)
    children = [_receive(channel) for _ in range(reaper["children"])]
    descriptors = [number for each in (reaper, *children) for number in each["descriptors"]]
    if go_between := os.fork():
        os.waitpid(go_between, 0)
        _send(channel, descriptors=descriptors)
        for number in descriptors:
            os.close(number)
        return False
    os.setsid()  # out of the group that is killed with the template
    if pid := os.fork():  # an orphan goes to the launcher, so the keeper does not depend on the template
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
        except OSError:  # the keeper starts the others cold
            break
        if not pid:
            for gate in (ours, *gates.values()):
                gate.close()
            _become(child, descriptors, theirs, seen, room)
            return True
        theirs.close()
        gates[pid] = ours
    _become_reaper(reaper, gates)
    return False


def _become_reaper(reaper: "dict[str, Any]", gates: "dict[int, _socket.socket]") -> None:
    """The children stay its own across `exec`, and so does the part of subreaper."""
    for gate in gates.values():
        gate.recv(1)  # each has a session of its own by now, or has died
        os.set_inheritable(gate.fileno(), True)
    channel, _, console = reaper["descriptors"]
    os.dup2(console, 1)
    os.dup2(console, 2)
    os.close(console)
    os.chdir(reaper["folder"])
    waiting = [str(number) for pid, gate in gates.items() for number in (pid, gate.fileno())]
    os.execv(reaper["argv"][0], [*reaper["argv"], str(channel), *waiting])


def _become(
    child: "dict[str, Any]", descriptors: "list[int]", gate: _socket.socket, seen: Preloaded, room: str
) -> None:
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, _signal.SIGKILL)
    for stream, position in enumerate(child["streams"]):
        if position is not None:
            os.dup2(child["descriptors"][position], stream)
    for number in descriptors:
        os.close(number)
    take_variables(child["variables"], room)
    refresh(seen.unseeded)
    gate.send(b".")
    if not gate.recv(1):
        os._exit(1)
    gate.close()
    if child["helper"]:
        _run_helper(*child["helper"])
    take_part()
    for warning in seen.warnings:
        sys.modules["warnings"]._showwarnmsg_impl(warning)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, JOB_SIGNALS)


def _run_helper(code: str, *arguments: str) -> None:
    """The probe or the store, as `python -c` would run it."""
    stand_aside()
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
