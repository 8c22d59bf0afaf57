"""Decides which job a launcher belongs to, and where its rendezvous is.

The answer comes from the driver, from the platform that started the launcher, or from torchrun's options,
which are read by torchrun's rules. A driver overrides the options, and the options override a platform.
"""

import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rankrun.config import values
from rankrun.config.options import Options
from rankrun.config.settings import Settings
from rankrun.config.values import NodeRange
from rankrun.core.flags import parse_switch
from rankrun.core.membership import DetectionHints, Membership
from rankrun.core.plan import Elasticity, Rendezvous
from rankrun.core.report import UsageError
from rankrun.platforms import DETECTORS, HOST_OPTIONS, MAY_GO_UNDETECTED, slurm
from rankrun.platforms.base import SPARES_UNSUPPORTED, name_nodes_asked_for
from rankrun.platforms.larger_job import JOB_SMALLER, larger_job_warnings
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import Guard
from rankrun_preflight.spelling import did_you_mean

_STATIC_PORT, _C10D_PORT = 29500, 29400
_STATIC_JOIN_SECONDS, _C10D_JOIN_SECONDS = 900, 600
_LAST_CALL_SECONDS = 30
_MISSING_SRUN_SECONDS = 30
# The keys of --rdzv-conf that have an effect, with their parsers, and those that only torchrun uses.
_CONF_USED: dict[str, Callable[[str], Any]] = {
    "join_timeout": values.seconds,
    "timeout": values.seconds,
    "is_host": parse_switch,
    "store_type": values.Choice(("tcp",)),
}
_CONF_UNUSED = (
    *("read_timeout", "last_call_timeout", "close_timeout", "heartbeat_timeout"),
    *("keep_alive_interval", "keep_alive_max_attempt"),
)


def given_nnodes(settings: Settings) -> int | None:
    """The number of launchers that the options ask for: --nnodes, and any spares on top."""
    return settings.nnodes + settings.spare_nodes if settings.source(Options.nnodes) else None


def given_master_addr(settings: Settings) -> str | None:
    return settings.master_addr if settings.source(Options.master_addr) else None


def min_nnodes(settings: Settings) -> int:
    """The MIN of `--nnodes MIN:MAX`, or 0 if the job is not elastic."""
    nnodes = settings.nnodes
    return nnodes.least if isinstance(nnodes, NodeRange) else 0


def _has_explicit_position(settings: Settings) -> bool:
    """Whether the options say how this launcher gets its node rank."""
    return bool(settings.source(Options.node_rank) or settings.rdzv_endpoint)


# Detecting the platform that started this launcher


def may_detect(settings: Settings) -> bool:
    """Whether a platform's environment variables may be taken to describe this job.

    A launch from inside a rank inherits them, but is not part of the job that they describe.
    """
    if settings.standalone:
        return False
    return bool(settings.platform) or "RANKRUN_RUN_ID" not in settings.environ


def find_membership(settings: Settings) -> Membership | None:
    """This launcher's position according to its platform, or None if the options alone decide it."""
    selected, nnodes = settings.platform, given_nnodes(settings)
    # In an elastic job, only the rendezvous assigns node ranks.
    if min_nnodes(settings) or not may_detect(settings):
        return None
    for name, detect in DETECTORS.items():
        if selected not in (None, name):
            continue
        try:
            found = detect(settings.environ, DetectionHints(nnodes, selected == name))
        except ValueError as error:
            if nnodes == 1 or _has_explicit_position(settings):
                return None  # the job does not need the variables
            raise UsageError(
                f"cannot read {name}'s variables: {error}. To ignore them, give --platform local."
            ) from error
        if found:
            return _reconcile(settings, found, name)
    if selected in DETECTORS and selected not in MAY_GO_UNDETECTED:
        raise settings.error(Options.platform, f"this process has none of the variables that {selected} sets")
    return None


def _reconcile(settings: Settings, found: Membership, platform: str) -> Membership | None:
    """Returns the platform's membership if the options agree with it, or None if they override it."""
    nnodes, is_explicit = given_nnodes(settings), _has_explicit_position(settings)
    if nnodes == found.nnodes:
        return replace(found, share=None) if settings.nproc_per_node != 1 else found
    if share := found.share:
        if nnodes is None:
            describes_these_tasks = not settings.rdzv_endpoint
        else:
            # --nnodes may count the hosts, whose number is only an estimate if they are not numbered.
            may_count_hosts = nnodes == share.hosts or (share.host_rank is None and not is_explicit)
            describes_these_tasks = nnodes > 1 and may_count_hosts
        if describes_these_tasks:
            _require_one_rank_per_task(settings, share.local_size, platform)
            return found
    if nnodes is None:
        return None if is_explicit else found
    if nnodes > 1 and found.nnodes > 1 and not is_explicit:
        asked = name_nodes_asked_for(nnodes, settings.spare_nodes)
        raise settings.error(
            Options.nnodes, f"it asks for {asked}, but {platform} started {found.nnodes} launchers"
        )
    return None


def _require_one_rank_per_task(settings: Settings, tasks_here: int, platform: str) -> None:
    """The platform has started a launcher for each rank, so none of them may start several."""
    nproc = settings.nproc_per_node
    if isinstance(nproc, int) and nproc not in (1, tasks_here):
        problem = f"{platform} started {tasks_here} tasks on this host, and each would start {nproc} ranks"
        raise settings.error(
            Options.nproc_per_node, f"{problem}; start one task on each host, or leave the option out"
        )


def size_warnings(settings: Settings, nnodes: int) -> list[Finding]:
    """Warns if the user did not choose the job's size, and the environment suggests a larger one."""
    is_chosen = settings.is_set(
        Options.nnodes, Options.node_rank, Options.rdzv_endpoint, *map(Options.by_key, HOST_OPTIONS)
    )
    if is_chosen or any(JOB_SMALLER in names for names in settings.skip):
        return []
    if settings.platform not in (None, *DETECTORS) or not may_detect(settings):
        return []
    with Guard("the search for a larger job"):
        return larger_job_warnings(settings.environ, nnodes)
    return []


# Spares


def validate_spares(settings: Settings, check_only: bool) -> None:
    """Rejects --spare-nodes together with options that would leave the spares unused."""
    if settings.spare_nodes and min_nnodes(settings):
        problem = "an elastic job goes on without a bad host by itself; raise the maximum of --nnodes instead"
        raise settings.error(Options.spare_nodes, problem)
    if settings.spare_nodes and not (settings.max_restarts or check_only):
        raise settings.error(Options.spare_nodes, "a spare takes over at a restart, so add --max-restarts")


def working_nodes(settings: Settings, hosts: int) -> int:
    """How many of the job's hosts run ranks."""
    if hosts <= settings.spare_nodes:
        problem = (
            f"the job has {'1 host' if hosts == 1 else f'{hosts} hosts'}, so none would be left to run it"
        )
        raise settings.error(Options.spare_nodes, problem)
    return hosts - settings.spare_nodes


def _require_replaceable_nodes(settings: Settings, member: Membership | None) -> None:
    if member is None:
        has_peers = _has_explicit_position(settings) or settings.is_set(
            Options.master_addr, Options.master_port
        )
        if settings.standalone or not (has_peers and settings.source(Options.nnodes)):
            problem = "this job has no other hosts; name them with --hosts or --hostfile, or run under SLURM"
            raise settings.error(Options.spare_nodes, problem)
    elif not member.allows_spares:
        raise settings.error(Options.spare_nodes, SPARES_UNSUPPORTED)
    elif member.share:
        raise settings.error(
            Options.spare_nodes, "it needs one task on each host: add --ntasks-per-node=1 to srun"
        )
    else:
        working_nodes(settings, member.nnodes + member.left_out)


# Resolving the rendezvous


def resolve(settings: Settings, member: Membership | None, is_driven: bool) -> Rendezvous:
    """This launcher's rendezvous. `member` comes from a driver if `is_driven`, or else from a platform."""
    if not settings.spare_nodes:
        return _resolve(settings, member, is_driven)
    _require_replaceable_nodes(settings, member)
    rendezvous = _resolve(settings, member, is_driven)
    hosts = rendezvous.nnodes + (member.left_out if member else 0)
    return replace(rendezvous, working_nodes=working_nodes(settings, hosts))


def _resolve(settings: Settings, member: Membership | None, is_driven: bool) -> Rendezvous:
    if min_nnodes(settings):
        return _elastic(settings, member)
    if member is None or (member.nnodes == 1 and not is_driven):
        return _with_srun_advice(settings, _from_options(settings))
    # The options cannot renumber the nodes of a driver, or tasks that --nnodes does not count one by one.
    is_final = is_driven or (member.share is not None and settings.nnodes != member.nnodes)
    if not is_final and settings.rdzv_backend == "c10d" and settings.rdzv_endpoint:
        return replace(_from_options(settings), advice=member.advice)
    host, port = member.host, member.port or _STATIC_PORT
    if not is_driven:
        given_host, given_port = settings.rdzv_endpoint or (
            given_master_addr(settings),
            settings.master_port,
        )
        if given_host:
            host, port = given_host, _STATIC_PORT
        port = given_port or port
    settings.note_unused(Options.local_addr, "the platform gives node 0's address")
    if not host:
        raise settings.error(
            Options.master_addr,
            "the platform does not say which host is node 0; name it, or add --standalone",
        )
    node_rank = (
        settings.node_rank if settings.source(Options.node_rank) and not is_final else member.node_rank
    )
    if node_rank >= member.nnodes:
        raise settings.error(Options.node_rank, f"node ranks go from 0 to {member.nnodes - 1}")
    job_id = settings.rdzv_id or member.id or "none"
    timeout = _join_timeout(settings, _STATIC_JOIN_SECONDS)
    return Rendezvous(
        member.nnodes, node_rank, host, port, job_id, None, None, timeout, member.names, member.advice
    )


def _with_srun_advice(settings: Settings, rendezvous: Rendezvous) -> Rendezvous:
    """Shortens the wait, and adds advice, if a static rendezvous seems to be missing its srun."""
    if rendezvous.nnodes == 1:
        return rendezvous
    advice = slurm.missing_srun_advice(settings.environ, rendezvous.nnodes)
    if not advice or rendezvous.node_rank is None:
        return rendezvous
    return replace(rendezvous, advice=advice, join_timeout=_join_timeout(settings, _MISSING_SRUN_SECONDS))


def _elastic(settings: Settings, driven: Membership | None) -> Rendezvous:
    minimum = min_nnodes(settings)
    last_call = _rdzv_conf(settings).get("last_call_timeout", _LAST_CALL_SECONDS)
    if driven:
        rendezvous = Rendezvous(
            nnodes=driven.nnodes,
            node_rank=None,
            host=driven.host or "",
            port=driven.port or _C10D_PORT,
            id=settings.rdzv_id or driven.id or "none",
            local_addr=None,
            is_host=driven.node_rank == 0,
            join_timeout=_join_timeout(settings, _STATIC_JOIN_SECONDS),
        )
        return replace(rendezvous, elasticity=Elasticity(minimum, last_call, is_open=False))
    if settings.standalone and minimum == 1:
        return _from_options(settings, nnodes=1)
    if settings.rdzv_backend != "c10d" and not settings.standalone:
        problem = "an elastic job needs --rdzv-backend c10d with --rdzv-endpoint, or --hosts"
        raise settings.error(Options.nnodes, problem)
    return replace(_from_options(settings), elasticity=Elasticity(minimum, last_call))


def _join_timeout(settings: Settings, default: float) -> float:
    conf = _rdzv_conf(settings)
    timeouts = (settings.join_timeout, conf.get("join_timeout"), conf.get("timeout"))
    return next((timeout for timeout in timeouts if timeout is not None), default)


def _from_options(settings: Settings, nnodes: int = 0) -> Rendezvous:
    nnodes, endpoint = nnodes or settings.nnodes + settings.spare_nodes, settings.rdzv_endpoint
    static = settings.rdzv_backend == "static"
    conf = _rdzv_conf(settings)
    node_rank = None
    if settings.standalone or (static and nnodes == 1 and not endpoint and not settings.master_port):
        host, port = _standalone_endpoint(settings, nnodes)
        job_id = settings.rdzv_id or str(uuid.uuid4())
    else:
        host, port = _static_endpoint(settings) if static else _c10d_endpoint(settings)
        node_rank = settings.node_rank if static else None
        job_id = settings.rdzv_id or "none"
    if port == 0 and nnodes > 1:
        option = Options.rdzv_endpoint if endpoint else Options.master_port
        raise settings.error(option, "several nodes need a port that they all know, not 0")
    join_timeout = _join_timeout(settings, _STATIC_JOIN_SECONDS if static else _C10D_JOIN_SECONDS)
    local_addr = None if node_rank is not None else settings.local_addr
    return Rendezvous(nnodes, node_rank, host, port, job_id, local_addr, conf.get("is_host"), join_timeout)


def _standalone_endpoint(settings: Settings, nnodes: int) -> tuple[str, int]:
    if nnodes > 1:
        raise settings.error(
            Options.standalone, f"it means one node, but {settings.source(Options.nnodes)} asks for more"
        )
    reason = "--standalone picks its own address and port" if settings.standalone else "--nnodes is 1"
    if settings.node_rank:
        settings.note_unused(Options.node_rank, "--nnodes is 1, so this node runs a job of its own")
    if settings.master_addr not in ("127.0.0.1", "localhost"):
        settings.note_unused(Options.master_addr, reason)
    if settings.master_port:
        settings.note_unused(Options.master_port, reason)
    if settings.rdzv_endpoint:
        settings.note_unused(Options.rdzv_endpoint, reason)
    return "localhost", 0


def _static_endpoint(settings: Settings) -> tuple[str, int]:
    count = settings.nnodes + settings.spare_nodes
    if settings.node_rank >= count:
        size = (
            name_nodes_asked_for(count, settings.spare_nodes) if settings.spare_nodes else f"--nnodes {count}"
        )
        raise settings.error(Options.node_rank, f"with {size}, node ranks go from 0 to {count - 1}")
    settings.note_unused(Options.local_addr, "a static rendezvous uses node 0's given address")
    if not settings.rdzv_endpoint:
        if not settings.master_addr:
            raise settings.error(Options.master_addr, "the value is empty")
        port = settings.master_port
        return settings.master_addr, _STATIC_PORT if port is None else port
    host, port = settings.rdzv_endpoint
    if port is None:
        raise settings.error(
            Options.rdzv_endpoint, f"give a port ({host}:{_STATIC_PORT}), or add --rdzv-backend c10d"
        )
    _note_master_unused(settings, "--rdzv-endpoint takes its place")
    return host, port


def _c10d_endpoint(settings: Settings) -> tuple[str, int]:
    _note_master_unused(settings, "the c10d rendezvous is at --rdzv-endpoint")
    settings.note_unused(Options.node_rank, "c10d assigns node ranks itself")
    host, port = settings.rdzv_endpoint or ("localhost", None)
    if settings.nnodes + settings.spare_nodes == 1:  # a single node needs no rendezvous
        return "localhost", 0
    return host, _C10D_PORT if port is None else port


def _note_master_unused(settings: Settings, reason: str) -> None:
    for option in (Options.master_addr, Options.master_port):
        settings.note_unused(option, reason)


def _rdzv_conf(settings: Settings) -> dict[str, Any]:
    """Parses --rdzv-conf, and notes the keys that have no effect."""
    conf, used = {}, dict(_CONF_USED)
    if min_nnodes(settings):
        used["last_call_timeout"] = values.seconds
    for key, text in settings.rdzv_conf.items():
        if key in used:
            try:
                conf[key] = used[key](text)
            except ValueError as error:
                raise settings.error(Options.rdzv_conf, f"{key}: {error}") from error
        else:
            hint = "" if key in _CONF_UNUSED else did_you_mean(key, [*_CONF_USED, *_CONF_UNUSED])
            note = f"{key} in {settings.source(Options.rdzv_conf)} has no effect{hint}"
            if note not in settings.notes:
                settings.notes.append(note)
    return conf
