"""Finds a model's files: at a path, in the Hugging Face cache, or on the hub.

The cache is read directly, because huggingface_hub is slow to import.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from rankrun_preflight.memory.models.config import HubUnavailableError, ModelConfig, ModelError, read_config
from rankrun_preflight.spelling import did_you_mean, nearest
from rankrun_preflight.userfiles import UnreadableFileError, read_text

CONFIG, PIPELINE_INDEX = "config.json", "model_index.json"
_HUB_NAME = re.compile(r"((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?:@(\w[\w./-]{0,199}))?", re.ASCII)
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".gguf")
_FILE_ENDINGS = (".json", ".yaml", ".yml", ".toml", *_WEIGHT_ENDINGS)


@dataclass(frozen=True)
class Source:
    """Where a model's other files are."""

    directory: str = ""  # "" if no file but the config is known to be the model's
    fetch: Callable[[str], ModelConfig | None] | None = None  # for a config that the directory lacks

    def path(self, name: str) -> str:
        return os.path.join(self.directory, name) if self.directory else ""

    def config(self, name: str) -> ModelConfig | None:
        if os.path.isfile(self.path(name)):
            return read_config(self.path(name))
        return self.fetch(name) if self.fetch else None


def locate(name: str, offline: bool) -> tuple[ModelConfig, Source]:
    """The model's main config, and where its other files are."""
    if not name.strip():
        raise ModelError("the model's name is empty: give a config.json, its directory or a hub name")
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return _in_directory(path), Source(path)
    if os.path.exists(path):
        return _from_file(path)
    match = _HUB_NAME.fullmatch(name)
    if not match or ".." in name or name.lower().endswith(_FILE_ENDINGS):
        raise _no_such_path(path)
    return _on_hub(name, match[1], match[2] or "main", offline)


def _from_file(path: str) -> tuple[ModelConfig, Source]:
    if path.endswith(_WEIGHT_ENDINGS):
        raise ModelError(
            f"{path} holds weights; give the model's config.json, or the directory that has both"
        )
    config = read_config(path)
    # Weights next to a config with another file name may belong to another model.
    is_own = os.path.basename(path) in (CONFIG, PIPELINE_INDEX) or config.is_pipeline
    return config, Source((os.path.dirname(path) or ".") if is_own else "")


def _in_directory(directory: str) -> ModelConfig:
    source = Source(directory)
    if config := source.config(PIPELINE_INDEX) or source.config(CONFIG):
        return config
    adapter = source.config("adapter_config.json")
    base = adapter.text("base_model_name_or_path") if adapter else ""
    hint = f"; it holds an adapter, so give its base model, {base[:200]}" if base else ""
    raise ModelError(f"the directory {directory} has no {CONFIG} or {PIPELINE_INDEX}{hint}")


def _on_hub(name: str, repository: str, revision: str, offline: bool) -> tuple[ModelConfig, Source]:
    offline = offline or os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")

    def fetch(file: str) -> ModelConfig | None:
        from rankrun_preflight.memory.models.hub import (
            fetch_config,  # importing urllib takes longer than a whole local estimate
        )

        return fetch_config(repository, revision, file)

    cache = Source(cached_snapshot(repository, revision))
    source = Source(cache.directory, None if offline else fetch)
    if config := cache.config(PIPELINE_INDEX) or cache.config(CONFIG):
        return config, source
    if "@" not in name and _resembles_a_path(name):
        raise ModelError(f"{_no_such_path(name)} (for the hub's model of that name, write {name}@main)")
    if offline:
        raise HubUnavailableError(
            f"{name} is not a file or directory, is not in the hub's cache, and cannot be downloaded offline"
        )
    config = fetch(CONFIG)
    if config is None or not config.model_type:  # some diffusers pipelines have a stub config.json
        config = fetch(PIPELINE_INDEX) or config
    if config is None:
        raise ModelError(f"{name} on the hub has no {CONFIG} or {PIPELINE_INDEX}")
    return config, source


def _resembles_a_path(name: str) -> bool:
    """Whether a name is more likely a mistyped local path than a model on the hub."""
    first, _, rest = name.partition("/")
    if rest and os.path.isdir(first):
        return True
    entries = [entry for entry in _entries(".") if entry.endswith(".json") or os.path.isdir(entry)]
    if rest:
        return any(os.path.exists(os.path.join(entry, rest)) for entry in entries if nearest(first, [entry]))
    return nearest(first, [entry.removesuffix(".json") for entry in entries], cutoff=0.8) is not None


def _no_such_path(path: str) -> ModelError:
    directory, name = os.path.split(path.rstrip("/"))
    if directory and not os.path.isdir(directory):
        directory, name = os.path.split(directory)
    return ModelError(
        f"no such file or directory: {path}{did_you_mean(name[:255], _entries(directory or '.'))}"
    )


def _entries(directory: str) -> list[str]:
    try:
        return os.listdir(directory)[:1000]
    except (OSError, ValueError):
        return []


# The hub's local cache.


def hub_home() -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return _expanded(os.environ.get("HF_HOME") or default)


def cached_snapshot(repository: str, revision: str) -> str:
    """The directory of that revision, or "" if none is cached."""
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    cache = _expanded(named) if named else os.path.join(hub_home(), "hub")
    root = os.path.join(cache, "models--" + repository.replace("/", "--"))
    with suppress(UnreadableFileError):  # a commit's hash has no ref
        revision = read_text(os.path.join(root, "refs", revision), 1024).strip()
    snapshot = os.path.join(root, "snapshots", revision)
    return snapshot if os.path.isdir(snapshot) else ""


def _expanded(path: str) -> str:
    return os.path.expandvars(os.path.expanduser(path))
