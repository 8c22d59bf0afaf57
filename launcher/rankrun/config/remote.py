"""Decides whether this command starts launchers on other hosts, and if so makes the driver's plan."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rankrun.config.options import LAUNCH, Options
from rankrun.config.placement import (
    given_master_addr,
    given_nnodes,
    may_detect,
    min_nnodes,
    validate_spares,
    working_nodes,
)
from rankrun.config.planning import grace_period, no_script
from rankrun.config.settings import Settings
from rankrun.platforms import HOST_OPTIONS, STARTERS, StarterEntry
from rankrun.platforms.base import DEFAULT_JOIN_SECONDS, OptionError, RemoteHosts, Starter, StartRequest
from rankrun.runtimes import job_id

# The driver is slow to import, and most launches have none.
if TYPE_CHECKING:
    from rankrun.driver.driver import RemotePlan
    from rankrun.driver.protocol import Job

_DRIVER_OPTIONS = (
    Options.remote_python,
    Options.zone,
    Options.project,
    Options.internal_ip,
    Options.tunnel_through_iap,
    Options.ray_resources,
)


def make_remote_plan(settings: Settings, words: Sequence[str], check_only: bool) -> "RemotePlan | None":
    """Returns None if this process is itself a launcher."""
    if selected := _select_platform(settings):
        validate_spares(settings, check_only)
        entry, selecting_key = selected
        starter, request = entry.load(), _start_request(settings, entry)
        try:
            remote_hosts = starter.allocate(request)
        except OptionError as error:
            raise settings.error(Options.by_key(error.key), error) from error
        except ValueError as error:
            raise settings.error(Options.by_key(selecting_key), error) from error
        if remote_hosts:
            _validate(settings, words, check_only)
            job = _job(settings, remote_hosts, words, check_only)
            return _remote_plan(settings, starter, request, remote_hosts, job)
    for option in _DRIVER_OPTIONS:
        settings.note_unused(option, "this command starts nothing on other hosts")
    return None


def _select_platform(settings: Settings) -> tuple[StarterEntry, str] | None:
    """The platform that may start the launchers, and the key of the option that its errors are about."""
    given, name = [key for key in HOST_OPTIONS if settings.value_of(Options.by_key(key))], settings.platform
    if len(given) > 1:
        first, second = map(Options.by_key, given[:2])
        raise settings.error(first, f"it cannot be combined with {settings.source(second)}")
    if given:
        if name not in (None, HOST_OPTIONS[given[0]]):
            raise settings.error(
                Options.by_key(given[0]), f"it cannot be combined with {settings.source(Options.platform)}"
            )
        return STARTERS[HOST_OPTIONS[given[0]]], given[0]
    for each, entry in STARTERS.items():
        if each == name or (name is None and entry.variable and entry.variable in settings.environ):
            return entry, "platform"
    return None


def _start_request(settings: Settings, entry: StarterEntry) -> StartRequest:
    request = StartRequest(
        environ=settings.environ,
        python=settings.remote_python or entry.python,
        nnodes=given_nnodes(settings),
        min_nnodes=min_nnodes(settings),
        nproc=settings.nproc_per_node if settings.source(Options.nproc_per_node) else None,
        runtime=settings.runtime,
        join_timeout=settings.join_timeout,
        shutdown_timeout=grace_period(settings),
        has_node_rank=bool(settings.source(Options.node_rank)),
        has_rdzv_endpoint=bool(settings.rdzv_endpoint),
        may_detect=may_detect(settings),
        hosts=settings.hosts,
        hostfile=settings.hostfile,
        tpu=settings.tpu,
        zone=settings.zone,
        project=settings.project,
        internal_ip=settings.internal_ip,
        tunnel_through_iap=settings.tunnel_through_iap,
        ray_resources=settings.ray_resources,
        spares=settings.spare_nodes,
    )
    if request.tpu and request.internal_ip and request.tunnel_through_iap:
        raise settings.error(
            Options.internal_ip, f"it cannot be combined with {settings.source(Options.tunnel_through_iap)}"
        )
    return request


def _validate(settings: Settings, words: Sequence[str], check_only: bool) -> None:
    """Reports a usage error once, before any host is contacted, instead of once for each host."""
    if not (words or settings.job.script or check_only):
        raise no_script(settings)
    for option in LAUNCH:
        settings.value_of(option)  # reading an option parses it
    for option, value in ((Options.standalone, settings.standalone), (Options.node_rank, settings.node_rank)):
        if value:
            raise settings.error(
                option, "it is for a launcher that you start yourself, but here rankrun starts the launchers"
            )


def _job(settings: Settings, remote_hosts: RemoteHosts, words: Sequence[str], check_only: bool) -> "Job":
    from rankrun.driver.protocol import Job, variables_to_forward

    if remote_hosts.ships_directory and words and words[0].startswith(os.getcwd() + os.sep):
        words = (os.path.relpath(words[0]), *words[1:])  # the hosts have the script at another path
    named = tuple(name for name, value in settings.env if value is None)
    if remote_hosts.forwarded is None:
        environment = variables_to_forward(
            settings.environ, named, remote_hosts.shares_files, remote_hosts.withheld
        )
    else:
        environment = dict(remote_hosts.forwarded)
    return Job(
        typed={key: tuple(texts) for key, texts in settings.raw.items()},
        words=tuple(words),
        config=settings.job.for_hosts,
        check_only=check_only,
        directory="" if remote_hosts.ships_directory else os.getcwd(),
        environment={**environment, **job_id.forwarded_variables(settings.environ)},
        named_variables=named,
    )


def _remote_plan(
    settings: Settings, starter: Starter, request: StartRequest, remote_hosts: RemoteHosts, job: "Job"
) -> "RemotePlan":
    from rankrun.driver.driver import RemotePlan

    address, port = settings.rdzv_endpoint or (given_master_addr(settings), None)
    if not remote_hosts.uses_master_addr or address in ("localhost", "127.0.0.1"):
        address = None
    join_timeout = request.join_timeout or DEFAULT_JOIN_SECONDS
    if remote_hosts.queues:  # the transport must time out first, since it knows the reason
        join_timeout += DEFAULT_JOIN_SECONDS
    return RemotePlan(
        starter=starter,
        remote_hosts=remote_hosts,
        job=job,
        python=request.python,
        address=address,
        port=port or settings.master_port or 0,
        join_timeout=join_timeout,
        signals=settings.signals_to_handle,
        min_nnodes=working_nodes(settings, len(remote_hosts.hosts)) if request.spares else request.min_nnodes,
    )
