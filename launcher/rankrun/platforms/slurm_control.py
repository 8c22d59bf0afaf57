"""Asks SLURM's controller about the batch job that rankrun runs in, and requeues it."""

import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankrun.platforms.hostlist import expand
from rankrun_preflight.guard import quote

_COMMAND_SECONDS = 20
_DEFAULT_WARNING_SECONDS = 60
# These would change what the commands print.
_DISPLAY_VARIABLES = ("SINFO_", "SCONTROL_")
_SIGNAL_OPTION = re.compile(r"""(?m)^#SBATCH\s[^#\n]*?(?<!\S)--signal[= ]\s*["']?([\w:@]+)""")
_WARNING = re.compile(r"(?:([BR]{1,2}):)?(?:SIG)?(\w+)(?:@([0-9]{1,5}))?")
_SHELL_HANDLES_SIGNALS = re.compile(r"(?m)^[^#\n]*\b(trap|exec)\s+(?![0-9]*[<>&])")
_UNUSABLE_STATES = ("down", "drain", "fail", "inval", "future")


class SlurmError(Exception):
    """A SLURM command is missing, or it failed."""


@dataclass(frozen=True)
class Component:
    """The nodes of a job, or of one component of a heterogeneous job."""

    id: str
    partition: str
    min_nodes: int
    nodes: tuple[str, ...]
    required: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()


@dataclass(frozen=True)
class SlurmJob:
    """A job as the controller saw it at one moment. `limit_at` is a Unix time, and None without a limit."""

    id: str
    is_running: bool
    limit_at: float | None
    restarts: int
    components: tuple[Component, ...]
    is_batch: bool = True
    may_requeue: bool = True
    has_timed_out: bool = False
    shell_signal: int = 0  # the signal that killed the batch shell


@dataclass(frozen=True)
class SlurmNode:
    """A node of a partition. Nodes of one `kind` have the same generic resources and features."""

    name: str
    aliases: tuple[str, ...] = ()
    kind: str = ""
    is_usable: bool = True


@dataclass(frozen=True)
class WarningSignal:
    """What sbatch's --signal asks for. It `kills_shell` if it goes to a batch shell with no trap."""

    name: str
    seconds: int
    kills_shell: bool = False


def job_reference(environ: Mapping[str, str]) -> str:
    """The job's id for SLURM's commands, or "". One task of an array shares its id with the array."""
    array, task = environ.get("SLURM_ARRAY_JOB_ID", ""), environ.get("SLURM_ARRAY_TASK_ID", "")
    job = environ.get("SLURM_JOB_ID", "")
    if not job.isdecimal():
        return ""
    return f"{array}_{task}" if job == array and task.isdecimal() else job


def show_job(reference: str) -> SlurmJob:
    return parse_job(_run(["scontrol", "show", "job", reference]))


def parse_job(text: str) -> SlurmJob:
    """Parses the output of `scontrol show job`, with its times as Unix times."""
    records = [
        _fields(record) for record in re.split(r"(?m)^(?=JobId=)", text) if record.startswith("JobId=")
    ]
    try:
        records.sort(key=lambda fields: int(fields.get("HetJobOffset", 0)))
        first = records[0]
        is_running = first["JobState"] == "RUNNING"
        return SlurmJob(
            id=first.get("HetJobId") or _own_id(first),
            is_running=is_running,
            limit_at=_limit_at(first, is_running),
            restarts=int(first["Restarts"]),
            components=tuple(map(_component, records)),
            is_batch=first["BatchFlag"] != "0",
            may_requeue=first["Requeue"] != "0",
            # While its processes end, a job's state is COMPLETING whatever the reason.
            has_timed_out=not is_running and first["Reason"] == "TimeLimit",
            shell_signal=int(first["ExitCode"].partition(":")[2]),
        )
    except (LookupError, ValueError) as error:
        raise SlurmError(f"cannot read what scontrol says of the job: {error!r}") from error


def _fields(record: str) -> dict[str, str]:
    """The first value of each key. The job's name is free text, and other free text comes last."""
    pairs = re.findall(r"(?<!\S)(\w+)=(\S*)", re.sub(r" JobName=.*", "", record, count=1))
    return {key: "" if value == "(null)" else value for key, value in reversed(pairs)}


def _own_id(fields: Mapping[str, str]) -> str:
    if "HetJobId" in fields:
        return f"{fields['HetJobId']}+{fields['HetJobOffset']}"
    if "ArrayJobId" in fields:
        return f"{fields['ArrayJobId']}_{fields['ArrayTaskId']}"
    return fields["JobId"]


def _limit_at(fields: Mapping[str, str], is_running: bool) -> float | None:
    limit = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+):([0-9]+):([0-9]+)", fields["TimeLimit"])
    if not (limit and fields["StartTime"].isdecimal()):
        return None
    if is_running:  # this also reflects a suspension, and the grace time of a preemption
        return int(fields["EndTime"])
    days, hours, minutes, seconds = (int(part or 0) for part in limit.groups())
    return int(fields["StartTime"]) + ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _component(fields: Mapping[str, str]) -> Component:
    def nodes(key: str) -> tuple[str, ...]:
        return tuple(expand(fields[key])) if fields.get(key) else ()

    requested = re.search(r"\bnode=([0-9]+)", fields.get("ReqTRES", ""))
    count = int(requested[1] if requested else fields["NumNodes"].partition("-")[0])
    return Component(
        _own_id(fields),
        fields["Partition"],
        count,
        nodes("NodeList"),
        nodes("ReqNodeList"),
        nodes("ExcNodeList"),
    )


def partition_nodes(partition: str) -> list[SlurmNode]:
    argv = ["sinfo", "--noheader", "--Node", f"--partition={partition}", "--format=%N|%n|%o|%T|%G|%f"]
    rows = (line.strip().split("|", 4) for line in _run(argv).splitlines() if line.count("|") >= 4)
    nodes = {
        name: SlurmNode(name, (host, address), kind, not state.startswith(_UNUSABLE_STATES))
        for name, host, address, state, kind in rows
    }
    return list(nodes.values())


def batch_script(job: SlurmJob) -> str:
    return _run(["scontrol", "write", "batch_script", job.id, "-"])


def requested_warning(script: str, environ: Mapping[str, str]) -> WarningSignal | None:
    """The --signal of the batch script or of sbatch's environment. SLURM does not tell a job of any other."""
    texts = [*_SIGNAL_OPTION.findall(script), *filter(None, [environ.get("SBATCH_SIGNAL")])]
    if not (texts and (match := _WARNING.fullmatch(texts[-1].upper()))):
        return None
    flags, name, seconds = match.groups()
    name = next((each.name for each in signal.Signals if name in (str(each.value), each.name[3:])), name)
    kills_shell = "B" in (flags or "") and not _SHELL_HANDLES_SIGNALS.search(script)
    return WarningSignal(name, int(seconds or _DEFAULT_WARNING_SECONDS), kills_shell)


def appends_output(environ: Mapping[str, str]) -> bool:
    """Whether the job's output file survives a requeue. sbatch passes its --open-mode on in a variable."""
    if mode := environ.get("SLURM_OPEN_MODE"):
        return mode.startswith("a")
    return bool(re.search(r"(?mi)^JobFileAppend\s*=\s*(1|yes)", _run(["scontrol", "show", "config"])))


def requeue(job: SlurmJob, exclusions: Mapping[str, Sequence[str]]) -> None:
    """Requeues the job, and sets the excluded nodes of each component in `exclusions`.

    Only a pending job's exclusions can be changed, and the requeue makes SLURM kill this process. So one
    scontrol sends all requests at once. The job needs no hold, which nobody might be left to release: it
    cannot start again before this process has ended.
    """
    # With "Incomplete", a job that has just been cancelled or requeued is left alone.
    commands = [f"requeue Incomplete {job.id}" if job.is_running else f"requeue {job.id}"]
    commands += [f"update JobId={part} ExcNodeList={','.join(nodes)}" for part, nodes in exclusions.items()]
    _run(["scontrol"], "".join(f"{command}\n" for command in commands))


def _run(argv: Sequence[str], commands: str = "") -> str:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_DISPLAY_VARIABLES)
    }
    try:
        result = subprocess.run(
            argv,
            input=commands,
            env={**environment, "SLURM_TIME_FORMAT": "%s"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_SECONDS,
        )
    except OSError as error:
        raise SlurmError(f"cannot run {argv[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise SlurmError(f"{argv[0]} did not answer within {_COMMAND_SECONDS} s") from error
    if result.returncode:
        raise SlurmError(f"{argv[0]} failed: {quote(result.stderr) or f'exit code {result.returncode}'}")
    return result.stdout
