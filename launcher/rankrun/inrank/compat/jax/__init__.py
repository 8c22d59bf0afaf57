"""Makes a bare `jax.distributed.initialize()` join the job, and lets a failing JAX process exit promptly."""

import _sitebuiltins
import ctypes
import functools
import inspect
import json
import os
import signal
import sys
from typing import Any, NoReturn

from ...import_hooks import AT_START

_DEVICE_IDS = "JAX_LOCAL_DEVICE_IDS"
# Python's `signal` module sees only Python handlers, and JAX installs a native one.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


def adapt(distributed: Any) -> None:
    initialize, shutdown = distributed.State.initialize, distributed.State.shutdown
    signature = inspect.signature(initialize)

    @functools.wraps(initialize)
    def join(state: Any, *arguments: Any, **options: Any) -> None:
        call = signature.bind(state, *arguments, **options)
        _complete_arguments(call)
        handler = _get_handler(signal.SIGTERM)
        initialize(*call.args, **call.kwargs)
        if getattr(state, "preemption_sync_manager", None):
            state.preemption_sync_manager = _PreemptionOnRequest(state.preemption_sync_manager, handler)
        sys.exit = _recording_exit
        vars(_sitebuiltins)["SystemExit"] = _exit_with  # for `exit` and `quit`

    @functools.wraps(shutdown)
    def leave(state: Any) -> None:
        if _is_failing():
            # Shutdown would wait five minutes at a barrier, for ranks that wait for this one in a collective.
            # So would the destructors, which is why the state is leaked.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(state))))
        else:
            shutdown(state)

    distributed.State.initialize, distributed.State.shutdown = join, leave


def _complete_arguments(call: inspect.BoundArguments) -> None:
    """Fills in the arguments of `initialize` that the script left out, and corrects unworkable ones."""
    if call.arguments.get("cluster_detection_method") in (None, "deactivate"):
        for name, value in arguments_from_launcher().items():
            if name in call.signature.parameters and call.arguments.get(name) is None:
                call.arguments[name] = value
    if given := call.arguments.get("local_device_ids"):
        call.arguments["local_device_ids"] = _limit_to_own_gpus(given)
    for name in ("coordinator_address", "coordinator_bind_address"):
        if isinstance(call.arguments.get(name), str):
            call.arguments[name] = _avoid_store_port(call.arguments[name])


def arguments_from_launcher() -> "dict[str, Any]":
    """The job's arguments for `initialize`, or none where JAX must find a larger job by itself."""
    if not (job := json.loads(os.environ.get("RANKRUN_JAX") or "null")):
        return {}
    if job["gpus"] and _has_our_masks(job):
        os.environ.setdefault(_DEVICE_IDS, job["gpus"])
    elif os.environ.get(_DEVICE_IDS) == job["gpus"]:
        del os.environ[_DEVICE_IDS]
    chosen = os.environ.get("JAX_COORDINATOR_ADDRESS", "")
    return {
        "coordinator_address": chosen if ":" in chosen else job["address"],
        "num_processes": job["processes"],
        "process_id": job["id"],
        # JAX's own detection would confine the process to the GPU of its SLURM task.
        "cluster_detection_method": "deactivate",
    }


def _has_our_masks(job: "dict[str, Any]") -> bool:
    """Whether CUDA_VISIBLE_DEVICES and its like are still as the launcher saw them."""
    return all(os.environ.get(name) == mask for name, mask in job["masks"].items())


def _limit_to_own_gpus(ids: Any) -> Any:
    """Narrows a request for all of the host's GPUs to this rank's own.

    MaxText asks for every visible GPU, so each rank of a host would otherwise take them all.
    """
    job = json.loads(os.environ.get("RANKRUN_JAX") or "null")
    if job and job["gpus"] and job["shares_its_host"] and _has_our_masks(job) and isinstance(ids, list):
        whole_host = (os.environ.get("SLURM_STEP_GPUS"), *job["masks"].values())
        if ",".join(map(str, ids)) in whole_host:
            return [int(gpu) for gpu in job["gpus"].split(",")]
    return ids


def _avoid_store_port(address: str) -> str:
    """Moves the coordinator off MASTER_PORT while torch's store is there. All ranks pick the same port."""
    host, _, port = address.rpartition(":")
    is_hosted = AT_START.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if is_hosted and port == AT_START.get("RANKRUN_STORE_PORT") and (job := AT_START.get("RANKRUN_JAX")):
        return f"{host}:{json.loads(job)['spare'].rpartition(':')[2]}"
    return address


class _PreemptionOnRequest:
    """Wraps JAX's preemption manager, so that it takes SIGTERM only once the script uses it.

    JAX swallows SIGTERM as a preemption notice, which would keep a script that never checks for one from
    stopping.
    """

    def __init__(self, manager: Any, own_handler: "int | None") -> None:
        self._manager, self._in_python = manager, signal.getsignal(signal.SIGTERM)
        self._jax_handler = _set_handler(signal.SIGTERM, own_handler)

    def __getattr__(self, name: str) -> Any:
        # A handler that the script has set is kept. The comparison is made in Python, because libtpu installs
        # a native handler for its crash reports when a signal has none.
        if name != "shutdown" and self._jax_handler and signal.getsignal(signal.SIGTERM) == self._in_python:
            _set_handler(signal.SIGTERM, self._jax_handler)
            self._jax_handler = None
        return getattr(self._manager, name)


class _Exit(SystemExit):
    """A `SystemExit` with a failure code, which notes when the interpreter itself reads that code.

    Exit handlers are not told the exit code, so this is how `shutdown` learns that the process is failing.
    """

    failed = False

    def __getattribute__(self, name: str) -> Any:
        if name == "code" and sys._getframe().f_back is None:
            _Exit.failed = True
        return super().__getattribute__(name)

    def __reduce__(self) -> Any:
        return SystemExit, self.args


_Exit.__name__ = _Exit.__qualname__ = "SystemExit"
_Exit.__module__ = "builtins"


def _exit_with(code: Any) -> SystemExit:
    return _Exit(code) if code not in (None, 0) else SystemExit(code)


def _recording_exit(code: Any = None, /) -> NoReturn:
    raise _exit_with(code)


def _is_failing() -> bool:
    trace = getattr(getattr(sys, "last_value", None), "__traceback__", None)
    return _Exit.failed or (trace is not None and trace.tb_frame.f_back is None)
