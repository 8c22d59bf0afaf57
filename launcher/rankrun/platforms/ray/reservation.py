"""Holds the placement group, and starts a launcher in each of its bundles."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import rankrun
from rankrun.platforms.ray import actor, placement
from rankrun.platforms.ray.cluster import Cluster, living_nodes
from rankrun.platforms.ray.placement import Bundle, Node, Refusal, Request, last_words
from rankrun_preflight.ranksets import name_hosts

_TURN_SECONDS = 2
# A short patience is meant for the queue, and a runtime environment may take minutes to build.
_LEAST_START_SECONDS = 600
_ACTOR_VARIABLES = {
    "RAY_worker_niceness": "0",  # or the ranks run at 15
    # Without its mask, a job would use devices that are reserved for another.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "",
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "",
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "",
    "RAY_EXPERIMENTAL_NOSET_NEURON_RT_VISIBLE_CORES": "",
}


class Reservation:
    """Nothing is detached, so Ray frees it all if this process dies."""

    def __init__(self, request: Request, say: Callable[[str], None]) -> None:
        self._request, self._say = request, say
        self._group: Any = None

    async def start(self, cluster: Cluster) -> list[Any]:
        """The actors, by node rank, each with its launcher running."""
        import ray

        try:
            bundle = await asyncio.to_thread(self._reserve, cluster.may_grow)
            known = {node.id: node for node in living_nodes()}
            placed = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
            order = sorted(placed, key=lambda index: placement.host_order(known[placed[index]]))
            actors = self._actors(bundle, order)
        except ValueError as error:
            message = f"Ray does not take these resources\n{last_words(error)}"
            raise Refusal("ray-cannot-fit", message, "change --ray-resources.") from error
        nodes = [known[placed[index]] for index in order]
        pythons = await self._from_all(nodes, [each.lacks_rankrun.remote() for each in actors])
        if lacking := {node.host: python for node, python in zip(nodes, pythons, strict=True) if python}:
            wanted = f"rankrun=={rankrun.__version__}"
            raise Refusal(
                "ray-node-lacks-rankrun",
                f"rankrun is not installed on {name_hosts(lacking)}",
                f"run `{next(iter(lacking.values()))} -m pip install {wanted}` there,\n"
                "or add it to `pip` in the job's runtime environment.",
                lacking,
            )
        calls = [
            each.start.remote(rank, cluster.subfolder, _held_whole(bundle, node))
            for rank, (each, node) in enumerate(zip(actors, nodes, strict=True))
        ]
        await self._from_all(nodes, calls)
        return actors

    def release(self) -> None:
        """Ends the actors too."""
        group, self._group = self._group, None
        if group:
            import ray

            ray.util.remove_placement_group(group)

    def _reserve(self, may_grow: bool) -> Bundle:
        import ray

        nnodes, patience = self._request.nnodes, self._request.patience
        bundles = placement.choices(self._request, living_nodes(), may_grow)
        _actor_class(bundles[0])  # a mistake shows before the wait
        deadline = time.monotonic() + patience
        for turn in itertools.count(1):
            bundle = bundles[(turn - 1) % len(bundles)]
            # A lone choice keeps its place in Ray's queue.
            if turn == 1 or len(bundles) > 1:
                self.release()
                self._group = ray.util.placement_group([bundle] * nnodes, strategy="STRICT_SPREAD")
            if self._group.wait(_TURN_SECONDS):
                return bundle
            if turn >= len(bundles) and time.monotonic() > deadline:
                break
            if turn == len(bundles):
                cause = "is busy" if placement.fits(bundle, nnodes, living_nodes()) else "has yet to grow"
                wanted = placement.asked(bundle, nnodes)
                self._say(f"the Ray cluster {cause}; waiting up to {patience:g} s for {wanted}")
        raise Refusal(
            "ray-cluster-busy",
            f"the Ray cluster had no room for this job within {patience:g} s\n"
            + placement.comparison(bundle, nnodes, living_nodes()),
            "see what holds it with `ray status`, or wait longer with --join-timeout.",
        )

    def _actors(self, bundle: Bundle, order: Sequence[int]) -> list[Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        remote = _actor_class(bundle)
        return [
            remote.options(scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index)).remote()
            for index in order
        ]

    async def _from_all(self, nodes: Sequence[Node], calls: Sequence[Awaitable[Any]]) -> list[Any]:
        seconds = max(self._request.patience, _LEAST_START_SECONDS)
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
                + last_words(next(iter(failed.values()))),
                "see Ray's logs there, in /tmp/ray/session_latest/logs.",
                failed,
            )
        return answers


def _actor_class(bundle: Bundle) -> Any:
    """Raises ValueError for resources that Ray does not take."""
    import ray

    ray.cloudpickle.register_pickle_by_value(actor)
    # Ray masks the devices by what the actor takes, not by what its bundle holds.
    return ray.remote(
        num_cpus=bundle.get("CPU", 0),
        num_gpus=bundle.get("GPU", 0),
        resources={name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU", "memory")},
        max_concurrency=8,
        max_task_retries=-1,
        runtime_env={"env_vars": _ACTOR_VARIABLES},
    )(actor.LauncherActor)


def _held_whole(bundle: Bundle, node: Node) -> list[str]:
    return [name for name, amount in bundle.items() if amount >= node.resources.get(name, 0)]
