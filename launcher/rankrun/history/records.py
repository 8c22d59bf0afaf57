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
        os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
        os.makedirs(folder, 0o700, exist_ok=True)
        document = {
            "format": FORMAT,
            "run_id": run_id,
            "time": int(time.time()),
            "snapshot": asdict(snapshot),
        }
        _write(path, json.dumps(document, indent=1))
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
    folder = os.path.expanduser(environ.get("RANKRUN_STATE_DIR", ""))
    if not folder:
        state = environ.get("XDG_STATE_HOME", "")
        if not os.path.isabs(state):  # as the XDG specification asks
            state = os.path.join(environ.get("HOME") or os.path.expanduser("~"), ".local", "state")
        if not os.path.isabs(state):
            raise ValueError("this user has no home folder")
        folder = os.path.join(state, "rankrun")
    name = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:32]
    return os.path.join(folder, "last-good", f"{name}.json")


def _write(path: str, text: str) -> None:
    """Hosts that share a home folder write at once; a reader sees one whole record."""
    draft = f"{path}.{os.urandom(8).hex()}.part"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "w") as file:
            file.write(text)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def _prune(folder: str) -> None:
    paths = [os.path.join(folder, name) for name in os.listdir(folder) if re.fullmatch(_OWN_FILE, name)]
    if len(paths) > MAX_RECORDS:
        for path in sorted(paths, key=os.path.getmtime)[:-MAX_RECORDS]:
            os.unlink(path)
