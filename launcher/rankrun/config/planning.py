"""Builds a launcher's plan from its settings. Any mistake in the options alone is a usage error here."""

import itertools
import os
import re
import sys
from collections.abc import Mapping, Sequence

from rankrun.config import placement, values
from rankrun.config.checks import preflight
from rankrun.config.console import choose_reporting
from rankrun.config.nproc import ranks_per_node
from rankrun.config.options import Options
from rankrun.config.placement import find_membership, size_warnings
from rankrun.config.settings import Settings
from rankrun.core.flags import HERE_PREFIX, VALUE_PREFIX, Flag
from rankrun.core.membership import Membership
from rankrun.core.plan import (
    STDERR,
    STDOUT,
    Command,
    OutputOptions,
    ParallelDegrees,
    Plan,
    SupervisionOptions,
)
from rankrun.core.report import UsageError
from rankrun.core.wrapping import WRAP_VARIABLE
from rankrun.ranks import numa
from rankrun.runtimes.job_id import given_job_id
from rankrun_preflight.hardware import visible_gpus
from rankrun_preflight.ranksets import name_ranks

_GRACE_VARIABLE, _GRACE_SECONDS = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30
_UNSUPPORTED_VARIABLES = ("TORCHELASTIC_ENABLE_FILE_TIMER", "TORCHELASTIC_HEALTH_CHECK_PORT")


def make_plan(
    settings: Settings, words: Sequence[str], check_only: bool, driven: Membership | None = None
) -> Plan:
    """Returns the plan for `words`, which are the script and its arguments.

    If a driver started this launcher, `driven` has the node rank and the rendezvous that it assigned.
    """
    environment = rank_environment(settings)
    command = command_of(settings, words, environment)
    if command.target is None and not check_only:
        raise no_script(settings)
    placement.validate_spares(settings, check_only)
    member = driven or find_membership(settings)
    rendezvous = placement.resolve(settings, member, is_driven=driven is not None)
    share = member.share if member else None
    environment = {**(member.variables if member else {}), **environment}
    nproc = 1 if share else ranks_per_node(settings, command, environment, member)
    nproc_is_given = settings.is_set(Options.nproc_per_node) or share or (member and member.nproc)
    if nproc > 1:
        environment.setdefault("OMP_NUM_THREADS", "1")
    flags = settings.flags()
    if rendezvous.nodes_with_ranks == 1:
        _check_gates(flags, nproc)
    _check_virtual_ranks(settings, nproc, environment)
    settings.notes += [
        f"{name} has no effect under rankrun" for name in _UNSUPPORTED_VARIABLES if name in environment
    ]
    report_mode, is_deputy = choose_reporting(settings.environ, member, rendezvous)
    return Plan(
        command=command,
        nproc=nproc,
        role=settings.role,
        environment=environment,
        explicit_variables=frozenset(name for name, _ in settings.env),
        flags=flags,
        degrees=ParallelDegrees(settings.tp, settings.pp, settings.cp),
        virtual_local_rank=settings.virtual_local_rank,
        cpus=_cpus(settings, nproc, environment),
        token=settings.environ.get("RANKRUN_TOKEN") or None,
        rendezvous=rendezvous,
        preflight=preflight(settings, nproc, command.arguments, check_only),
        supervision=supervision(settings, is_driven=driven is not None),
        output=_output(settings, nproc),
        share=share,
        report_mode=report_mode,
        is_deputy=is_deputy,
        job_id=given_job_id(environment),
        nproc_is_default=not nproc_is_given,
        warnings=tuple(size_warnings(settings, rendezvous.nnodes)),
    )


def no_script(settings: Settings) -> UsageError:
    """Returns the error for a missing script. An option without a value may have consumed its name."""
    for key, texts in settings.raw.items():
        if texts[-1].endswith(".py"):
            return settings.error(Options.by_key(key), f"it needs a value before {texts[-1]}")
    return UsageError("name the script to run, as in: rankrun --nproc-per-node 2 train.py (see --help)")


def _check_gates(flags: Sequence[Flag], world_size: int) -> None:
    for flag in flags:
        if flag.gate and min(flag.gate) >= world_size:
            raise UsageError(
                f"the gate of {flag.name} names {name_ranks(flag.gate)}, but the world size is {world_size}"
            )


def rank_environment(settings: Settings, is_wrapped: bool = False) -> dict[str, str]:
    """Returns the environment that all ranks on this node inherit, or that a wrapped command does."""
    ours = ("RANKRUN_TOKEN", "RANKRUN_HOOK", "RANKRUN_FORKSERVER", WRAP_VARIABLE, VALUE_PREFIX, HERE_PREFIX)
    environment = {name: value for name, value in settings.environ.items() if not name.startswith(ours)}
    for name, value in settings.env:
        if value is not None:
            environment[name] = value
        elif name not in environment:
            settings.notes.append(f"--env {name} has no effect: that environment variable is not set here")
    if not is_wrapped:
        environment.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    return environment


def command_of(settings: Settings, words: Sequence[str], environment: Mapping[str, str]) -> Command:
    """Returns what each rank runs. A script on the command line replaces the job file's script and args."""
    target, arguments = settings.job.script, settings.job.arguments
    if words:
        target, arguments = words[0], tuple(words[1:])
    if target is not None and not target.strip():
        raise UsageError("the script's name is empty")
    if settings.run_path:
        for option in (Options.module, Options.no_python):
            settings.note_unused(option, "--run-path takes precedence")
        return Command("script", target, arguments, sys.executable)
    if settings.module and settings.no_python:
        raise settings.error(
            Options.module, f"it cannot be combined with {settings.source(Options.no_python)}"
        )
    python = environment.get("PYTHON_EXEC") or sys.executable
    if settings.no_python:
        return _unwrap_python(Command("program", target, arguments, python))
    return Command("module" if settings.module else "script", target, arguments, python)


def _unwrap_python(program: Command) -> Command:
    """Treats `--no-python python train.py` as the Python script that it is, so that it can be checked."""
    if program.target and re.fullmatch(r"python[0-9.]*", os.path.basename(program.target)):
        options = tuple(itertools.takewhile(lambda word: word in ("-u", "-B"), program.arguments))
        match program.arguments[len(options) :]:
            case ("-m", module, *arguments):
                return Command("module", module, tuple(arguments), program.target, options)
            case (script, *arguments) if not script.startswith("-") and "${" not in script:
                return Command("script", script, tuple(arguments), program.target, options)
    return program


def _check_virtual_ranks(settings: Settings, nproc: int, environment: Mapping[str, str]) -> None:
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if settings.virtual_local_rank and visible is not None and len(visible.split(",")) < nproc:
        raise settings.error(
            Options.virtual_local_rank, f"CUDA_VISIBLE_DEVICES={visible} has too few GPUs for {nproc} ranks"
        )


def _cpus(settings: Settings, nproc: int, environment: Mapping[str, str]) -> tuple[frozenset[int], ...]:
    """Returns the CPUs to which each local rank is bound, or nothing without `--numa-binding`."""
    if not (mode := settings.numa_binding):
        return ()
    gpus = visible_gpus(environment)
    if len(gpus) < nproc:
        raise settings.error(
            Options.numa_binding, f"it needs an NVIDIA GPU for each of {nproc} ranks, and found {len(gpus)}"
        )
    try:
        return tuple(
            numa.cpus_by_gpu(mode, [gpu.pci_bus_id for gpu in gpus], os.sched_getaffinity(0))[:nproc]
        )
    except (OSError, ValueError) as error:
        raise settings.error(Options.numa_binding, error) from error


def supervision(settings: Settings, is_driven: bool) -> SupervisionOptions:
    settings.note_unused(Options.monitor_interval, "rankrun notices an exit at once")
    if settings.start_method != "spawn":
        settings.note_unused(Options.start_method, "each rank behaves as a new process; see --cold-start")
    if settings.no_watch:
        for option in (Options.hang_timeout, Options.stall_timeout):
            settings.note_unused(option, "the watch is off")
    return SupervisionOptions(
        max_restarts=settings.max_restarts,
        shutdown_timeout=grace_period(settings),
        signals=settings.signals_to_handle,
        watch=not settings.no_watch,
        hang_timeout=settings.hang_timeout or None,
        stall_timeout=settings.stall_timeout or None,
        wants_status_views=bool(settings.html) and not is_driven,
        cold_start=settings.cold_start,
        max_requeues=settings.max_requeues if settings.requeue else 0,
    )


def grace_period(settings: Settings) -> float:
    """Returns how many seconds ranks may take to exit before they are killed."""
    if settings.shutdown_timeout is not None:
        return settings.shutdown_timeout
    try:
        return values.seconds(settings.environ.get(_GRACE_VARIABLE) or str(_GRACE_SECONDS))
    except ValueError as error:
        raise UsageError(f"{_GRACE_VARIABLE}: {error}") from error


def _output(settings: Settings, nproc: int) -> OutputOptions:
    if settings.logs_specs != "default":
        raise settings.error(
            Options.logs_specs, "log plug-ins are not supported; use --log-dir, --redirects and --tee"
        )
    log_dir = settings.log_dir or None
    if log_dir and log_dir != os.devnull:
        settings.require_writable(Options.log_dir, log_dir)
    shown = settings.local_ranks_filter
    if shown and min(shown) >= nproc:
        source = settings.source(Options.local_ranks_filter)
        settings.notes.append(f"{source} hides all {nproc} ranks of this node")
    filters = {STDOUT: settings.duplicate_stdout_filters, STDERR: settings.duplicate_stderr_filters}
    return OutputOptions(
        log_dir=log_dir,
        redirects=settings.redirects,
        tee=settings.tee,
        shown_ranks=shown,
        filters={stream: needles for stream, needles in filters.items() if needles},
        log_events=settings.event_log_handler == "console",
    )
