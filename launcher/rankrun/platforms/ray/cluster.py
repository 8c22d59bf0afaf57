"""Everything that rankrun asks of a Ray cluster: a connection, the working directory, and a reservation."""

import asyncio
import itertools
import json
import logging
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from rankrun._version import __version__
from rankrun.platforms.ray import actor, placement
from rankrun.platforms.ray.placement import Bundle, Node, Refusal, Request, error_summary
from rankrun_preflight.guard import Guard
from rankrun_preflight.ranksets import name_hosts

_CONNECT_SECONDS = 5
_SUBMIT_FIX = (
    "run rankrun on a node of the cluster, or through `ray job submit --working-dir . -- rankrun ...`."
)
_START_FIX = "start one with `ray start --head`, or set RAY_ADDRESS to its head's HOST:PORT."
_TOO_LARGE_FIX = "list what the job does not need in .rayignore, and read data from shared storage."
# How long one candidate bundle is waited for before the next is tried.
_TURN_SECONDS = 2
# A short --join-timeout is meant for the queue. Building a runtime environment may still take minutes.
_MIN_START_SECONDS = 600
_ACTOR_VARIABLES = {
    "RAY_worker_niceness": "0",  # otherwise the ranks run at niceness 15
    # Ray must set the device masks, or the job would use devices that are reserved for another.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "",
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "",
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "",
    "RAY_EXPERIMENTAL_NOSET_NEURON_RT_VISIBLE_CORES": "",
}


# Connecting


@dataclass(frozen=True)
class Cluster:
    """What is known of the cluster after connecting."""

    subdirectory: str  # the working directory, relative to the one that Ray ships
    may_grow: bool  # it has an autoscaler


def connect() -> Cluster:
    """Connects to a running cluster and ships the working directory. Raises `Refusal`."""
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
    directory = Path.cwd()
    subdirectory = shipped_subdirectory(directory, os.environ)
    if subdirectory is None:
        _check_size(directory, os.environ)
        # This lets our directory replace a submitted job's. The rest of its runtime environment stays.
        os.environ["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"
    try:
        ray.init(
            address,
            runtime_env=None if subdirectory else {"working_dir": str(directory)},
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    except Exception as error:
        raise _refusal_for(error) from error
    return Cluster(subdirectory or ".", _may_grow())


def _live_nodes() -> list[Node]:
    import ray

    return [
        Node(node["NodeManagerHostname"], node["Resources"], node.get("Labels") or {}, node["NodeID"])
        for node in ray.nodes()
        if node["Alive"]
    ]


def _check_address(address: str) -> None:
    """Refuses an address that cannot work. Ray would retry for minutes, or for "local" start a cluster."""
    host, _, port = address.rpartition(":")
    if "://" in address:
        raise Refusal(
            "ray-outside-cluster",
            "RAY_ADDRESS names a dashboard, which only accepts submitted jobs",
            _SUBMIT_FIX,
        )
    if address != "auto":
        if not host or not port.isdecimal() or int(port) > 65535:
            raise Refusal("ray-no-cluster", f"RAY_ADDRESS={address} names no running Ray cluster", _START_FIX)
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except OSError as error:
            raise Refusal(
                "ray-no-cluster", f"no Ray cluster answers at {address}: {error}", _START_FIX
            ) from error
    if any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        return
    here = socket.gethostname()
    if address == "auto":
        raise Refusal(
            "ray-no-cluster", f"Ray is not running on {here}", f"{_START_FIX} If one runs, {_SUBMIT_FIX}"
        )
    raise Refusal("ray-outside-cluster", f"{here} is not a node of the Ray cluster at {address}", _SUBMIT_FIX)


def _refusal_for(error: Exception) -> Refusal:
    # The classes are compared by name, since older versions of Ray lack them.
    kind = type(error).__name__
    if kind == "AuthenticationError" or "authentication token" in str(error).lower():
        return Refusal(
            "ray-token-refused",
            "the Ray cluster refused the connection: the authentication token is missing or wrong",
            "put what `ray get-auth-token` prints on the head in ~/.ray/auth_token, RAY_AUTH_TOKEN or the\n"
            "file that RAY_AUTH_TOKEN_PATH names. RAY_AUTH_MODE must be the same as the cluster's.",
        )
    if kind == "RuntimeEnvSetupError":
        message = f"Ray could not ship the working directory\n{error_summary(error)}"
        return Refusal("ray-folder-unshipped", message, _TOO_LARGE_FIX)
    message = f"could not connect to the Ray cluster\n{error_summary(error)}"
    return Refusal("ray-no-cluster", message, "see whether `ray status` works here.")


def _may_grow() -> bool:
    """Guesses whether the cluster has an autoscaler, for which Ray has no API.

    An autoscaler puts its nodes in groups, and `ray up` leaves its configuration in the home directory.
    """
    grouped = any(node.labels.get("ray.io/node-group") for node in _live_nodes())
    return grouped or os.path.exists(os.path.expanduser("~/ray_bootstrap_config.yaml"))


# Shipping the working directory to the nodes


def shipped_subdirectory(directory: Path, environ: Mapping[str, str]) -> str | None:
    """The path of `directory` within what `ray job submit` has already shipped, or None if it is outside."""
    job = json.loads(environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    if (
        not (job.get("runtime_env") or {}).get("working_dir")
        or "working_dir_files" not in directory.parts[:-1]
    ):
        return None
    return str(Path(*directory.parts[directory.parts.index("working_dir_files") + 2 :]))


def _check_size(directory: Path, environ: Mapping[str, str]) -> None:
    """Refuses a directory that is too large. Ray would too, but only after hashing and zipping all of it."""
    sizes: Counter[str] = Counter()

    def add_size(path: Path) -> None:
        if path.is_file():
            sizes[path.relative_to(directory).parts[0]] += path.stat().st_size

    # These APIs are private. If another version of Ray lacks them, its own error is reported later.
    with Guard("the size check of the working directory") as guard:
        from ray._private import ray_constants
        from ray._private.runtime_env import packaging

        limit = packaging.GCS_STORAGE_MAX_SIZE
        packaging._dir_travel(
            directory,
            [packaging._get_excludes(directory, ray_constants.get_runtime_env_default_excludes())],
            add_size,
            include_gitignore=environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") != "1",
            logger=logging.getLogger(__name__),
        )
    if not guard.fault and sizes.total() >= limit:
        largest = "\n".join(f"{_mib(size):>12}  {name}" for name, size in sizes.most_common(5))
        raise Refusal(
            "ray-folder-unshipped",
            f"{directory} holds {_mib(sizes.total())}, and Ray ships at most {_mib(limit)}\n{largest}",
            _TOO_LARGE_FIX,
        )


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"


# Reserving nodes


class Reservation:
    """A placement group with a launcher in each bundle. It is not detached, so Ray frees it if we die."""

    def __init__(self, request: Request, say: Callable[[str], None]) -> None:
        self._request, self._say = request, say
        self._group: Any = None

    async def start(self, cluster: Cluster) -> list[Any]:
        """Reserves the nodes and starts their launchers. Returns the actors, by node rank."""
        import ray

        try:
            bundle = await asyncio.to_thread(self._reserve, cluster.may_grow)
            known = {node.id: node for node in _live_nodes()}
            placed = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
            order = sorted(placed, key=lambda index: placement.host_order(known[placed[index]]))
            actors = self._actors(bundle, order)
        except ValueError as error:
            message = f"Ray does not accept these resources\n{error_summary(error)}"
            raise Refusal("ray-cannot-fit", message, "change --ray-resources.") from error
        nodes = [known[placed[index]] for index in order]
        pythons = await self._await_all(nodes, [each.lacks_rankrun.remote() for each in actors])
        if lacking := {node.host: python for node, python in zip(nodes, pythons, strict=True) if python}:
            wanted = f"rankrun=={__version__}"
            raise Refusal(
                "ray-node-lacks-rankrun",
                f"this version of rankrun is not installed on {name_hosts(lacking)}",
                f"run `{next(iter(lacking.values()))} -m pip install {wanted}` there,\n"
                "or add it to `pip` in the job's runtime environment.",
                lacking,
            )
        calls = [
            each.start.remote(rank, cluster.subdirectory, _fully_reserved(bundle, node))
            for rank, (each, node) in enumerate(zip(actors, nodes, strict=True))
        ]
        await self._await_all(nodes, calls)
        return actors

    def release(self) -> None:
        """Removes the placement group, which also ends the actors."""
        group, self._group = self._group, None
        if group:
            import ray

            ray.util.remove_placement_group(group)

    def _reserve(self, may_grow: bool) -> Bundle:
        import ray

        nnodes, timeout = self._request.nnodes, self._request.join_timeout
        bundles = placement.candidate_bundles(self._request, _live_nodes(), may_grow)
        _actor_class(bundles[0])  # invalid resources are refused before any waiting
        deadline = time.monotonic() + timeout
        for turn in itertools.count(1):
            bundle = bundles[(turn - 1) % len(bundles)]
            # With only one candidate the group is kept, so that it keeps its place in Ray's queue.
            if turn == 1 or len(bundles) > 1:
                self.release()
                self._group = ray.util.placement_group([bundle] * nnodes, strategy="STRICT_SPREAD")
            if self._group.wait(_TURN_SECONDS):
                return bundle
            if turn >= len(bundles) and time.monotonic() > deadline:
                break
            if turn == len(bundles):
                cause = "is busy" if placement.fits(bundle, nnodes, _live_nodes()) else "has yet to grow"
                wanted = placement.describe_request(bundle, nnodes)
                self._say(f"the Ray cluster {cause}; waiting up to {timeout:g} s for {wanted}")
        raise Refusal(
            "ray-cluster-busy",
            f"the Ray cluster had no room for this job within {timeout:g} s\n"
            + placement.compare_with_cluster(bundle, nnodes, _live_nodes()),
            "see what is using it with `ray status`, or wait longer with --join-timeout.",
        )

    def _actors(self, bundle: Bundle, order: Sequence[int]) -> list[Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        remote = _actor_class(bundle)
        return [
            remote.options(scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index)).remote()
            for index in order
        ]

    async def _await_all(self, nodes: Sequence[Node], calls: Sequence[Awaitable[Any]]) -> list[Any]:
        """Awaits one call on each node. Raises `Refusal` if any fails."""
        seconds = max(self._request.join_timeout, _MIN_START_SECONDS)
        answers = await asyncio.gather(
            *(asyncio.wait_for(call, seconds) for call in calls), return_exceptions=True
        )
        failed = {
            node.host: answer
            for node, answer in zip(nodes, answers, strict=True)
            if isinstance(answer, BaseException)
        }
        if failed:
            raise Refusal(
                "ray-start-failed",
                f"Ray could not start the job on {name_hosts(failed)}\n"
                + error_summary(next(iter(failed.values()))),
                "see Ray's logs there, in /tmp/ray/session_latest/logs.",
                failed,
            )
        return answers


def _actor_class(bundle: Bundle) -> Any:
    """Raises ValueError for resources that Ray does not accept."""
    import ray

    ray.cloudpickle.register_pickle_by_value(actor)
    # Ray sets the device masks from the actor's resources, not from its bundle's.
    return ray.remote(
        num_cpus=bundle.get("CPU", 0),
        num_gpus=bundle.get("GPU", 0),
        resources={name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU", "memory")},
        max_concurrency=8,
        max_task_retries=-1,
        runtime_env={"env_vars": _ACTOR_VARIABLES},
    )(actor.LauncherActor)


def _fully_reserved(bundle: Bundle, node: Node) -> list[str]:
    return [name for name, amount in bundle.items() if amount >= node.resources.get(name, 0)]
