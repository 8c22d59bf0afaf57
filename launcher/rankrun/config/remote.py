"""Whether this command drives a job on other hosts, and from settings to the driver's mission."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rankrun.config.options import LAUNCH
from rankrun.config.placement import given_nnodes, may_detect
from rankrun.config.planning import grace_period, no_script
from rankrun.config.settings import Settings
from rankrun.config.values import NodeRange
from rankrun.driver.protocol import Job, forwarded
from rankrun.platforms import slurm, transports
from rankrun.platforms.hostlist import read_hostfile
from rankrun.platforms.transports import RemoteHosts

if TYPE_CHECKING:
    from rankrun.driver.driver import RemotePlan

_PATIENCE_SECONDS = 900
_ROUTES = ("internal_ip", "tunnel_through_iap")
_PLATFORM_OF = {"hosts": "ssh", "hostfile": "ssh", "tpu": "tpu-pod"}


def make_remote_plan(settings: Settings, words: Sequence[str], check_only: bool) -> "RemotePlan | None":
    python = settings["remote_python"] or ("python3" if settings["tpu"] else sys.executable)
    if not (remote_hosts := _remote_hosts(settings, python)):
        for key in ("remote_python", "zone", "project", *_ROUTES, "ray_resources"):
            settings.note_unused(key, "no other host is started from here")
        return None
    if not (words or settings.job.script or check_only):
        raise no_script(settings)
    for option in LAUNCH:  # a mistake is said once, before any host is called
        settings[option.key]
    for key in ("standalone", "node_rank"):
        if settings[key]:
            raise settings.error(
                key, "it is for a launcher that you start yourself, and rankrun starts these"
            )
    job = _job(settings, remote_hosts, words, check_only)
    named_master = settings["master_addr"] if settings.place("master_addr") else None
    address, port = settings["rdzv_endpoint"] or (named_master, None)
    # A SLURM job's batch host need not be node 0.
    if remote_hosts.platform == "slurm" or address in ("localhost", "127.0.0.1"):
        address = None
    patience = settings["join_timeout"] or _PATIENCE_SECONDS
    if remote_hosts.platform == "ray":  # the carrier gives up first, and knows why
        patience += _PATIENCE_SECONDS
    from rankrun.driver.driver import RemotePlan  # slow to import, and most launches have no driver

    return RemotePlan(
        remote_hosts,
        job,
        python,
        address,
        port or settings["master_port"] or 0,
        patience,
        settings["signals_to_handle"],
        settings["nnodes"].least if isinstance(settings["nnodes"], NodeRange) else 0,
    )


def _job(settings: Settings, remote_hosts: RemoteHosts, words: Sequence[str], check_only: bool) -> Job:
    is_shipped = remote_hosts.platform == "ray"  # the working folder, to another path
    if is_shipped and words and words[0].startswith(os.getcwd() + os.sep):
        words = (os.path.relpath(words[0]), *words[1:])
    named = tuple(name for name, value in settings["env"] if value is None)
    if remote_hosts.platform == "slurm":  # srun takes the rest along
        environment = slurm.of_the_users_tasks(settings.environ)
    else:
        environment = forwarded(settings.environ, named, not remote_hosts.own_files)
    if is_shipped and "RAY_JOB_CONFIG_JSON_ENV_VAR" in settings.environ and "OMP_NUM_THREADS" not in named:
        environment.pop("OMP_NUM_THREADS", None)  # `ray job submit` passes on the limit of its own actor
    return Job(
        typed={key: tuple(texts) for key, texts in settings.typed.items()},
        words=tuple(words),
        config=settings.job.text,
        check_only=check_only,
        folder="" if is_shipped else os.getcwd(),
        environment=environment,
        named=named,
    )


def _remote_hosts(settings: Settings, python: str) -> RemoteHosts | None:
    given = [key for key in _PLATFORM_OF if settings[key]]
    platform, nnodes = settings["platform"], given_nnodes(settings)
    if len(given) > 1 or (given and platform not in (None, _PLATFORM_OF[given[0]])):
        other = settings.place(given[1] if len(given) > 1 else "platform")
        raise settings.error(given[0], f"it cannot be combined with {other}")
    try:
        if given == ["tpu"]:
            return _tpu(settings, python)
        if given:
            hosts = settings["hosts"] or read_hostfile(settings["hostfile"])
            if (least := nnodes.least if isinstance(nnodes, NodeRange) else nnodes or 0) > len(hosts):
                raise settings.error("nnodes", f"it asks for {least} nodes, and only {len(hosts)} are listed")
            return transports.through_ssh(hosts[:nnodes], python, settings["join_timeout"])
        if platform == "ssh":
            raise ValueError("name the hosts with --hosts or --hostfile")
        return _ray(settings) if platform == "ray" else _slurm(settings, python)
    except ValueError as error:
        raise settings.error(given[0] if given else "platform", error) from error


def _refuse_if_elastic(settings: Settings, reason: str) -> None:
    if isinstance(settings["nnodes"], NodeRange):
        raise settings.error("nnodes", f"this job cannot be elastic: {reason}")


def _tpu(settings: Settings, python: str) -> RemoteHosts:
    _refuse_if_elastic(settings, "a TPU slice needs all its workers")
    place = [f"--{key}={settings[key]}" for key in ("zone", "project") if settings[key]]
    routes = [f"--{key.replace('_', '-')}" for key in _ROUTES if settings[key]]
    if routes[1:]:
        raise settings.error(_ROUTES[0], f"it cannot be combined with {settings.place(_ROUTES[1])}")
    remote_hosts = transports.through_gcloud(settings["tpu"], place, routes, python)
    if given_nnodes(settings) not in (None, len(remote_hosts.hosts)):
        raise settings.error(
            "nnodes", f"{settings['tpu']} has {len(remote_hosts.hosts)} workers, and a job needs them all"
        )
    return remote_hosts


def _ray(settings: Settings) -> RemoteHosts:
    _refuse_if_elastic(settings, "on Ray, rankrun reserves all nodes together; give one number")
    spec = {
        "nnodes": settings["nnodes"],
        "nproc": settings["nproc_per_node"] if settings.place("nproc_per_node") else None,
        "resources": settings["ray_resources"],
        "runtime": settings["runtime"],
        "patience": settings["join_timeout"] or _PATIENCE_SECONDS,
        "grace": grace_period(settings),
    }
    return transports.through_ray(spec)


def _slurm(settings: Settings, python: str) -> RemoteHosts | None:
    environ, nnodes = settings.environ, given_nnodes(settings)
    if (
        settings["platform"] not in (None, "slurm")
        or not may_detect(settings)
        or "OMPI_COMM_WORLD_SIZE" in environ
    ):
        return None
    places_itself = settings.place("node_rank") or (nnodes is None and settings["rdzv_endpoint"])
    if places_itself or not (held := slurm.allocation(environ)):
        return None
    if isinstance(nnodes, NodeRange) and settings["rdzv_endpoint"]:  # it is one of the job's launchers
        return None
    _refuse_if_elastic(settings, "put srun in front, and give --rdzv-backend c10d and --rdzv-endpoint")
    if (nnodes or 0) > len(held.hosts):
        if settings["rdzv_endpoint"]:  # it may meet another job's launchers
            return None
        raise settings.error("nnodes", f"it asks for {nnodes} nodes, and the SLURM job has {len(held.hosts)}")
    if settings["rdzv_endpoint"] and slurm.has_steps(environ):  # srun is not forgotten: this is one more node
        return None
    if held.is_here or (nnodes == 1 and "SLURMD_NODENAME" in environ):
        return None
    return transports.through_srun(environ, held, nnodes or len(held.hosts), python)
