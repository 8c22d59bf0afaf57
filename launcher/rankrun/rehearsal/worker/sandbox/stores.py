"""Diverts TensorStore, through which Orbax writes checkpoints. Its paths are deep within a specification."""

import os
from typing import Any

from rankrun.rehearsal.worker.sandbox import overlay, writing

_WRITING_OPTIONS = ("write", "create", "delete_existing")


def divert(tensorstore: Any) -> None:
    def diverting(function: Any) -> Any:
        def open_diverted(spec: Any, **options: Any) -> Any:
            is_native = isinstance(spec, tensorstore.Spec | tensorstore.KvStore.Spec)
            given = spec.to_json() if is_native else spec
            settings = given | options if isinstance(given, dict) else options
            located = _relocated(given, writes=any(settings.get(name) for name in _WRITING_OPTIONS))
            return function(spec if located == given else located, **options)

        return open_diverted

    tensorstore.open = diverting(tensorstore.open)
    tensorstore.KvStore.open = staticmethod(diverting(tensorstore.KvStore.open))


def _relocated(spec: Any, writes: bool) -> Any:
    if isinstance(spec, str) and spec.startswith("file://"):
        return "file://" + _store_at(spec.removeprefix("file://"), writes)
    if not isinstance(spec, dict):
        return spec
    if spec.get("driver") == "file" and spec.get("path"):
        return spec | {"path": _store_at(spec["path"], writes)}
    return {key: _relocated(value, writes) for key, value in spec.items()}


def _store_at(path: str, writes: bool) -> str:
    if writes:
        os.makedirs(path, exist_ok=True)
        location = writing.writable(path, keeps=False)
    else:
        location = _nearest(os.path.abspath(path))
    return location + ("/" if path.endswith("/") else "")


def _nearest(path: str) -> str:
    """A store of keys is opened without saying what for. One that is not there can only be written."""
    parent, name = os.path.split(path)
    if not os.path.exists(path):
        return f"{overlay.find(parent).shadow if os.path.exists(parent) else _nearest(parent)}/{name}"
    return overlay.find(path).location
