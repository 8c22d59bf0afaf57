"""Connects to a running Ray cluster, or says quickly why not, and reads its nodes."""

import json
import logging
import os
import socket
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from rankrun.platforms.ray.placement import Node, Refusal, last_words
from rankrun_preflight.guard import Guard

# How the working folder gets to the nodes.

LEAVE_OUT = "list what the job does not need in .rayignore, and read data from storage that the nodes share."


def within_shipped(folder: Path, environ: Mapping[str, str]) -> str | None:
    """Where `folder` is in the one that `ray job submit` has shipped already, if it is."""
    job = json.loads(environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    if not (job.get("runtime_env") or {}).get("working_dir") or "working_dir_files" not in folder.parts[:-1]:
        return None
    return str(Path(*folder.parts[folder.parts.index("working_dir_files") + 2 :]))


def check_size(folder: Path, environ: Mapping[str, str]) -> None:
    """Ray would find out too, but only after it has hashed and zipped everything."""
    sizes: Counter[str] = Counter()

    def weigh(path: Path) -> None:
        if path.is_file():
            sizes[path.relative_to(folder).parts[0]] += path.stat().st_size

    # These are private, and in another version Ray's own error must do.
    with Guard("the weighing of the working folder") as guard:
        from ray._private import ray_constants
        from ray._private.runtime_env import packaging

        limit = packaging.GCS_STORAGE_MAX_SIZE
        packaging._dir_travel(
            folder,
            [packaging._get_excludes(folder, ray_constants.get_runtime_env_default_excludes())],
            weigh,
            include_gitignore=environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") != "1",
            logger=logging.getLogger(__name__),
        )
    if not guard.fault and sizes.total() >= limit:
        largest = "\n".join(f"{_mib(size):>12}  {name}" for name, size in sizes.most_common(5))
        raise Refusal(
            "ray-folder-unshipped",
            f"{folder} holds {_mib(sizes.total())}, and Ray ships at most {_mib(limit)}\n{largest}",
            LEAVE_OUT,
        )


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"


_CONNECT_SECONDS = 5
_SUBMIT = "run rankrun on a node of the cluster, or through `ray job submit --working-dir . -- rankrun ...`."
_START = "start one with `ray start --head`, or set RAY_ADDRESS to its head's HOST:PORT."


@dataclass(frozen=True)
class Cluster:
    """`subfolder` is the working folder's place in the shipped one."""

    subfolder: str
    may_grow: bool


def connect() -> Cluster:
    try:
        import ray
    except ImportError as error:
        raise Refusal(
            "ray-not-installed",
            f"Ray cannot be imported here: {error}",
            f"run `{sys.executable} -m pip install ray`, in the cluster's version.",
        ) from error
    address = os.environ.get("RAY_ADDRESS") or "auto"
    if not address.startswith("ray://"):
        _check_address(address)
    folder = Path.cwd()
    subfolder = within_shipped(folder, os.environ)
    if subfolder is None:
        check_size(folder, os.environ)
        # Lets our folder replace a submitted job's. The rest of its runtime environment stays.
        os.environ["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"
    try:
        ray.init(
            address,
            runtime_env=None if subfolder else {"working_dir": str(folder)},
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    except Exception as error:
        raise _explain(error) from error
    return Cluster(subfolder or ".", _may_grow())


def living_nodes() -> list[Node]:
    import ray

    return [
        Node(node["NodeManagerHostname"], node["Resources"], node.get("Labels") or {}, node["NodeID"])
        for node in ray.nodes()
        if node["Alive"]
    ]


def _check_address(address: str) -> None:
    """Ray itself retries each of these for minutes, and for "local" it starts a new cluster."""
    host, _, port = address.rpartition(":")
    if "://" in address:
        raise Refusal("ray-outside-cluster", "RAY_ADDRESS is a dashboard's, which takes only jobs", _SUBMIT)
    if address != "auto":
        if not host or not port.isdecimal() or int(port) > 65535:
            raise Refusal("ray-no-cluster", f"RAY_ADDRESS={address} names no running Ray cluster", _START)
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except OSError as error:
            raise Refusal(
                "ray-no-cluster", f"no Ray cluster answers at {address}: {error}", _START
            ) from error
    if any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        return
    here = socket.gethostname()
    if address == "auto":
        raise Refusal("ray-no-cluster", f"Ray is not running on {here}", f"{_START} If one runs, {_SUBMIT}")
    raise Refusal("ray-outside-cluster", f"{here} is not a node of the Ray cluster at {address}", _SUBMIT)


def _explain(error: Exception) -> Refusal:
    # By name, since older versions lack these classes.
    kind = type(error).__name__
    if kind == "AuthenticationError" or "authentication token" in str(error).lower():
        return Refusal(
            "ray-token-refused",
            "the Ray cluster did not let us in: its token is missing here, or wrong",
            "put what `ray get-auth-token` prints on the head in ~/.ray/auth_token, RAY_AUTH_TOKEN or the\n"
            "file that RAY_AUTH_TOKEN_PATH names. RAY_AUTH_MODE must be the same as the cluster's.",
        )
    if kind == "RuntimeEnvSetupError":
        message = f"Ray could not ship the working folder\n{last_words(error)}"
        return Refusal("ray-folder-unshipped", message, LEAVE_OUT)
    message = f"could not connect to the Ray cluster\n{last_words(error)}"
    return Refusal("ray-no-cluster", message, "see whether `ray status` works here.")


def _may_grow() -> bool:
    """Ray has no call for this. Autoscalers put their nodes in groups, and `ray up` leaves its file."""
    grouped = any(node.labels.get("ray.io/node-group") for node in living_nodes())
    return grouped or os.path.exists(os.path.expanduser("~/ray_bootstrap_config.yaml"))
