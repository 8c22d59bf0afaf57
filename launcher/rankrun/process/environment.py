"""The variables that a rank starts with."""

import os
from dataclasses import dataclass

from rankrun import inside
from rankrun.flagset import variables_for
from rankrun.plan import Plan
from rankrun.report import Run
from rankrun_preflight.hosts import Node

# `--env` may not set these: a rank would lose its identity.
RANK_VARIABLES = frozenset(
    "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_NAME ROLE_RANK "
    "ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
)


@dataclass(frozen=True)
class Place:
    """This node's place in the job. `master_addr` is empty where each node uses the address it was given."""

    run: Run
    node: Node
    first_role_rank: int
    role_size: int
    master_addr: str
    coordinator_host: str


@dataclass(frozen=True)
class Store:
    """Where the ranks find each other. Unless it is `hosted` for them, rank 0 binds the port."""

    port: int
    hosted: bool


def rank_variables(plan: Plan, place: Place, store: Store, attempt: int, local_rank: int) -> dict[str, str]:
    """What one rank gets on top of `plan.environment`."""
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


def path_with_hook(plan: Plan) -> str:
    site = os.path.join(os.path.dirname(inside.__file__), "site")
    return os.pathsep.join(filter(None, (site, plan.environment.get("PYTHONPATH"))))


def script_folder(plan: Plan) -> str:
    """The first entry of a rank's `sys.path`."""
    if plan.command.kind == "script" and plan.command.target:
        return os.path.dirname(os.path.realpath(plan.command.target))
    return os.getcwd()
