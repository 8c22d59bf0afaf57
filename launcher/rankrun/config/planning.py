"""From settings to a plan. Whatever is wrong with the options alone is refused here, with exit code 2."""

import itertools
import os
import re
import sys
from collections.abc import Mapping, Sequence

from rankrun.config import placement, values
from rankrun.config.memory import memory_request
from rankrun.config.nproc import ranks_per_node
from rankrun.config.placement import find_membership, size_warnings
from rankrun.config.reporting import check_folder
from rankrun.config.settings import Settings
from rankrun.core import flags as flagset
from rankrun.core.membership import Membership
from rankrun.core.plan import (
    CHECKS,
    REHEARSAL,
    STDERR,
    STDOUT,
    Command,
    Degrees,
    Limits,
    Output,
    Plan,
    Preflight,
    ReportMode,
    Supervision,
)
from rankrun.core.report import UsageError
from rankrun.diagnose import VERDICTS, WARNINGS
from rankrun.ranks import numa
from rankrun_preflight.devices.check import CODES as DEVICE_CODES
from rankrun_preflight.hardware.nvidia import visible_gpus
from rankrun_preflight.known_issues.catalogue import CatalogueError, load_catalogue
from rankrun_preflight.memory.request import Request
from rankrun_preflight.ranksets import name_ranks
from rankrun_preflight.reachability import SKIPPABLE as REACHABILITY_CODES
from rankrun_preflight.scan import CODES as SCAN_CODES
from rankrun_preflight.scan.baseline import without_accepted
from rankrun_preflight.scan.knowledge import Knowledge
from rankrun_preflight.script.facts import Kind
from rankrun_preflight.symmetry import SKIPPABLE as SYMMETRY_CODES
from rankrun_preflight.userfiles import UnreadableFileError

# From settings to what the checks are asked to do.

_SKIPPABLE = (
    *CHECKS,
    REHEARSAL,
    *SCAN_CODES,
    "memory-tight",
    *SYMMETRY_CODES,
    *REACHABILITY_CODES,
    "changed-since-last-good",
    *DEVICE_CODES,
    *VERDICTS,
    *WARNINGS,
)


def preflight(settings: Settings, nproc: int, arguments: Sequence[str], check_only: bool) -> Preflight:
    try:
        catalogue = load_catalogue(settings["known_issues"])
        if settings["scan_knowledge"]:
            Knowledge(settings["scan_knowledge"])
        if settings["scan_baseline"]:
            without_accepted((), settings["scan_baseline"])
    except (CatalogueError, UnreadableFileError) as error:
        raise UsageError(str(error)) from error
    skip = set(CHECKS if settings["no_preflight"] else ())
    skippable = values.Choice((*_SKIPPABLE, *catalogue.codes), listed=CHECKS)
    for names, place in zip(settings["skip"], settings.places("skip"), strict=True):
        try:
            skip.update(map(skippable, names))
        except ValueError as error:
            raise UsageError(f"{place}: {error}") from error
    memory = Request() if "memory" in skip else memory_request(settings, nproc, arguments, for_launch=True)
    rehearses = settings["rehearse"] and not settings["no_preflight"]
    return Preflight(
        only=check_only,
        skip=frozenset(skip),
        strict=settings["strict"],
        scan_knowledge=tuple(settings["scan_knowledge"]),
        scan_baseline=settings["scan_baseline"],
        runtime=settings["runtime"],
        probe_timeout=settings["probe_timeout"],
        memory=memory,
        rehearsal=rehearsal_limits(settings) if rehearses else None,
        named_device=settings["device"] or "",
        catalogue=catalogue,
        shared_dirs=tuple(settings["shared_dir"]),
        output_dirs=tuple(settings["output_dir"]),
    )


def rehearsal_limits(settings: Settings) -> Limits:
    return Limits(
        settings["rehearsal_steps"],
        settings["rehearsal_seconds"],
        settings["rehearsal_ram"],
        settings["allow_network"],
    )


NO_SCRIPT = "name the script to run, as in: rankrun --nproc-per-node 2 train.py (see --help)"
_GRACE_VARIABLE, _GRACE_SECONDS = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30
_UNSUPPORTED_VARIABLES = ("TORCHELASTIC_ENABLE_FILE_TIMER", "TORCHELASTIC_HEALTH_CHECK_PORT")


def make_plan(
    settings: Settings, words: Sequence[str], check_only: bool, driven: Membership | None = None
) -> Plan:
    """`driven` is the place that a driver has given this launcher."""
    environment = inherited(settings)
    command = command_of(settings, words, environment)
    if command.target is None and not check_only:
        raise no_script(settings)
    member = driven or find_membership(settings)
    meeting = placement.resolve(settings, member, is_driven=driven is not None)
    share = member.share if member else None
    environment = {**(member.variables if member else {}), **environment}
    nproc = 1 if share else ranks_per_node(settings, command, environment, member)
    if nproc > 1:
        environment.setdefault("OMP_NUM_THREADS", "1")
    flags = settings.flags()
    for flag in flags if meeting.nnodes == 1 else ():
        if flag.gate and min(flag.gate) >= nproc:
            raise UsageError(
                f"the gate of {flag.name} names {name_ranks(flag.gate)}, but the job has only {nproc}"
            )
    _check_virtual_ranks(settings, nproc, environment)
    settings.notes += [
        f"{name} has no effect under rankrun" for name in _UNSUPPORTED_VARIABLES if name in environment
    ]
    return Plan(
        command=command,
        nproc=nproc,
        role=settings["role"],
        environment=environment,
        vouched_for=frozenset(name for name, _ in settings["env"]),
        flags=flags,
        degrees=Degrees(settings["tp"], settings["pp"], settings["cp"]),
        virtual_local_rank=settings["virtual_local_rank"],
        cpus=_cpus(settings, nproc, environment),
        token=settings.environ.get("RANKRUN_TOKEN") or None,
        rendezvous=meeting,
        preflight=preflight(settings, nproc, command.arguments, check_only),
        supervision=_supervision(settings, is_driven=driven is not None),
        output=_output(settings, nproc),
        share=share,
        report_mode=_report_mode(member),
        nproc_is_default=not (settings.place("nproc_per_node") or share or (member and member.nproc)),
        warnings=tuple(size_warnings(settings, meeting.nnodes)),
    )


def no_script(settings: Settings) -> UsageError:
    """An option that lacks its value has taken the script's name for it."""
    for key, texts in settings.typed.items():
        if texts[-1].endswith(".py"):
            return settings.error(key, f"it needs a value before {texts[-1]}")
    return UsageError(NO_SCRIPT)


def _report_mode(member: Membership | None) -> ReportMode:
    if member is None or not member.one_console:
        return "node"
    return "job" if member.node_rank == 0 else "deputy" if member.node_rank == 1 else "none"


def inherited(settings: Settings) -> dict[str, str]:
    ours = ("RANKRUN_TOKEN", "RANKRUN_HOOK", "RANKRUN_TEMPLATE", flagset.VALUE_PREFIX, flagset.HERE_PREFIX)
    environment = {name: value for name, value in settings.environ.items() if not name.startswith(ours)}
    for name, value in settings["env"]:
        if value is not None:
            environment[name] = value
        elif name not in environment:
            settings.notes.append(f"--env {name} has no effect: that variable is not set here")
    environment.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    return environment


def command_of(settings: Settings, words: Sequence[str], environment: Mapping[str, str]) -> Command:
    target, arguments = (
        (words[0], tuple(words[1:])) if words else (settings.job.script, settings.job.arguments)
    )
    if target is not None and not target.strip():
        raise UsageError("the script's name is empty")
    if settings["run_path"]:
        for key in ("module", "no_python"):
            settings.note_unused(key, "--run-path takes precedence")
        return Command("script", target, arguments, sys.executable)
    if settings["module"] and settings["no_python"]:
        raise settings.error("module", f"it cannot be combined with {settings.place('no_python')}")
    kind: Kind = "module" if settings["module"] else "program" if settings["no_python"] else "script"
    command = Command(kind, target, arguments, environment.get("PYTHON_EXEC") or sys.executable)
    return _seen_through(command) if kind == "program" else command


def _seen_through(program: Command) -> Command:
    """`--no-python python train.py` is a Python script after all, and can be checked as one."""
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
    if settings["virtual_local_rank"] and visible is not None and len(visible.split(",")) < nproc:
        raise settings.error(
            "virtual_local_rank", f"CUDA_VISIBLE_DEVICES={visible} is too few GPUs for {nproc} ranks"
        )


def _cpus(settings: Settings, nproc: int, environment: Mapping[str, str]) -> tuple[frozenset[int], ...]:
    if not (mode := settings["numa_binding"]):
        return ()
    gpus = visible_gpus(environment)
    if len(gpus) < nproc:
        raise settings.error(
            "numa_binding", f"it needs an NVIDIA GPU for each of {nproc} ranks, and found {len(gpus)}"
        )
    try:
        return tuple(
            numa.cpus_by_gpu(mode, [gpu.pci_bus_id for gpu in gpus], os.sched_getaffinity(0))[:nproc]
        )
    except (OSError, ValueError) as error:
        raise settings.error("numa_binding", error) from error


def _supervision(settings: Settings, is_driven: bool) -> Supervision:
    settings.note_unused("monitor_interval", "rankrun notices an exit at once")
    if settings["start_method"] != "spawn":
        settings.note_unused("start_method", "each rank behaves as a new process; see --cold-start")
    if settings["no_watch"]:
        settings.note_unused("hang_timeout", "the watch is off")
    return Supervision(
        max_restarts=settings["max_restarts"],
        shutdown_timeout=grace_period(settings),
        signals=settings["signals_to_handle"],
        watch=not settings["no_watch"],
        hang_timeout=settings["hang_timeout"] or None,
        wants_status_views=bool(settings["html"]) and not is_driven,
        cold_start=settings["cold_start"],
    )


def grace_period(settings: Settings) -> float:
    if settings.place("shutdown_timeout"):
        return float(settings["shutdown_timeout"])
    try:
        return values.seconds(settings.environ.get(_GRACE_VARIABLE) or str(_GRACE_SECONDS))
    except ValueError as error:
        raise UsageError(f"{_GRACE_VARIABLE}: {error}") from error


def _output(settings: Settings, nproc: int) -> Output:
    if settings["logs_specs"] != "default":
        raise settings.error(
            "logs_specs", "log plug-ins are not supported; use --log-dir, --redirects and --tee"
        )
    log_dir = settings["log_dir"] or None
    if log_dir and log_dir != os.devnull:
        check_folder(settings, "log_dir", log_dir)
    shown = settings["local_ranks_filter"]
    if shown and min(shown) >= nproc:
        settings.notes.append(f"{settings.place('local_ranks_filter')} hides all {nproc} ranks of this node")
    filters = {STDOUT: settings["duplicate_stdout_filters"], STDERR: settings["duplicate_stderr_filters"]}
    return Output(
        log_dir=log_dir,
        redirects=settings["redirects"],
        tee=settings["tee"],
        shown_ranks=shown,
        filters={stream: needles for stream, needles in filters.items() if needles},
        log_events=settings["event_log_handler"] == "console",
    )
