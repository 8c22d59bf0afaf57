"""torchrun's rules for which of its rendezvous options count."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rankrun.config import values
from rankrun.config.settings import Settings
from rankrun.config.values import NodeRange
from rankrun.core.flags import parse_switch
from rankrun.core.membership import Membership, PlatformValue
from rankrun.core.plan import Elasticity, Rendezvous
from rankrun.core.report import UsageError
from rankrun.platforms import FINDERS, slurm
from rankrun.platforms.larger_job import JOB_SMALLER, signs_of_a_larger_job
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import Guard
from rankrun_preflight.spelling import did_you_mean

_STATIC_PORT, _C10D_PORT = 29500, 29400
_STATIC_JOIN_SECONDS, _C10D_JOIN_SECONDS = 900, 600
_LAST_CALL_SECONDS = 30
_FORGOTTEN_SRUN_SECONDS = 30
_FORGOTTEN_SRUN = "this is a SLURM job's shell, which runs once: put srun in front, or leave out --node-rank."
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


def resolve(settings: Settings, member: Membership | None, is_driven: bool) -> Rendezvous:
    """A driver's word is final. A platform's fills in what the options leave out."""
    if isinstance(settings["nnodes"], values.NodeRange):
        return _elastic(settings, member)
    if member is None or (member.nnodes == 1 and not is_driven):
        meeting = _from_options(settings)
        held = slurm.allocation(settings.environ) if meeting.nnodes > 1 else None
        if held and len(held.hosts) >= meeting.nnodes and meeting.node_rank is not None:
            patience = _join_timeout(settings, _FORGOTTEN_SRUN_SECONDS)
            return replace(meeting, advice=_FORGOTTEN_SRUN, join_timeout=patience)
        return meeting
    is_final = is_driven or (member.share is not None and settings["nnodes"] != member.nnodes)
    if not is_final and settings["rdzv_backend"] == "c10d" and settings["rdzv_endpoint"]:
        return replace(_from_options(settings), advice=member.advice)
    host, port = member.host, member.port or _STATIC_PORT
    if not is_driven:
        named = settings["master_addr"] if settings.place("master_addr") else None
        named, chosen = settings["rdzv_endpoint"] or (named, settings["master_port"])
        host, port = named or host, chosen or (_STATIC_PORT if named else port)
    settings.note_unused("local_addr", "the platform tells where node 0 is")
    if not host:
        raise settings.error(
            "master_addr", "the platform does not say which host is node 0; name it, or add --standalone"
        )
    node_rank = settings["node_rank"] if settings.place("node_rank") and not is_final else member.node_rank
    if node_rank >= member.nnodes:
        raise settings.error("node_rank", f"node ranks go from 0 to {member.nnodes - 1}")
    job_id, patience = (
        settings["rdzv_id"] or member.id or "none",
        _join_timeout(settings, _STATIC_JOIN_SECONDS),
    )
    return Rendezvous(
        member.nnodes, node_rank, host, port, job_id, None, None, patience, member.names, member.advice
    )


def _elastic(settings: Settings, driven: Membership | None) -> Rendezvous:
    least, last_call = settings["nnodes"].least, _conf(settings).get("last_call_timeout", _LAST_CALL_SECONDS)
    if driven:
        meeting = Rendezvous(
            nnodes=driven.nnodes,
            node_rank=None,
            host=driven.host or "",
            port=driven.port or _C10D_PORT,
            id=settings["rdzv_id"] or driven.id or "none",
            local_addr=None,
            is_host=driven.node_rank == 0,
            join_timeout=_join_timeout(settings, _STATIC_JOIN_SECONDS),
        )
        return replace(meeting, elasticity=Elasticity(least, last_call, is_open=False))
    if settings["standalone"] and least == 1:
        return _from_options(settings, nnodes=1)
    if settings["rdzv_backend"] != "c10d" and not settings["standalone"]:
        problem = "an elastic job needs --rdzv-backend c10d with --rdzv-endpoint, or --hosts"
        raise settings.error("nnodes", problem)
    return replace(_from_options(settings), elasticity=Elasticity(least, last_call))


def _join_timeout(settings: Settings, default: float) -> float:
    conf = _conf(settings)
    timeouts = (settings["join_timeout"], conf.get("join_timeout"), conf.get("timeout"))
    return next((timeout for timeout in timeouts if timeout is not None), default)


def _from_options(settings: Settings, nnodes: int = 0) -> Rendezvous:
    nnodes, endpoint = nnodes or int(settings["nnodes"]), settings["rdzv_endpoint"]
    static = settings["rdzv_backend"] == "static"
    conf = _conf(settings)
    node_rank = None
    if settings["standalone"] or (static and nnodes == 1 and not endpoint and not settings["master_port"]):
        host, port = _standalone(settings, nnodes)
        job_id = settings["rdzv_id"] or str(uuid.uuid4())
    else:
        host, port = _static(settings) if static else _c10d(settings)
        node_rank = settings["node_rank"] if static else None
        job_id = settings["rdzv_id"] or "none"
    if port == 0 and nnodes > 1:
        key = "rdzv_endpoint" if endpoint else "master_port"
        raise settings.error(key, "several nodes need a port that they all know, not 0")
    join_timeout = _join_timeout(settings, _STATIC_JOIN_SECONDS if static else _C10D_JOIN_SECONDS)
    local_addr = None if node_rank is not None else settings["local_addr"]
    return Rendezvous(nnodes, node_rank, host, port, job_id, local_addr, conf.get("is_host"), join_timeout)


def _standalone(settings: Settings, nnodes: int) -> tuple[str, int]:
    if nnodes > 1:
        raise settings.error("standalone", f"it means one node, but {settings.place('nnodes')} asks for more")
    reason = "--standalone picks its own" if settings["standalone"] else "--nnodes is 1"
    if settings["node_rank"]:
        settings.note_unused("node_rank", "--nnodes is 1, so this node runs a job of its own")
    if settings["master_addr"] not in ("127.0.0.1", "localhost"):
        settings.note_unused("master_addr", reason)
    if settings["master_port"]:
        settings.note_unused("master_port", reason)
    if settings["rdzv_endpoint"]:
        settings.note_unused("rdzv_endpoint", reason)
    return "localhost", 0


def _static(settings: Settings) -> tuple[str, int]:
    if settings["node_rank"] >= settings["nnodes"]:
        count = settings["nnodes"]
        raise settings.error("node_rank", f"with --nnodes {count}, node ranks go from 0 to {count - 1}")
    settings.note_unused("local_addr", "a static rendezvous uses node 0's given address")
    if not settings["rdzv_endpoint"]:
        if not settings["master_addr"]:
            raise settings.error("master_addr", "the value is empty")
        port = settings["master_port"]
        return settings["master_addr"], _STATIC_PORT if port is None else port
    host, port = settings["rdzv_endpoint"]
    if port is None:
        raise settings.error(
            "rdzv_endpoint", f"give a port ({host}:{_STATIC_PORT}), or add --rdzv-backend c10d"
        )
    _note_master_unused(settings, "--rdzv-endpoint takes its place")
    return host, port


def _c10d(settings: Settings) -> tuple[str, int]:
    _note_master_unused(settings, "c10d meets at --rdzv-endpoint")
    settings.note_unused("node_rank", "c10d assigns node ranks itself")
    host, port = settings["rdzv_endpoint"] or ("localhost", None)
    if settings["nnodes"] == 1:  # there is nobody to meet
        return "localhost", 0
    return host, _C10D_PORT if port is None else port


def _note_master_unused(settings: Settings, reason: str) -> None:
    for key in ("master_addr", "master_port"):
        settings.note_unused(key, reason)


def _conf(settings: Settings) -> dict[str, Any]:
    conf, used = {}, dict(_CONF_USED)
    if isinstance(settings["nnodes"], values.NodeRange):
        used["last_call_timeout"] = values.seconds
    for key, text in settings["rdzv_conf"].items():
        if key in used:
            try:
                conf[key] = used[key](text)
            except ValueError as error:
                raise settings.error("rdzv_conf", f"{key}: {error}") from error
        else:
            hint = "" if key in _CONF_UNUSED else did_you_mean(key, [*_CONF_USED, *_CONF_UNUSED])
            note = f"{key} in {settings.place('rdzv_conf')} has no effect{hint}"
            settings.notes += [note] * (note not in settings.notes)
    return conf


# Whether a platform that started this launcher gives it its place. Options that are given come first.


def may_detect(settings: Settings) -> bool:
    """A launch inside a rank inherits the platform's variables, but is no part of that job."""
    return not settings["standalone"] and (
        bool(settings["platform"]) or "RANKRUN_RUN_ID" not in settings.environ
    )


def given_nnodes(settings: Settings) -> int | None:
    return settings["nnodes"] if settings.place("nnodes") else None


def size_warnings(settings: Settings, nnodes: int) -> list[Finding]:
    is_chosen = any(map(settings.place, ("nnodes", "node_rank", "rdzv_endpoint", "hosts", "hostfile", "tpu")))
    if is_chosen or any(JOB_SMALLER in names for names in settings["skip"]):
        return []
    if settings["platform"] in ("local", "ray") or not may_detect(settings):
        return []
    with Guard("the search for a larger job"):
        return signs_of_a_larger_job(settings.environ, nnodes)
    return []


def find_membership(settings: Settings) -> Membership | None:
    chosen, nnodes = settings["platform"], given_nnodes(settings)
    if isinstance(nnodes, NodeRange):  # a place in an elastic job comes only from its rendezvous
        return None
    for name, find in FINDERS.items() if may_detect(settings) else ():
        try:
            found = (
                find(settings.environ, PlatformValue(nnodes, chosen == name))
                if chosen in (None, name)
                else None
            )
        except ValueError as error:
            if nnodes == 1 or settings.place("node_rank") or settings["rdzv_endpoint"]:
                return None  # it needs none of them
            raise UsageError(
                f"cannot read {name}'s variables: {error}; --platform local passes them over"
            ) from error
        if found:
            return _if_it_agrees(settings, found, name)
    if chosen in FINDERS and chosen != "tpu-pod" and may_detect(settings):  # a slice may be one host
        raise settings.error("platform", f"this process has none of the variables that {chosen} sets")
    return None


def _if_it_agrees(settings: Settings, found: Membership, name: str) -> Membership | None:
    nnodes, share = given_nnodes(settings), found.share
    if nnodes == found.nnodes:
        return replace(found, share=None) if settings["nproc_per_node"] != 1 else found
    is_placed = settings["rdzv_endpoint"] or settings.place("node_rank")
    may_be_its_hosts = share and (nnodes == share.hosts or (share.host_rank is None and not is_placed))
    counts_hosts = nnodes and nnodes > 1 and may_be_its_hosts
    if share and (counts_hosts or (nnodes is None and not settings["rdzv_endpoint"])):
        return _one_rank_each(settings, found, name)
    if nnodes is None:
        return None if is_placed else found
    if nnodes > 1 and found.nnodes > 1 and not is_placed:
        raise settings.error(
            "nnodes", f"it asks for {nnodes} nodes, but {name} started {found.nnodes} launchers"
        )
    return None


def _one_rank_each(settings: Settings, found: Membership, name: str) -> Membership:
    """The platform has started a launcher for each rank, so none may start several."""
    here, nproc = found.share.local_size if found.share else 1, settings["nproc_per_node"]
    if isinstance(nproc, int) and nproc not in (1, here):
        problem = f"{name} started {here} tasks on this host, and each would start {nproc} ranks"
        raise settings.error(
            "nproc_per_node", f"{problem}; start one task on each host, or leave the option out"
        )
    return found
