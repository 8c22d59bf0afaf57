"""The environment variables that a rank gets."""

import os
from dataclasses import dataclass, replace

from rankrun import inrank
from rankrun.core.flags import variables_for
from rankrun.core.membership import HostShare
from rankrun.core.plan import Plan
from rankrun.core.report import Run
from rankrun.runtimes import jax
from rankrun.runtimes.setting import NodeContext, RankPosition
from rankrun.runtimes.stale_variables import stale_variables
from rankrun_preflight.ranksets import Node


@dataclass(frozen=True)
class NodePosition:
    """This node's position in the job, as the coordinator assigns it."""

    run: Run
    node: Node
    first_role_rank: int
    role_size: int
    master_addr: str  # empty if each node uses the address that it was given
    shared_addr: str  # an address of node 0 that all nodes reach
    coordinator_host: str
    # These two count distinct host names, since several nodes may share a host.
    host_rank: int = 0
    hosts: int = 1


@dataclass(frozen=True)
class Store:
    """The TCPStore on node 0, through which the ranks find each other."""

    port: int
    hosted: bool  # rankrun runs the store; otherwise rank 0 binds the port
    spare_port: int  # another free port on node 0, for a runtime's own rendezvous


def changes_for_rank(
    plan: Plan, context: NodeContext, node_position: NodePosition, store: Store, attempt: int, local_rank: int
) -> dict[str, str | None]:
    """The changes to `plan.environment` for one rank. A value of None removes the variable."""
    dropped = stale_in(plan, context, node_position)
    context = replace(context, environ={n: v for n, v in context.environ.items() if n not in dropped})
    rank_on_host = local_rank
    if plan.share and context.nproc > 1:  # the launchers on this host divide its devices among themselves
        rank_on_host += plan.share.local_rank
    position = RankPosition(
        node_position.node.first_rank + local_rank,
        rank_on_host,
        node_position.run.world_size,
        node_position.shared_addr,
        store.spare_port,
    )
    for_runtime = context.framework.variables(context, position)
    return {
        **dict.fromkeys([*dropped, "RANKRUN_JAX"]),
        **jax.hook_variables(context, position),
        **{name: value for name, value in for_runtime.items() if name not in plan.vouched_for},
        **context.cures,
        **_standard_variables(plan, node_position, store, attempt, local_rank),
        **_shared_host_variables(plan.share, node_position, rank_on_host),
        "RANKRUN_RANK_RUNTIME": context.runtime,
        "RANKRUN_NPROC": "default" if plan.nproc_is_default else "chosen",
        "RANKRUN_DEVICE_COUNT": str(0 if plan.virtual_local_rank else context.planned_devices(rank_on_host)),
    }


def _shared_host_variables(
    share: HostShare | None, node_position: NodePosition, local_rank: int
) -> dict[str, str]:
    """Makes the launchers that share a host look like one node to their ranks."""
    if share is None:
        return {}
    variables = {
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": share.local_size,
        "GROUP_RANK": node_position.host_rank if share.host_rank is None else share.host_rank,
        "GROUP_WORLD_SIZE": node_position.hosts if share.host_rank is None else share.hosts,
    }
    return {name: str(value) for name, value in variables.items()}


def stale_in(plan: Plan, context: NodeContext, node_position: NodePosition) -> set[str]:
    """The inherited variables that this node's ranks must not get. Those named with --env are kept."""
    if context.framework.enclosing_job(context):  # they describe that job
        return set()
    return (
        stale_variables(
            plan.environment, node_position.node, node_position.run.world_size, node_position.run.nnodes
        )
        - plan.vouched_for
    )


def _standard_variables(
    plan: Plan, node_position: NodePosition, store: Store, attempt: int, local_rank: int
) -> dict[str, str]:
    """The variables that torchrun sets, and rankrun's own for every runtime."""
    rank = node_position.node.first_rank + local_rank
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": node_position.run.world_size,
        "LOCAL_WORLD_SIZE": plan.nproc,
        "GROUP_RANK": node_position.node.node_rank,
        "GROUP_WORLD_SIZE": node_position.run.nnodes,
        "ROLE_NAME": plan.role,
        "ROLE_RANK": node_position.first_role_rank + local_rank,
        "ROLE_WORLD_SIZE": node_position.role_size,
        "MASTER_ADDR": node_position.master_addr or plan.rendezvous.host,
        "MASTER_PORT": store.port,
        "TORCHELASTIC_RUN_ID": plan.rendezvous.id,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": plan.supervision.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": store.hosted,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(plan.supervision.signals),
        "RANKRUN_RUN_ID": node_position.run.id,
        "RANKRUN_START_TIME": node_position.run.start_time,
        "RANKRUN_STORE_PORT": store.port,
        **variables_for(plan.flags, rank),
    }
    if not plan.environment.get("PYTHONHASHSEED") and node_position.run.hash_seed is not None:
        variables["PYTHONHASHSEED"] = node_position.run.hash_seed
    if plan.virtual_local_rank:
        visible = plan.environment.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[local_rank].strip() if visible else local_rank
        variables["LOCAL_RANK"] = 0
    return {name: str(value) for name, value in variables.items()}


def path_with_hook(plan: Plan) -> str:
    """A rank's PYTHONPATH, which starts with the directory of rankrun's sitecustomize."""
    site = os.path.join(os.path.dirname(inrank.__file__), "site")
    return os.pathsep.join(filter(None, (site, plan.environment.get("PYTHONPATH"))))


def script_folder(plan: Plan) -> str:
    """The first entry of a rank's `sys.path`."""
    if plan.command.kind == "script" and plan.command.target:
        return os.path.dirname(os.path.realpath(plan.command.source or plan.command.target))
    return os.getcwd()
