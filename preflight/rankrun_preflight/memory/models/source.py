"""Where a model's files are: a path, the hub's cache, or the hub."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from ...spelling import did_you_mean, nearest
from .config import Config
from .errors import HubUnavailableError, ModelError
from .hub_cache import cached_snapshot
from .parsing import read_config

CONFIG, PIPELINE_INDEX = "config.json", "model_index.json"
_HUB_NAME = re.compile(r"((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?:@(\w[\w./-]{0,199}))?", re.ASCII)
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".gguf")
_FILE_ENDINGS = (".json", ".yaml", ".yml", ".toml", *_WEIGHT_ENDINGS)


@dataclass(frozen=True)
class Source:
    folder: str = ""  # "" if no file but the config is known to be the model's
    fetch: Callable[[str], Config | None] | None = None  # for a config that the folder lacks

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name) if self.folder else ""

    def config(self, name: str) -> Config | None:
        if os.path.isfile(self.path(name)):
            return read_config(self.path(name))
        return self.fetch(name) if self.fetch else None


def locate(name: str, offline: bool) -> tuple[Config, Source]:
    """The model's main config, and where the rest of it is."""
    if not name.strip():
        raise ModelError("the model's name is empty: give a config.json, its folder or a hub name")
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return _in_folder(path), Source(path)
    if os.path.exists(path):
        return _from_file(path)
    match = _HUB_NAME.fullmatch(name)
    if not match or ".." in name or name.lower().endswith(_FILE_ENDINGS):
        raise _no_such_path(path)
    return _on_hub(name, match[1], match[2] or "main", offline)


def _from_file(path: str) -> tuple[Config, Source]:
    if path.endswith(_WEIGHT_ENDINGS):
        raise ModelError(f"{path} holds weights; give the model's config.json, or the folder that has both")
    config = read_config(path)
    # Weights that lie beside a file of another name may be another model's.
    is_own = os.path.basename(path) in (CONFIG, PIPELINE_INDEX) or config.is_pipeline
    return config, Source((os.path.dirname(path) or ".") if is_own else "")


def _in_folder(folder: str) -> Config:
    source = Source(folder)
    if config := source.config(PIPELINE_INDEX) or source.config(CONFIG):
        return config
    adapter = source.config("adapter_config.json")
    base = adapter.text("base_model_name_or_path") if adapter else ""
    hint = f"; it holds an adapter, so give its base model, {base[:200]}" if base else ""
    raise ModelError(f"the folder {folder} has no {CONFIG} or {PIPELINE_INDEX}{hint}")


def _on_hub(name: str, repository: str, revision: str, offline: bool) -> tuple[Config, Source]:
    offline = offline or os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")

    def fetch(file: str) -> Config | None:
        from .hub import fetch_config  # urllib takes longer to import than a local answer takes

        return fetch_config(repository, revision, file)

    cache = Source(cached_snapshot(repository, revision))
    source = Source(cache.folder, None if offline else fetch)
    if config := cache.config(PIPELINE_INDEX) or cache.config(CONFIG):
        return config, source
    if "@" not in name and _resembles_a_path(name):
        raise ModelError(f"{_no_such_path(name)} (for the hub's model of that name, write {name}@main)")
    if offline:
        raise HubUnavailableError(
            f"{name} is no file or folder and is not in the hub's cache, and the hub is not asked offline"
        )
    config = fetch(CONFIG)
    if config is None or not config.model_type:  # some pipelines keep a stub of that name
        config = fetch(PIPELINE_INDEX) or config
    if config is None:
        raise ModelError(f"{name} on the hub has no {CONFIG} or {PIPELINE_INDEX}")
    return config, source


def _resembles_a_path(name: str) -> bool:
    first, _, rest = name.partition("/")
    if rest and os.path.isdir(first):
        return True
    entries = [entry for entry in _entries(".") if entry.endswith(".json") or os.path.isdir(entry)]
    if rest:
        return any(os.path.exists(os.path.join(entry, rest)) for entry in entries if nearest(first, [entry]))
    return nearest(first, [entry.removesuffix(".json") for entry in entries], cutoff=0.8) is not None


def _no_such_path(path: str) -> ModelError:
    folder, name = os.path.split(path.rstrip("/"))
    if folder and not os.path.isdir(folder):
        folder, name = os.path.split(folder)
    return ModelError(f"no such file or folder: {path}{did_you_mean(name[:255], _entries(folder or '.'))}")


def _entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)[:1000]
    except (OSError, ValueError):
        return []
