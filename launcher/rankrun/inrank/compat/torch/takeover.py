"""For `rankrun wrap`: hands a call of torchrun to rankrun, and tells it when this process joins a job.

Every way into torchrun ends in `launch_agent`, with the options parsed and the environment prepared. The
messages are the dataclasses of core/wrapping.py, each as one line of JSON.
"""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading

from ... import gaps
from ...import_hooks import AT_START

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import IO, Any

_CHECK_SECONDS = 60
_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# The fields of `LaunchConfig` that are options of the same name, those that `_options` converts, and those
# that make no difference to a command. torchrun keeps a launch that sets any other.
_SAME_NAME = (
    *("nproc_per_node", "role", "rdzv_endpoint", "rdzv_backend", "max_restarts", "local_addr"),
    *("event_log_handler", "signals_to_handle", "virtual_local_rank", "shutdown_timeout"),
)
_FILTERS = ("duplicate_stdout_filters", "duplicate_stderr_filters")
_CONVERTED = ("min_nodes", "max_nodes", "run_id", "rdzv_configs", "logs_specs", "numa_options", *_FILTERS)
_WITHOUT_EFFECT = ("rdzv_timeout", "monitor_interval", "start_method")
_PREFIX_FIELD, _PREFIX_VARIABLE = "log_line_prefix_template", "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"
_UNSUPPORTED_VARIABLES = ("TORCHELASTIC_ENABLE_FILE_TIMER", "TORCHELASTIC_HEALTH_CHECK_PORT")


def adapt_launch(api: "Any") -> None:
    """Wraps `launch_agent`, which still runs if rankrun cannot carry out the launch."""
    launch_agent = api.launch_agent

    def launch(config: "Any", entrypoint: "Any", args: "list[Any]", *more: "Any", **named: "Any") -> "Any":
        takeover = _Takeover()
        try:
            if wrap := _connect():
                with wrap:
                    if any((*more, *named.values())):
                        raise gaps.UnsupportedError("it has a health check server")
                    takeover.run(wrap, _describe_launch(api, config, entrypoint, args))
        except Exception as error:  # noqa: BLE001  (our own fault must not cost the job)
            if not takeover.is_committed:
                reason = error if isinstance(error, gaps.UnsupportedError) else repr(error)
                sys.stderr.write(f"rankrun: torchrun carries out this launch itself, since {reason}\n")
        if takeover.is_committed:
            return _conclude(api, takeover.result, os.path.basename(sys.argv[0]))
        return launch_agent(config, entrypoint, args, *more, **named)

    api.launch_agent = launch


def adapt_groups(c10d: "Any") -> None:
    """Wraps the function that installs the default process group, where the job's true size is known."""
    update_default_pg = c10d._update_default_pg

    def update(group: "Any") -> None:
        update_default_pg(group)
        with gaps.Guard("the checks of the wrapped command were not made"):
            if group is not None and c10d.get_backend(group) != "fake":
                _report_joining(group.rank(), group.size())

    c10d._update_default_pg = update


def _report_joining(rank: int, world_size: int) -> None:
    """Waits for the checks, and takes the feature flags, whose gates depend on the rank."""
    words = [sys.executable]
    if os.path.isfile(script := getattr(sys.modules["__main__"], "__file__", None) or ""):
        words += [script, *sys.argv[1:]]
    if wrap := _connect(_CHECK_SECONDS):
        with wrap:
            _send(wrap, {**_describe("joined", {}, words), "rank": rank, "world_size": world_size})
            os.environ.update(json.loads(wrap.readline() or "{}"))


def _connect(timeout: "float | None" = None) -> "IO[bytes] | None":
    """Returns None if there is no wrap launcher, as on another host to which its variables were exported."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        if connection.connect_ex(AT_START["RANKRUN_WRAP"]):
            return None
        return connection.makefile("rwb")  # type: ignore[return-value]


def _send(stream: "IO[bytes]", message: object) -> None:
    stream.write(json.dumps(message).encode() + b"\n")
    stream.flush()


def _describe(event: str, options: "dict[str, Any]", words: "list[Any]") -> "dict[str, Any]":
    options = {**options, "no_python": "true"}  # rankrun recognises Python among the words
    return {
        "event": event,
        "options": {key: [str(value)] for key, value in options.items() if value not in (None, "")},
        "words": [os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in words],
        "python": sys.executable,
        "directory": os.getcwd(),
        "environment": dict(os.environ),
    }


# From torchrun's configuration to rankrun's options


def _describe_launch(api: "Any", config: "Any", entrypoint: "Any", args: "list[Any]") -> "dict[str, Any]":
    if getattr(entrypoint, "__qualname__", "") == "run_script_path":  # --run-path
        words = [sys.executable, "-u", *args]
    elif callable(entrypoint):
        raise gaps.UnsupportedError("it calls a Python function; rankrun watches its processes")
    else:
        words = [entrypoint, *args]
    known = (*_SAME_NAME, *_CONVERTED, *_WITHOUT_EFFECT, _PREFIX_FIELD)
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name not in known and value and value != field.default:
            raise gaps.UnsupportedError(f"rankrun has nothing like its {field.name}")
    for name in filter(os.environ.get, _UNSUPPORTED_VARIABLES):
        raise gaps.UnsupportedError(f"rankrun does not support {name}")
    if type(config.logs_specs) is not api.DefaultLogsSpecs:
        raise gaps.UnsupportedError(f"it has its own kind of logs, {type(config.logs_specs).__name__}")
    job = _describe("launch", {**_options(config), **_log_options(config.logs_specs)}, words)
    if prefix := getattr(config, _PREFIX_FIELD):
        job["environment"][_PREFIX_VARIABLE] = prefix
    return job


def _options(config: "Any") -> "dict[str, Any]":
    rendezvous, numa = dict(config.rdzv_configs), getattr(config, "numa_options", None)
    is_elastic = config.min_nodes != config.max_nodes
    return {
        **{name: getattr(config, name, None) for name in _SAME_NAME},
        **{n: ",".join(t.replace(",", ",,") for t in getattr(config, n, None) or ()) for n in _FILTERS},
        "nnodes": f"{config.min_nodes}:{config.max_nodes}" if is_elastic else config.max_nodes,
        "node_rank": rendezvous.pop("rank", None),
        "rdzv_id": config.run_id,
        "rdzv_conf": ",".join(f"{key}={value}" for key, value in rendezvous.items()),
        "numa_binding": numa and numa.affinity_mode.value,
    }


def _log_options(specs: "Any") -> "dict[str, Any]":
    def streams(choice: "Any") -> str:
        if isinstance(choice, dict):
            return ",".join(f"{local_rank}:{int(mask)}" for local_rank, mask in choice.items())
        return str(int(choice))

    directory = specs.root_log_dir
    if directory.startswith(os.path.join(tempfile.gettempdir(), "torchelastic_")):
        with contextlib.suppress(OSError):  # torch has just made it, unless it holds something
            os.rmdir(directory)
            directory = None
    return {
        "log_dir": directory,
        "redirects": streams(specs._redirects),
        "tee": streams(specs._tee),
        "local_ranks_filter": ",".join(map(str, specs._local_ranks_filter or ())),
    }


# Running the nested launcher


class _Takeover:
    """One launch. Once it `is_committed`, ranks may have run or a signal has come, so torchrun must not."""

    def __init__(self) -> None:
        self.is_committed = False
        self.result: dict[str, Any] = {"accepted": True, "exit_code": 1}
        self._launcher: subprocess.Popen[bytes] | None = None
        self._signals: list[int] = []

    def run(self, wrap: "IO[bytes]", job: "dict[str, Any]") -> None:
        _send(wrap, job)
        reply = json.loads(wrap.readline())
        if reply.get("why_not"):
            raise gaps.UnsupportedError(reply["why_not"])
        handled = job["options"].get("signals_to_handle", [""])[0].split(",")
        with _handling({*_PASSED_ON, *filter(None, map(str.strip, handled))}, self._pass_on) as is_handling:
            # In its own session the launcher gets each signal once. A second SIGINT would kill its ranks.
            answer, status = self._run_launcher(reply, new_session=is_handling)
        if answer.get("exit_code") is None:
            signum = self._signals[0] if self._signals and not self.is_committed else -status
            self.is_committed = self.is_committed or bool(self._signals)
            if not self.is_committed:
                raise gaps.UnsupportedError(
                    answer.get("why_not") or f"rankrun's launcher ended with {status}"
                )
            answer = {"accepted": False, "exit_code": 128 + signum if signum > 0 else status or 1}
        self.result = answer
        _send(wrap, answer)
        wrap.readline()  # the wrap launcher must know the result before this process exits

    def _run_launcher(self, reply: "dict[str, Any]", new_session: bool) -> "tuple[dict[str, Any], int]":
        """Returns the launcher's last answer and its exit status."""
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        ours, theirs = socket.socketpair()
        placeholder = _start_placeholder()
        assert placeholder.stdin
        with theirs, placeholder.stdin:
            self._launcher = subprocess.Popen(
                [*reply["argv"], str(theirs.fileno())],
                env=reply["environment"],
                pass_fds=[theirs.fileno(), placeholder.stdin.fileno()],
                start_new_session=new_session,
            )
        for signum in self._signals:
            self._launcher.send_signal(signum)
        answer: dict[str, Any] = {}
        with ours, ours.makefile("rb") as answers:  # the launcher stops the job if this is closed
            with contextlib.suppress(ConnectionError):  # it has died, as its status shows
                ours.sendall(json.dumps(reply["request"]).encode() + b"\n")
                for line in answers:
                    answer = json.loads(line)
                    self.is_committed = self.is_committed or answer["accepted"]
            status = self._launcher.wait()
        placeholder.kill()
        placeholder.wait()
        return answer, status

    def _pass_on(self, signum: int, _: object) -> None:
        self._signals.append(signum)
        if self._launcher:
            self._launcher.send_signal(signum)


def _start_placeholder() -> "subprocess.Popen[bytes]":
    """Starts a process that keeps our process group alive until its standard input is closed.

    A stopped command gets its grace period only while that group lives. The ranks need it even if this
    process is killed, as `subprocess.run` does at Ctrl-C.
    """
    script = f"trap '' {' '.join(name[3:] for name in _PASSED_ON)}; read line"
    return subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE)


@contextlib.contextmanager
def _handling(names: "set[str]", handler: "Callable[[int, object], None]") -> "Iterator[bool]":
    """Handles the signals within the block, and yields whether it can: only the main thread may."""
    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    previous = {signal.Signals[name]: signal.getsignal(signal.Signals[name]) for name in names}
    # A signal that is ignored stays so, and SIGUSR1 and SIGUSR2 stay with a caller that handles them.
    previous = {
        signum: was
        for signum, was in previous.items()
        if was not in (None, signal.SIG_IGN) and not (callable(was) and signum.name.startswith("SIGUSR"))
    }
    for signum in previous:
        signal.signal(signum, handler)
    try:
        yield True
    finally:
        for signum, was in previous.items():
            signal.signal(signum, was)


def _conclude(api: "Any", result: "dict[str, Any]", name: str) -> "dict[int, None]":
    """Returns or raises what torchrun would.

    The error is a `SystemExit` too. So a caller can handle it as usual, and otherwise exits with rankrun's
    code and no traceback.
    """
    code, ranks = result["exit_code"], result.get("ranks")
    if code == 0:
        return dict.fromkeys(ranks or ())
    fields: dict[str, Any]
    if result.get("is_interrupted"):
        signum = signal.Signals(code - 128)
        kind, fields = api.SignalException, {"sigval": signum}
    else:
        errors = sys.modules[api.ChildFailedError.__module__]
        failures = {rank: errors.ProcessFailure(rank, 0, code, "") for rank in ranks or (0,)}
        kind, fields = api.ChildFailedError, {"name": name, "failures": failures}
    members = {"__init__": SystemExit.__init__, "__str__": lambda _: f"the job ended with exit code {code}"}
    raise type(kind.__name__, (kind, SystemExit), {**members, **fields})(code)
