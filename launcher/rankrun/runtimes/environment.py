"""The variables that a rank starts with."""

import os
from dataclasses import dataclass, replace

from rankrun import inrank
from rankrun.core.flags import variables_for
from rankrun.core.membership import HostShare
from rankrun.core.plan import Plan
from rankrun.core.report import Run
from rankrun.runtimes import RUNTIMES, jax
from rankrun.runtimes.setting import NodeContext, RankPosition
from rankrun.runtimes.stale_variables import stale_variables
from rankrun_preflight.ranksets import Node


@dataclass(frozen=True)
class NodePosition:
    """This node's place in the job. `master_addr` is empty where each node uses the address it was given.

    `shared_addr` is an address of node 0 that all nodes reach. `host_rank` and `hosts` go by their names.
    """

    run: Run
    node: Node
    first_role_rank: int
    role_size: int
    master_addr: str
    shared_addr: str
    coordinator_host: str
    host_rank: int = 0
    hosts: int = 1


@dataclass(frozen=True)
class Store:
    """Where the ranks find each other. Unless it is `hosted` for them, rank 0 binds the port.

    `spare_port` is also free on node 0, for a runtime's own rendezvous.
    """

    port: int
    hosted: bool
    spare_port: int


def changes_for_rank(
    plan: Plan, setting: NodeContext, place: NodePosition, store: Store, attempt: int, local_rank: int
) -> dict[str, str | None]:
    """What one rank gets on top of `plan.environment`. None removes a variable."""
    dropped = stale_in(plan, setting, place)
    setting = replace(setting, environ={n: v for n, v in setting.environ.items() if n not in dropped})
    on_host = local_rank + (plan.share.local_rank if plan.share and setting.nproc > 1 else 0)
    seat = RankPosition(
        place.node.first_rank + local_rank,
        on_host,
        place.run.world_size,
        place.shared_addr,
        store.spare_port,
    )
    for_runtime = RUNTIMES[setting.runtime].variables(setting, seat)
    return {
        **dict.fromkeys([*dropped, "RANKRUN_JAX"]),
        **jax.hook_variables(setting, seat),
        **{name: value for name, value in for_runtime.items() if name not in plan.vouched_for},
        **setting.cures,
        **_for_any_runtime(plan, place, store, attempt, local_rank),
        **_for_a_shared_host(plan.share, place, on_host),
        "RANKRUN_RANK_RUNTIME": setting.runtime,
        "RANKRUN_NPROC": "default" if plan.nproc_is_default else "chosen",
        "RANKRUN_DEVICE_COUNT": str(0 if plan.virtual_local_rank else setting.planned_devices(on_host)),
    }


def _for_a_shared_host(share: HostShare | None, place: NodePosition, local_rank: int) -> dict[str, str]:
    if share is None:
        return {}
    variables = {
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": share.local_size,
        "GROUP_RANK": place.host_rank if share.host_rank is None else share.host_rank,
        "GROUP_WORLD_SIZE": place.hosts if share.host_rank is None else share.hosts,
    }
    return {name: str(value) for name, value in variables.items()}


def stale_in(plan: Plan, setting: NodeContext, place: NodePosition) -> set[str]:
    if setting.runtime == "jax" and jax.larger_world(setting):  # they describe that world
        return set()
    return (
        stale_variables(plan.environment, place.node, place.run.world_size, place.run.nnodes)
        - plan.vouched_for
    )


def _for_any_runtime(
    plan: Plan, place: NodePosition, store: Store, attempt: int, local_rank: int
) -> dict[str, str]:
    rank = place.node.first_rank + local_rank
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": place.run.world_size,
        "LOCAL_WORLD_SIZE": plan.nproc,
        "GROUP_RANK": place.node.node_rank,
        "GROUP_WORLD_SIZE": place.run.nnodes,
        "ROLE_NAME": plan.role,
        "ROLE_RANK": place.first_role_rank + local_rank,
        "ROLE_WORLD_SIZE": place.role_size,
        "MASTER_ADDR": place.master_addr or plan.rendezvous.host,
        "MASTER_PORT": store.port,
        "TORCHELASTIC_RUN_ID": plan.rendezvous.id,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": plan.supervision.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": store.hosted,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(plan.supervision.signals),
        "RANKRUN_RUN_ID": place.run.id,
        "RANKRUN_START_TIME": place.run.start_time,
        "RANKRUN_STORE_PORT": store.port,
        **variables_for(plan.flags, rank),
    }
    if not plan.environment.get("PYTHONHASHSEED") and place.run.hash_seed is not None:
        variables["PYTHONHASHSEED"] = place.run.hash_seed
    if plan.virtual_local_rank:
        visible = plan.environment.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[local_rank].strip() if visible else local_rank
        variables["LOCAL_RANK"] = 0
    return {name: str(value) for name, value in variables.items()}


# Where a rank's Python looks for modules first.


def path_with_hook(plan: Plan) -> str:
    site = os.path.join(os.path.dirname(inrank.__file__), "site")
    return os.pathsep.join(filter(None, (site, plan.environment.get("PYTHONPATH"))))


def script_folder(plan: Plan) -> str:
    """The first entry of a rank's `sys.path`."""
    if plan.command.kind == "script" and plan.command.target:
        return os.path.dirname(os.path.realpath(plan.command.source or plan.command.target))
    return os.getcwd()
