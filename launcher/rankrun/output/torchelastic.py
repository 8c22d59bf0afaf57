"""The records that tools built around torchrun read: `@record`'s error file, and the event log."""

import contextlib
import json
import os
import time

from rankrun.diagnose.facts import Raised, RankState
from rankrun.diagnose.tracebacks import summary
from rankrun.plan import Plan
from rankrun_preflight.textfile import read_text


def read_error_file(path: str) -> Raised | None:
    try:
        record = json.loads(read_text(path))["message"]
        text = record if isinstance(record, str) else record["message"]
        traceback = text if isinstance(record, str) else record["extraInfo"]["py_callstack"]
        return Raised(text.partition(":")[0][:80], traceback.rstrip(), shown=traceback != text)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def write_error_file(path: str, message: str, traceback: str, exit_code: int) -> None:
    extra = {"py_callstack": traceback, "timestamp": str(int(time.time()))}
    with contextlib.suppress(OSError), open(path, "w") as file:
        json.dump({"message": {"message": message, "extraInfo": extra, "errorCode": exit_code}}, file)


def complete_error_file(path: str, raised: Raised) -> None:
    """Writes what `@record` would have, for a script that does not use it."""
    if path and not os.path.exists(path):
        write_error_file(path, summary(raised.traceback), raised.traceback, raised.exit_code)


def worker_event(plan: Plan, node_rank: int, attempt: int, state: RankState) -> str:
    status = "TERMINATED" if state.stopped_by_us else "FAILED" if state.failed else "SUCCEEDED"
    metadata = {
        "run_id": plan.rendezvous.id,
        "global_rank": state.rank,
        "group_rank": node_rank,
        "worker_id": str(state.pid),
        "role": plan.role,
        "hostname": state.host,
        "state": status,
        "raw_error": summary(state.raised.traceback) if state.raised else None,
        "agent_restarts": attempt,
    }
    event = {"name": f"torchelastic.worker.status.{status}", "source": "WORKER", "metadata": metadata}
    return json.dumps({**event, "timestamp": int(time.time() * 1000)})
