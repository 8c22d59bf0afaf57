"""The hub's local cache, read directly because huggingface_hub is slow to import."""

import os
from contextlib import suppress

from rankrun_preflight.userfiles import UnreadableFileError, read_text


def hub_home() -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return _expanded(os.environ.get("HF_HOME") or default)


def cached_snapshot(repository: str, revision: str) -> str:
    """The folder of that revision, or "" if none is cached."""
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    cache = _expanded(named) if named else os.path.join(hub_home(), "hub")
    root = os.path.join(cache, "models--" + repository.replace("/", "--"))
    with suppress(UnreadableFileError):  # a commit's hash has no ref
        revision = read_text(os.path.join(root, "refs", revision), 1024).strip()
    snapshot = os.path.join(root, "snapshots", revision)
    return snapshot if os.path.isdir(snapshot) else ""


def _expanded(path: str) -> str:
    return os.path.expandvars(os.path.expanduser(path))
