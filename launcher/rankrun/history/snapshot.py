"""The settings of a run that can decide whether it works, without its secrets."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from rankrun_preflight.known_issues import compiler_flags
from rankrun_preflight.known_issues.arguments import named_arguments
from rankrun_preflight.known_issues.job import Job
from rankrun_preflight.redaction import MASK_PREFIX, Redactor, looks_secret, mask, mask_random_words

# These change with each login, terminal, container or scheduler job, or are set anew for each run.
_PASSING = (
    r"(SSH|XDG|DBUS|TERM|TMUX|LC|LS|LESS|GPG|VSCODE|ITERM|KITTY|WEZTERM|GNOME|KDE|WAYLAND|SUDO|SYSTEMD|BASH|ZSH"
    r"|MOTD|STARSHIP|DIRENV|JPY|PYTEST|GITHUB|RUNNER|CI|SLURM|SLURMD|SRUN|SBATCH|SALLOC|PBS|LSB|LSF|SGE"
    r"|FLUX_(JOB|URI|TASK|KVS|PMI)|COBALT|PMI|PMIX|OMPI|ORTE|PRTE|HYDRA_BOOTSTRAP|KUBERNETES|POD|JOB|RAY"
    r"|TORCHELASTIC|PET|RANKRUN|MODULES|LMOD|CONDA_PREFIX|AWS_BATCH|AWS_CONTAINER|ECS)(_.*)?"
    r"|_.*|SM_(CURRENT_HOST|HOSTS|.*_ENV|.*_CONFIG)"
    r"|(OLD)?PWD|SHLVL|SHELL|HOST(NAME)?|USER|LOGNAME|MAIL|DISPLAY|XAUTHORITY|STY|WINDOW(ID)?|COLUMNS|LINES"
    r"|COLORTERM|PS[0-4]|PROMPT.*|HIST[A-Z]*|EDITOR|VISUAL|PAGER|BROWSER|GIT_ASKPASS|KRB5CCNAME|TMP(DIR)?|TEMP"
    r"|INVOCATION_ID|JOURNAL_STREAM|ENVIRONMENT|AWS_(SESSION_TOKEN|ACCESS_KEY_ID|SECRET_ACCESS_KEY)"
    r"|((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|NCCL_HOSTID|NEURON_RT_ROOT_COMM_ID"
    r"|NEURON_PJRT_PROCESS_INDEX|JAX_(COORDINATOR_.*|PROCESS_ID)|MEGASCALE_(COORDINATOR_ADDRESS|SLICE_ID)"
    r"|TPU_(NAME|WORKER_ID|WORKER_HOSTNAMES|PROCESS_ADDRESSES)|CLOUD_TPU_TASK_ID|GPU_DEVICE_ORDINAL"
    r"|ZE_AFFINITY_MASK|.*_(RUN_ID|JOB_?ID|SESSION(_ID)?|PID|SERVICE_HOST|SERVICE_PORT.*|PORT_[0-9]+_(TCP|UDP).*)"
)
# A scheduler hands out other devices each time; only their number matters.
_DEVICE_LIST = r"(CUDA|NVIDIA|HIP|ROCR|TPU)_VISIBLE_(DEVICES|CHIPS)"
# Inside a variable that holds options or a connection string: `--token X` and `password=X`.
_NAMED_VALUE = r"(?<![\w.-])(-[\w.-]+ +(?!-)|[\w.-]+=)(?!<secret )([^\s;&]+)"
_MAX_VALUE = 4096


@dataclass(frozen=True)
class Snapshot:
    """Each part maps a name, as a finding shows it, to text."""

    versions: dict[str, str] = field(default_factory=dict)
    compiler_flags: dict[str, str] = field(default_factory=dict)
    flags: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, str] = field(default_factory=dict)
    script_digest: str = ""


def take_snapshot(job: Job, flags: Mapping[str, str], script_digest: str) -> Snapshot:
    redactor = Redactor(job.environ, job.arguments)

    def redacted(name: str, value: str) -> str:
        if looks_secret(name) and not value.startswith(MASK_PREFIX):
            return mask(value)
        return redactor.scrub(value)[:_MAX_VALUE]

    environ = {name: value for name, value in job.environ.items() if not re.fullmatch(_PASSING, name)}
    of_compilers = {}
    for variable in compiler_flags.VARIABLES:
        parsed = compiler_flags.read_flags(variable, environ)
        if not parsed.faults:  # malformed text is compared whole, like any other variable
            environ.pop(variable, None)
            for name, value in parsed.final().items():
                of_compilers[f"{variable} --{redactor.scrub(name)}"] = redacted(name, value)
    return Snapshot(
        versions={"python": job.python, **job.packages},
        compiler_flags=of_compilers,
        flags={name: redactor.scrub(value) for name, value in flags.items()},
        variables={name: _lasting(name, redacted(name, value)) for name, value in environ.items()},
        arguments=_by_name(redactor.arguments),
        sizes={
            "nodes": str(job.nnodes),
            "ranks per node": str(job.nproc),
            "tensor parallel": str(job.tp),
            "runtime": job.runtime,
            "device": f"{job.device} {job.family}".strip(),
        },
        script_digest=script_digest,
    )


def _lasting(name: str, value: str) -> str:
    if re.fullmatch(_DEVICE_LIST, name) and re.match(r"[0-9]|GPU-|MIG-", value):
        count = value.count(",") + 1
        return f"{count} device{'s' * (count > 1)}"
    # All of the environment goes to disk, so a secret-looking name is not the only sign.
    return mask_random_words(re.sub(_NAMED_VALUE, _masked_if_secret, value))


def _masked_if_secret(match: re.Match[str]) -> str:
    return match[1] + mask(match[2]) if looks_secret(match[1].rstrip("= ")) else match[0]


def _by_name(words: Iterable[str]) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    positions = 0
    for name, value in named_arguments(tuple(words)):
        positions += not name
        values.setdefault(name or str(positions), []).append(value)
    return {name: " ".join(of_name)[:_MAX_VALUE] for name, of_name in values.items()}
