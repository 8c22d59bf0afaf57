"""Plans `rankrun wrap`: the supervision of the command, and the launches and checks that it gives rise to."""

import os
import shutil
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rankrun.checks import ALL_CHECKS, TABLE
from rankrun.config.checks import preflight
from rankrun.config.options import NOT_FOR_WRAP, WRAP, HostOptions, Option, Options, RawOptions
from rankrun.config.options import OutputOptions as OutputOptionGroup
from rankrun.config.planning import make_plan, rank_environment, supervision
from rankrun.config.settings import Settings
from rankrun.core.plan import Command, OutputOptions, ParallelDegrees, Plan, Rendezvous, StreamChoice
from rankrun.core.report import UsageError
from rankrun.core.wrapping import JobDescription, NestedRequest, WrappedCommand

_EXAMPLE = "rankrun wrap accelerate launch train.py"
# These have an effect only where rankrun starts the ranks.
_FOR_TORCHRUN = (
    *(option for option in OutputOptionGroup.all() if option in WRAP),
    *(Options.virtual_local_rank, Options.numa_binding, Options.requeue, Options.rehearse),
)


def wrap_settings(raw: RawOptions, environ: Mapping[str, str]) -> Settings:
    """Returns wrap's own settings. Raises `UsageError` for an option that only the command can decide."""
    settings = Settings(raw, _without_torchruns_options(environ))
    for option in filter(settings.is_set, NOT_FOR_WRAP):
        if option is Options.spare_nodes or option in HostOptions.all():
            problem = (
                "rankrun wrap starts nothing on other hosts; run it on each, as in: srun rankrun wrap ..."
            )
        else:
            problem = "the wrapped command decides this; give it its own option, after its name"
        raise settings.error(option, problem)
    return settings


def make_wrap_plan(settings: Settings, raw: RawOptions, words: Sequence[str], address: str) -> Plan:
    """Returns the plan that runs the command as one process, which can reach this launcher at `address`."""
    environment = {**_torchruns_options(os.environ), **rank_environment(settings, is_wrapped=True)}
    command = _command(words, environment)
    checks = preflight(settings, 1, words, check_only=False)
    later = {spec.name for spec in TABLE if spec.when_wrapped != "before"}
    options = {key: tuple(texts) for key, texts in raw.items()}
    for option in WRAP:
        settings.value_of(option)  # a nested launcher would find a mistake much later
    for_torchrun = tuple(filter(None, map(settings.source, _FOR_TORCHRUN)))
    return Plan(
        command=command,
        nproc=1,
        role="default",
        environment=environment,
        explicit_variables=frozenset(name for name, _ in settings.env),
        flags=settings.flags(),
        degrees=ParallelDegrees(),
        virtual_local_rank=False,
        cpus=(),
        token=settings.environ.get("RANKRUN_TOKEN") or None,
        rendezvous=Rendezvous(1, None, "localhost", 0, str(uuid.uuid4()), None, None, join_timeout=600),
        # Nothing is known about the job yet, so nothing here may refuse it.
        preflight=replace(checks, skip=checks.skip | later, strict=False, runtime=None, rehearsal=None),
        supervision=replace(supervision(settings, is_driven=False), max_requeues=0),
        output=OutputOptions(None, StreamChoice(), StreamChoice(), None, {}, log_events=False),
        share=None,
        report_mode="node",
        wrapped=WrappedCommand(
            address,
            options,
            tuple(settings.notes),
            dict(os.environ),
            checks.skip,
            checks.strict,
            for_torchrun,
        ),
    )


def _command(words: Sequence[str], environment: Mapping[str, str]) -> Command:
    if not words:
        raise UsageError(f"name the command to wrap, as in: {_EXAMPLE}")
    name = words[0]
    if not shutil.which(name, path=environment.get("PATH")):
        if "=" in name and name.partition("=")[0].isidentifier():
            raise UsageError(f"set {name.partition('=')[0]} before `rankrun wrap`, and not after it")
        if " " in name and not os.path.exists(name):
            raise UsageError("write the command without quotes, or as: rankrun wrap sh -c 'COMMAND'")
        if not os.path.isfile(name):
            raise UsageError(f"cannot find the command {name!r}")
        interpreter = "python" if name.endswith(".py") else "bash"
        raise UsageError(f"{name} is not a command; write: rankrun wrap {interpreter} {name}")
    return Command("program", name, tuple(words[1:]), sys.executable, is_literal=True)


# What a nested launcher does


def plan_takeover(request: NestedRequest) -> tuple[Settings, Plan]:
    """Plans a launch that was meant for torchrun. wrap's options win over the launch's, however given."""
    job = request.job
    own = Settings(*_own_options(request))
    theirs = {key: texts for key, texts in job.options.items() if not own.is_set(Options.by_key(key))}
    return _plan(request, theirs, check_only=False)


def why_no_takeover(job: JobDescription) -> str:
    """Says why rankrun cannot carry out the launch even without wrap's options, if that is so."""
    try:
        make_plan(Settings({**job.options, "platform": ["local"]}, {}), job.words, check_only=False)
    except UsageError as error:
        return f"rankrun rejects {error}"
    return ""


def plan_checks(request: NestedRequest) -> Plan:
    """Plans the checks of a job whose processes the command has started itself."""
    job = request.job
    options = {**job.options, "standalone": ("true",), "nproc_per_node": (str(_ranks_here(job)),)}
    _, plan = _plan(request, options, check_only=True)
    memory = plan.preflight.memory
    memory = replace(memory, given={"world_size": job.world_size, **memory.given})
    others = set(ALL_CHECKS) - {spec.name for spec in TABLE if spec.when_wrapped == "joined"}
    skip = plan.preflight.skip | others
    checks = replace(plan.preflight, skip=skip, memory=memory, world_size=job.world_size)
    return replace(plan, preflight=checks, report_mode="none")


def _ranks_here(job: JobDescription) -> int:
    """Not every launcher tells. Too few ranks can only make a check more lenient."""
    text = job.environment.get("LOCAL_WORLD_SIZE", "")
    return int(text) if text.isdecimal() and 0 < int(text) <= job.world_size else 1


def _plan(request: NestedRequest, options: RawOptions, check_only: bool) -> tuple[Settings, Plan]:
    job = request.job
    raw, environ = _own_options(request)
    if check_only:  # these would be judged as if the job had only this host's ranks
        raw = {key: texts for key, texts in raw.items() if key != Options.gate.key}
    # Like torchrun, the launch goes by its options alone, whatever a scheduler's variables say.
    settings = Settings({**options, **raw, "platform": ["local"]}, environ)
    plan = make_plan(settings, job.words, check_only)
    settings.notes[:] = [note for note in settings.notes if note not in request.notes]
    command = replace(plan.command, python=job.python) if plan.command.kind == "program" else plan.command
    environment = {**_torchruns_options(job.environment), **plan.environment}
    return settings, replace(plan, command=command, environment=environment)


def _own_options(request: NestedRequest) -> tuple[RawOptions, Mapping[str, str]]:
    """Returns wrap's options and variables. Their paths keep their meaning if the command has moved on."""
    raw, environ = dict(request.options), _without_torchruns_options(request.job.environment)
    for option in NOT_FOR_WRAP:  # the command may have set one since
        for name in option.variables:
            environ.pop(name, None)
    if request.directory != request.job.directory:
        for option in WRAP:
            if option.key in raw:
                raw[option.key] = tuple(
                    _anchored(option, text, request.directory) for text in raw[option.key]
                )
            for name in environ.keys() & option.variables:
                environ[name] = _anchored(option, environ[name], request.directory)
    return raw, environ


def _anchored(option: Option[Any], text: str, directory: str) -> str:
    path = os.path.join(directory, text)
    is_path = option.metavar in ("FILE", "DIR") or (option is Options.model and os.path.exists(path))
    return path if text and is_path else text


def _torchruns_options(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that set torchrun's options. It has read them itself, and its command line may differ."""
    return {name: value for name, value in environ.items() if name.startswith("PET_")}


def _without_torchruns_options(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in environ if not name.startswith("PET_")}
