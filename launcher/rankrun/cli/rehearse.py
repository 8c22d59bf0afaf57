"""`rankrun rehearse`."""

import os
import signal
import sys
from collections.abc import Sequence

import click

from rankrun.config.options import Typed
from rankrun.config.planning import NO_SCRIPT, command_of, inherited, rehearsal_limits
from rankrun.config.reporting import bar_character, prepare, publish, say
from rankrun.config.settings import Settings
from rankrun.core.plan import Command
from rankrun.core.report import Ending, Report, UsageError
from rankrun.rehearsal.request import Request, source_of, uses_jax
from rankrun.rehearsal.results import Review
from rankrun.rehearsal.runner import perform, told_to
from rankrun_preflight.memory.device import Device, UnknownDeviceError, device_named
from rankrun_preflight.ranksets import MAX_RANK

_TERMINAL_SECONDS = 0.2


def command(typed: Typed, words: Sequence[str]) -> int:
    """Run a script on imaginary devices: does it fit, and do all ranks issue the same collectives?"""
    settings = Settings(typed, os.environ)
    request = make_request(settings, words)
    prepare(settings)
    for signum in (signal.SIGTERM, signal.SIGHUP):  # so that the ranks and their folder are cleared away
        signal.signal(signum, lambda signum, frame: sys.exit(128 + signum))
    if sys.stderr.isatty():
        performance = perform(request, told_to(_rewrite_line, _TERMINAL_SECONDS))
        _rewrite_line("")
    else:
        performance = perform(request, told_to(say))
    for rank, output in performance.output.items() if settings["show_output"] else ():
        click.echo(f"rankrun: the end of rank {rank}'s output:\n{output}", err=True)
    review = Review(request, performance)
    checks = tuple(result.strict() if settings["strict"] else result for result in review.checks)
    is_refused = any(result.status == "fail" for result in checks)
    report = Report(Ending.refused() if is_refused else Ending("ok", 0), checks)
    if not settings["json"]:
        click.echo(review.text(bar_character()))
    publish(settings, {**report.to_json(), "rehearsal": review.to_json()})
    return report.ending.exit_code


def make_request(settings: Settings, words: Sequence[str]) -> Request:
    environment = inherited(settings)
    script = command_of(settings, words, environment)
    _check_script(script)
    device, source = _device(settings), source_of(script)
    cores, world_size, ranks_per_host = _size(settings, device, uses_jax(source) and device.kind != "cpu")
    if outside := [rank for rank in settings["ranks"] or () if rank >= world_size]:
        raise settings.error("ranks", f"the job has {world_size} ranks, so there is no rank {min(outside)}")
    return Request(
        command=script,
        environment=environment,
        flags=settings.flags(),
        source=source,
        device=device,
        device_name=settings["device"] or "cpu",
        cores=cores,
        world_size=world_size,
        ranks_per_host=ranks_per_host,
        also=settings["ranks"] or frozenset(),
        limits=rehearsal_limits(settings),
    )


def _size(settings: Settings, device: Device, drives_many: bool) -> tuple[int, int, int]:
    """The job's devices, its ranks, and the ranks on a host. In JAX a rank `drives_many` devices."""
    asked = settings["nproc_per_node"] if settings.place("nproc_per_node") else None
    nproc = None if isinstance(asked, str) else asked  # a word, such as gpu, asks for a rank on each device
    # The ranks share out the devices of a slice or a machine. A bare chip's name does not say how many.
    shares_out = drives_many and (asked is None or bool(nproc and device.cores))
    counts_devices = nproc and not shares_out
    on_host = (nproc if counts_devices else device.cores_per_host) or 1
    from_nodes = settings["nnodes"] * on_host if counts_devices or settings.place("nnodes") else 0
    cores = settings["world_size"] or from_nodes or device.cores
    if not cores:
        raise UsageError("give the job's size with --world-size")
    if cores > MAX_RANK:
        raise settings.error("world_size", f"must be at most {MAX_RANK}")
    if shares_out:
        hosts, ranks_per_host = -(-cores // on_host), min(nproc or 1, on_host, cores)
        return cores, hosts * ranks_per_host, ranks_per_host
    return cores, cores, min(cores, nproc or device.cores_per_host or cores)


def _check_script(script: Command) -> None:
    if script.target is None:
        raise UsageError(
            NO_SCRIPT.replace("rankrun --nproc-per-node 2", "rankrun rehearse --world-size 64 --device h100")
        )
    if script.kind == "program":
        raise UsageError("only a Python script or module can be rehearsed")
    if script.kind == "script" and not os.path.isfile(script.target):
        raise UsageError(f"no such script: {script.target}")


def _device(settings: Settings) -> Device:
    try:
        return device_named(settings["device"] or "cpu")
    except UnknownDeviceError as error:
        raise settings.error("device", error) from error


def _rewrite_line(text: str) -> None:
    click.echo(f"\r\x1b[K{text and f'rankrun: {text}'}", err=True, nl=False)
