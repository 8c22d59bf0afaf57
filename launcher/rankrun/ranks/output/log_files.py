"""Log files, error files and the event log, in torchrun's formats. A disk failure never ends the job."""

import contextlib
import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable

from rankrun.core.plan import STDOUT, OutputOptions, Plan, StreamChoice
from rankrun.core.rank_state import RaisedException, RankState
from rankrun.core.tracebacks import exception_summary
from rankrun_preflight.userfiles import read_text


class LogFile:
    def __init__(self, path: str, on_error: Callable[[str, OSError], None]) -> None:
        self.path = path
        self._on_error = on_error
        self._lock = threading.Lock()
        self._descriptor: int | None = None
        try:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            on_error(path, error)

    def write(self, data: bytes) -> bool:
        """Returns whether all of `data` was written."""
        with self._lock:
            if self._descriptor is None:
                return False
            try:
                while data:
                    data = data[os.write(self._descriptor, data) :]
            except OSError as error:
                self._on_error(self.path, error)
            return not data

    def close(self) -> None:
        with self._lock:
            descriptor, self._descriptor = self._descriptor, None
        try:
            if descriptor is not None:
                os.close(descriptor)
        except OSError as error:  # a network file system may report a full disk only now
            self._on_error(self.path, error)


class LogDirectory:
    """The logs of one launcher's attempts: `<log-dir>/<rendezvous id>_<random>/attempt_<n>/<local rank>/`.

    `temp_dir` is set if the directory holds only error files, and is to be removed at the end.
    """

    def __init__(self, output: OutputOptions, rendezvous_id: str, say: Callable[[str], None]) -> None:
        self._say = say
        self._has_warned = False
        self.temp_dir: str | None = None
        self._root: str | None = None
        if output.log_dir == os.devnull:
            return
        writes_logs = output.redirects != StreamChoice() or output.tee != StreamChoice() or output.filters
        try:
            base = output.log_dir or tempfile.mkdtemp(prefix="torchelastic_")
            self.temp_dir = None if output.log_dir or writes_logs else base
            os.makedirs(base, exist_ok=True)
            self._root = tempfile.mkdtemp(prefix=f"{rendezvous_id.replace(os.sep, '_')[:200]}_", dir=base)
        except OSError as error:
            self._warn_once(output.log_dir or "a temporary directory", error)
        if self._root and writes_logs and not output.log_dir:
            say(f"logs are in {self._root}")

    def rank_log(self, attempt: int, local_rank: int, stream: int) -> LogFile | None:
        return self._open(self._path(attempt, str(local_rank), f"{_name(stream)}.log"))

    def filtered_log(self, attempt: int, stream: int) -> LogFile | None:
        return self._open(self._path(attempt, f"filtered_{_name(stream)}.log"))

    def error_file(self, attempt: int, local_rank: int) -> str:
        return self._path(attempt, str(local_rank), "error.json")

    def close(self) -> None:
        if self.temp_dir:
            with contextlib.suppress(OSError):
                shutil.rmtree(self.temp_dir)

    def _open(self, path: str) -> LogFile | None:
        return LogFile(path, self._warn_once) if path else None

    def _path(self, attempt: int, *parts: str) -> str:
        if self._root is None:
            return ""
        path = os.path.join(self._root, f"attempt_{attempt}", *parts)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        except OSError as error:
            self._warn_once(path, error)
            return ""
        return path

    def _warn_once(self, path: str, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._say(
                f"cannot write {path}: {error.strerror}. The job continues, with that output on the console"
            )


def _name(stream: int) -> str:
    return "stdout" if stream == STDOUT else "stderr"


# The records that tools built around torchrun read: `@record`'s error file, and the event log.


def read_error_file(path: str) -> RaisedException | None:
    try:
        record = json.loads(read_text(path))["message"]
        text = record if isinstance(record, str) else record["message"]
        traceback = text if isinstance(record, str) else record["extraInfo"]["py_callstack"]
        return RaisedException(text.partition(":")[0][:80], traceback.rstrip(), shown=traceback != text)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def write_error_file(path: str, message: str, traceback: str, exit_code: int) -> None:
    extra = {"py_callstack": traceback, "timestamp": str(int(time.time()))}
    with contextlib.suppress(OSError), open(path, "w") as file:
        json.dump({"message": {"message": message, "extraInfo": extra, "errorCode": exit_code}}, file)


def complete_error_file(path: str, raised: RaisedException) -> None:
    """Writes what `@record` would have, for a script that does not use it."""
    if path and not os.path.exists(path):
        write_error_file(path, exception_summary(raised.traceback), raised.traceback, raised.exit_code)


def worker_event(plan: Plan, node_rank: int, attempt: int, state: RankState) -> str:
    """One line of torchelastic's event log, for a rank that has exited."""
    if state.stopped_by_us:
        status = "TERMINATED"
    elif state.failed:
        status = "FAILED"
    else:
        status = "SUCCEEDED"
    metadata = {
        "run_id": plan.rendezvous.id,
        "global_rank": state.rank,
        "group_rank": node_rank,
        "worker_id": str(state.pid),
        "role": plan.role,
        "hostname": state.host,
        "state": status,
        "raw_error": exception_summary(state.raised.traceback) if state.raised else None,
        "agent_restarts": attempt,
    }
    event = {"name": f"torchelastic.worker.status.{status}", "source": "WORKER", "metadata": metadata}
    return json.dumps({**event, "timestamp": int(time.time() * 1000)})
