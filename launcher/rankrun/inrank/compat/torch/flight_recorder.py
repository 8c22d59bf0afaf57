"""Reads torch's Flight Recorder, which knows which collectives have not finished.

Its counters are cheap to read, and need no CUDA call. Reading its entries holds the GIL for 30 ms and queries
the CUDA event of each unfinished collective, so that is done only where it is safe.
"""

import ctypes
import functools
import os
import pickle
import re
import sys
from typing import Any, NamedTuple

from .. import release_of

_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_BLOCKING_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_DEFAULT_SIZE = "2000"
_FIRST_WITH_COUNTERS = (2, 5)
_FIRST_ON_BY_DEFAULT = (2, 8)
_THREAD_LOCAL_CAPTURE = 1
_TRANSFER = re.compile(r"nccl:(send|recv) \d+(?:->|<-)(\d+)")

# Whether a CUDA graph has captured a call. A captured send or recv leaves an event that must not be queried.
has_captured = False


class Unfinished(NamedTuple):
    """An unfinished call in a process group.

    For a send or recv, `transfer` holds whether it sends, and the peer's rank in the group. A call is
    `queued` if it was issued after the earliest unfinished one, and not in the same batch.
    """

    group: str
    transfer: "tuple[bool, int] | None"
    queued: bool


def turn_on(version: str) -> None:
    """Turns the Flight Recorder on in releases where it is off by default, unless the user has set its size.

    `putenv` keeps the environment variable out of the script's `os.environ`.
    """
    is_chosen = any(name in os.environ for name in _SIZE_VARIABLES)
    if _FIRST_WITH_COUNTERS <= release_of(version) < _FIRST_ON_BY_DEFAULT and not is_chosen:
        os.putenv(_SIZE_VARIABLES[1], _DEFAULT_SIZE)


def why_off(backend: str, version: str) -> str:
    """Why the Flight Recorder does not record a device backend, or an empty string if it does."""
    if backend != "nccl":
        return f"it does not record the {backend} backend"
    if release_of(version) < _FIRST_WITH_COUNTERS:
        return f"it has no counters in torch {version}"
    for names, values in ((_SIZE_VARIABLES, "0"), (_BLOCKING_VARIABLES, "1 y yes t true")):
        name = next((name for name in names if name in os.environ), "")
        if os.environ.get(name, "").strip().lower() in values.split():
            return f"{name}={os.environ[name]} turns it off"
    return ""


def counters(on_device: bool) -> "dict[str, dict[str, int]]":
    """The counters of each process group that it has seen, by the group's id."""
    dump = _dump(on_device)
    return dict(pickle.loads(dump(False, False, True)).get("pg_status", {})) if dump else {}


def calls_behind_on_cpu() -> "dict[str, int]":
    """For each gloo group, how many calls follow its earliest unfinished one.

    This needs the entries, because gloo's threads finish calls in any order.
    """
    newest: dict[str, int] = {}
    behind = {}
    for entry in reversed(_entries(on_device=False)):
        name = entry["process_group"][0]
        newest.setdefault(name, entry["collective_seq_id"])
        if not entry["retired"]:
            behind[name] = newest[name] - entry["collective_seq_id"]
    return behind


def unfinished_on_device() -> "list[Unfinished] | None":
    """The unfinished NCCL calls in the order of issue, or None if they cannot be read safely."""
    if has_captured or not _ignores_captures():
        return None
    calls = _unfinished_calls(_entries(on_device=True))
    found = []
    for index, call in enumerate(calls):
        for entry in call:
            transfer = _TRANSFER.match(entry["profiling_name"])
            if entry["is_p2p"] and not transfer:
                return None
            ends = (transfer[1] == "send", int(transfer[2])) if transfer else None
            found.append(Unfinished(entry["process_group"][0], ends, queued=index > 0))
    return found


def _unfinished_calls(entries: "list[dict[str, Any]]") -> "list[list[dict[str, Any]]]":
    """Groups the entries into calls, and returns the unfinished ones.

    A batch has one entry for each send or recv, which is never marked as finished, and then one that holds
    the state of the whole batch.
    """
    calls: list[tuple[list[dict[str, Any]], dict[str, Any]]] = []
    for entry in entries:
        last = calls[-1][1] if calls else {}
        is_next = last.get("is_p2p") and all(last[key] == entry[key] for key in ("pg_id", "p2p_seq_id"))
        if is_next and entry["is_p2p"]:
            calls[-1] = ([*calls[-1][0], entry], entry)
        elif is_next and entry["profiling_name"] == "nccl:coalesced" and entry["op_id"] == last["op_id"]:
            calls[-1] = (calls[-1][0], entry)
        else:
            calls.append(([entry], entry))
    return [parts for parts, whole in calls if whole["state"] != "completed" and not whole["retired"]]


@functools.cache
def _ignores_captures() -> bool:
    """Lets this thread query events while another captures a CUDA graph, as torch's watchdog does.

    Returns whether that worked. In the default mode such a query would invalidate the capture, and on ROCm it
    does so in every mode.
    """
    if sys.modules["torch"].version.hip:
        return False
    mode = ctypes.c_int(_THREAD_LOCAL_CAPTURE)
    return bool(ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == 0)


def _entries(on_device: bool) -> "list[dict[str, Any]]":
    return list(pickle.loads(_dump(on_device)(True, False, False))["entries"])


def _dump(on_device: bool) -> Any:
    c10d = sys.modules["torch"]._C._distributed_c10d
    return getattr(c10d, "_dump_nccl_trace" if on_device else "_dump_fr_trace", None)
