"""Switches experiment trackers off, so that they neither log nor wait for a service."""

import os
from functools import partial, wraps
from typing import Any

from rankrun.rehearsal.worker.imports import after_import

_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",  # it downloads in native code, past the diversion
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"}
_FOLDERS = ("COMET_OFFLINE_DIRECTORY", "TRACKIO_DIR")
_REMOTE = """MLFLOW_RUN_ID MLFLOW_EXPERIMENT_ID MLFLOW_REGISTRY_URI
    TRACKIO_SPACE_ID TRACKIO_DATASET_ID TRACKIO_BUCKET_ID TRACKIO_SERVER_URL TRACKIO_WEBHOOK_URL"""

# An argument beats the environment: the module, the function, and the arguments that it gets instead.
_OVERRULED: list[tuple[str, str, dict[str, Any]]] = [
    ("wandb", "init", {"mode": "disabled"}),
    ("swanlab", "init", {"mode": "disabled"}),
    ("comet_ml", "start", {"online": False}),
    ("trackio", "init", dict.fromkeys(("space_id", "dataset_id", "bucket_id", "server_url", "webhook_url"))),
]
_SKIPPED = [("wandb", "login"), ("swanlab", "login"), ("comet_ml", "login"), ("mlflow", "set_tracking_uri")]


def switch_off_by_environment(folder: str, allows_network: bool) -> None:
    os.environ.update(_OFF if allows_network else _OFF | _OFFLINE)
    os.environ.update({name: os.path.join(folder, name.lower()) for name in _FOLDERS})
    os.environ["MLFLOW_TRACKING_URI"] = f"file://{folder}/mlflow"
    for name in _REMOTE.split():
        os.environ.pop(name, None)


def switch_off_on_import() -> None:
    for module, name, overruled in _OVERRULED:
        after_import(module, partial(_overrule, name, overruled))
    for module, name in _SKIPPED:
        after_import(module, partial(_skip, name))
    after_import("aim.sdk.repo_utils", _give_aim_a_repository)


def _give_aim_a_repository(module: Any) -> None:
    """Aim has no offline mode, and writes in native code."""
    get_repo = module.get_repo
    module.get_repo = lambda repo: get_repo(os.path.join(os.environ["TMPDIR"], "aim"))


def _overrule(name: str, overruled: dict[str, Any], module: Any) -> None:
    if function := getattr(module, name, None):

        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            return function(*arguments, **{key: overruled.get(key, value) for key, value in options.items()})

        setattr(module, name, call)


def _skip(name: str, module: Any) -> None:
    setattr(module, name, lambda *arguments, **options: True)
