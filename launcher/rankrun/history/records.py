"""One JSON file for each job. History is a courtesy: whatever goes wrong with it, there is just none."""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import NamedTuple

from rankrun.history.snapshot import Snapshot
from rankrun.runs.state import make_private, state_folder
from rankrun.writing import write_whole
from rankrun_preflight.textfile import read_text

FORMAT = 1
MAX_RECORDS = 200
# The folder may be shared with other files, which pruning must never touch.
_OWN_FILE = r"[0-9a-f]{32}\.json(\.[0-9a-f]{16}\.part)?"


class Record(NamedTuple):
    run_id: str
    time: int
    snapshot: Snapshot


def remember(key: str, snapshot: Snapshot, run_id: str, environ: Mapping[str, str]) -> None:
    with contextlib.suppress(OSError, ValueError):
        path = _path(key, environ)
        folder = os.path.dirname(path)
        make_private(folder)
        document = {
            "format": FORMAT,
            "run_id": run_id,
            "time": int(time.time()),
            "snapshot": asdict(snapshot),
        }
        write_whole(path, json.dumps(document, indent=1))
        _prune(folder)


def recall(key: str, environ: Mapping[str, str]) -> Record | None:
    try:
        path = _path(key, environ)
        if not os.path.isfile(path):
            return None
        document = json.loads(read_text(path))
        if document["format"] != FORMAT:
            return None
        parts = {part.name: document["snapshot"][part.name] for part in fields(Snapshot)}
        tables = [part for name, part in parts.items() if name != "script_digest"]
        if not all(isinstance(value, str) for table in tables for value in table.values()):
            return None
        time.localtime(document["time"])  # raises for a time that could not be shown
        return Record(str(document["run_id"]), int(document["time"]), Snapshot(**parts))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def _path(key: str, environ: Mapping[str, str]) -> str:
    name = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:32]
    return os.path.join(state_folder(environ), "last-good", f"{name}.json")


def _prune(folder: str) -> None:
    paths = [os.path.join(folder, name) for name in os.listdir(folder) if re.fullmatch(_OWN_FILE, name)]
    if len(paths) > MAX_RECORDS:
        for path in sorted(paths, key=os.path.getmtime)[:-MAX_RECORDS]:
            os.unlink(path)
