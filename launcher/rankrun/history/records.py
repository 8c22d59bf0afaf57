"""One JSON file for each job. History is a courtesy: whatever goes wrong with it, there is just none."""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import NamedTuple

from rankrun.history.snapshot import Snapshot
from rankrun.runs.state import keyed_path, write_keyed
from rankrun_preflight.textfile import read_text

FORMAT = 1
_FOLDER = "last-good"


class Record(NamedTuple):
    run_id: str
    time: int
    snapshot: Snapshot


def remember(key: str, snapshot: Snapshot, run_id: str, environ: Mapping[str, str]) -> None:
    document = {"format": FORMAT, "run_id": run_id, "time": int(time.time()), "snapshot": asdict(snapshot)}
    with contextlib.suppress(OSError, ValueError):
        write_keyed(keyed_path(environ, _FOLDER, key), json.dumps(document, indent=1))


def recall(key: str, environ: Mapping[str, str]) -> Record | None:
    try:
        path = keyed_path(environ, _FOLDER, key)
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
