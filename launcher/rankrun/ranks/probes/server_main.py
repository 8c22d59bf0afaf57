"""The probe server: it imports the job's framework once, and forks the probe's ranks and the store.

It exchanges JSON lines with the agent over its standard input, which is a socket. Only its forks ever open a
device.
"""

import contextlib
import ctypes
import importlib
import json
import os
import re
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from rankrun.ranks.probes import CannotProbeError, Framework
from rankrun.ranks.probes.nccl_log import NcclLog
from rankrun_preflight.guard import Guard, debug, quote
from rankrun_preflight.reachability import ProbeStage

_CHANNEL = 0
_RELEASE_SECONDS = 30
_LOOK_UP_SECONDS = 0.5
_SOURCE_POSITION = re.compile(r"\[(enforce fail at )?\S+\.(cc|cpp|h):\d+\]\s*")


@dataclass(frozen=True)
class _Fork:
    """A rank of the probe, or the store if `rank` is None.

    The pipe `alive` closes when it dies. Writing a byte to `opener` lets it release its devices and exit.
    """

    pid: int
    alive: int
    opener: int
    rank: int | None


def main(module: str, script_directory: str) -> None:
    ignore_job_signals()
    sys.path.insert(0, script_directory)
    with Guard("the probe's import") as guard:
        framework = cast(Framework, importlib.import_module(module))
        framework.check_usable()
    if isinstance(guard.error, CannotProbeError):
        _tell(error=str(guard.error))
    elif guard.error:
        _tell(error=f"cannot import {module.rpartition('.')[2]}: {one_line(guard.error)}")
    else:
        _tell()
        _serve(framework)


def ignore_job_signals() -> None:
    """Ignores what a scheduler sends to all of a job's processes. Ranks need the store while they save."""
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)


def _serve(framework: Framework) -> None:
    forks: list[_Fork] = []
    own_store: list[object] = []
    for request in _requests(forks):
        own_store.clear()
        if request.get("release"):
            _release_devices(forks)
        _end(forks, keep_store=request["do"] == "probe")
        if request["do"] == "probe":
            for variables in request["ranks"]:
                work = partial(_probe, framework, variables, request["traits"], request["wants_accelerator"])
                forks.append(_fork(work, int(variables["RANK"]), framework.release))
        elif request["do"] == "store" and request["is_last"]:  # no fork follows, so its thread does no harm
            own_store.append(_host_store(framework, request["port"]))
        elif request["do"] == "store":
            forks.append(_fork(partial(_host_store, framework, request["port"]), None))
        else:
            _tell()


def _requests(forks: list[_Fork]) -> Iterator[dict[str, Any]]:
    """Yields the agent's requests, and between them reports the forks that die."""
    unread = b""
    while True:
        waiting = select.poll()
        for descriptor in (_CHANNEL, *(fork.alive for fork in forks)):
            waiting.register(descriptor, select.POLLIN)
        ready = dict(waiting.poll())
        for fork in [fork for fork in forks if fork.alive in ready]:
            _tell(died={"rank": fork.rank, "returncode": _reap(forks, fork)})
        if _CHANNEL in ready:
            if not (data := os.read(_CHANNEL, 1 << 20)):
                return
            *lines, unread = (unread + data).split(b"\n")
            yield from map(json.loads, lines)


def set_variables(variables: dict[str, Any]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _probe(
    framework: Framework, variables: dict[str, Any], traits: list[str], wants_accelerator: bool
) -> None:
    set_variables(variables)
    state: dict[str, Any] = {"rank": int(variables["RANK"])}

    def progress(stage: ProbeStage, backend: str) -> None:
        state.update(passed_within=state.get("passed_within") or state.get("stage") == "within")
        state.update(stage=stage, backend=backend)
        _tell(probe=state)

    _wait_until_resolvable(os.environ["MASTER_ADDR"])
    nccl_log = NcclLog()
    with Guard("the probe") as guard:
        result = framework.probe(traits, progress)
        if "sets-network" not in traits:  # otherwise the job's NCCL may choose differently
            state.update(why_sockets=nccl_log.why_sockets())
        state.update(world=result.world, fell_back=wants_accelerator and result.on_cpu)
        state.update(
            {"stage": "done"} if result.is_correct else {"error": "the sum is wrong", "wrong_result": True}
        )
    if isinstance(guard.error, CannotProbeError):
        state.update(error=one_line(guard.error), broken=True)
    elif isinstance(guard.error, RuntimeError | OSError) and "stage" in state:
        state.update(error=one_line(guard.error))
    elif guard.error:  # most likely a version of the framework that we do not know
        state.update(error=guard.note, broken=True)
    _tell(probe=state)


def _wait_until_resolvable(host: str) -> None:
    """Waits for a host name to resolve, which can take half a minute for a new pod.

    It has no timeout, because a probe that has not started never causes a refusal.
    """
    while True:
        with contextlib.suppress(OSError):
            socket.getaddrinfo(host, None)
            return
        time.sleep(_LOOK_UP_SECONDS)


def _host_store(framework: Framework, port: int) -> object:
    with Guard("the store") as guard:
        store, port = framework.serve_store(port)
        _tell(port=port)
        return store
    _tell(error=guard.note)
    return None


def _fork(work: Callable[[], object], rank: int | None, release: Callable[[], None] = lambda: None) -> _Fork:
    """Runs `work` in a child.

    The child then waits, because a rank that exited early would fail slower ones.
    """
    alive, held = os.pipe()
    gate, opener = os.pipe()
    if pid := os.fork():
        os.close(held)
        os.close(gate)
        return _Fork(pid, alive, opener, rank)
    try:
        _kept_alive = work()
        os.read(gate, 1)
        release()
        ctypes.CDLL(None).exit(0)  # C's `exit` lets native libraries close their devices
    finally:
        traceback.print_exc()
        os._exit(1)


def _release_devices(forks: list[_Fork]) -> None:
    """Lets the probe's ranks exit by themselves, because a killed process can leave its device busy."""
    ranks = [fork for fork in forks if fork.rank is not None]
    for fork in ranks:
        with contextlib.suppress(BrokenPipeError):
            os.write(fork.opener, b".")
    deadline = time.monotonic() + _RELEASE_SECONDS
    for fork in ranks:
        waiting = select.poll()
        waiting.register(fork.alive, select.POLLIN)
        if not waiting.poll(max(0.0, deadline - time.monotonic()) * 1000):
            debug(f"rank {fork.rank} of the probe has not released its devices, and is killed")


def _end(forks: list[_Fork], keep_store: bool) -> None:
    ending = [fork for fork in forks if fork.rank is not None or not keep_store]
    for fork in ending:
        os.kill(fork.pid, signal.SIGKILL)
    for fork in ending:
        _reap(forks, fork)


def _reap(forks: list[_Fork], fork: _Fork) -> int:
    forks.remove(fork)
    os.close(fork.alive)
    os.close(fork.opener)
    return os.waitstatus_to_exitcode(os.waitpid(fork.pid, 0)[1])


def _tell(**message: object) -> None:
    os.write(_CHANNEL, json.dumps(message).encode() + b"\n")


def one_line(error: Exception) -> str:
    lines = _SOURCE_POSITION.sub("", str(error)).strip().splitlines() or [type(error).__name__]
    # NCCL puts the cause last.
    return quote(f"{lines[0]} {lines[-1]}" if "Last error:" in lines else lines[0])
