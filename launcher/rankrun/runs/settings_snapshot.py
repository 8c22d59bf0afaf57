"""The settings of a run that can decide whether it works."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rankrun_preflight import compiler_flags
from rankrun_preflight.known_issues.facts import Job, named_arguments
from rankrun_preflight.redaction import Kind, Redactor, mask, mask_random_words, split_off_secrets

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
# The parts whose values come from the user, and so may be secret.
_KINDS: dict[str, Kind] = {
    "compiler_flags": "compiler flag",
    "flags": "argument",
    "variables": "variable",
    "arguments": "argument",
}
PARTS = ("versions", *_KINDS, "sizes")


@dataclass(frozen=True)
class Snapshot:
    """`parts` and the arguments' `words` are in the clear. Only what the methods return may be shown."""

    parts: dict[str, dict[str, str]] = field(repr=False)
    script_digest: str
    redactor: Redactor
    words: tuple[str, ...] = field(default=(), repr=False)

    def shown_name(self, name: str) -> str:
        """A word that only looks like an option, such as a key that begins with a dash, becomes a name."""
        if re.fullmatch(r"-[A-Za-z].{4,}", name) and (name[1] == "p" or not re.fullmatch(r"[a-z_-]+", name)):
            return name[:2] + mask(name[2:])  # a short option with its value attached, as in mysql -pSECRET
        return mask_random_words(self.redactor.scrub_value(name))

    def shown_value(self, part: str, name: str, value: str, salt: str) -> str:
        if part not in _KINDS:
            return value
        own_name = name.rpartition(" --")[2] if part == "compiler_flags" else name
        return self.redactor.shown(_KINDS[part], own_name, value, salt)


def take_snapshot(job: Job, flags: Mapping[str, str], script_digest: str) -> Snapshot:
    environ = {name: value for name, value in job.environ.items() if not re.fullmatch(_PASSING, name)}
    of_compilers: dict[str, str] = {}
    for variable in compiler_flags.VARIABLES:
        parsed = compiler_flags.read_flags(variable, environ)
        if not parsed.faults:  # malformed text is compared whole, like any other variable
            environ.pop(variable, None)
            of_compilers |= {f"{variable} --{name}": value for name, value in parsed.final().items()}
    # A secret may look like an option or an assignment. No argument holds a NUL, so one marks it as a value.
    marked = [f"{plain}\0{secret}" if secret else plain for plain, secret in split_off_secrets(job.arguments)]
    parts = {
        "versions": {"python": job.python, **job.packages},
        "compiler_flags": of_compilers,
        "flags": dict(flags),
        "variables": {name: _lasting(name, value) for name, value in environ.items()},
        "arguments": by_name(marked),
        "sizes": {
            "nodes": str(job.nnodes),
            "ranks per node": str(job.nproc),
            "tensor parallel": str(job.tp),
            "runtime": job.runtime,
            "device": f"{job.device} {job.family}".strip(),
        },
    }
    unquoted = {name: value.strip('"') for name, value in flags.items()}
    redactor = Redactor({**job.environ, **unquoted}, job.arguments)
    return Snapshot(parts, script_digest, redactor, job.arguments)


def _lasting(name: str, value: str) -> str:
    if re.fullmatch(_DEVICE_LIST, name) and re.match(r"[0-9]|GPU-|MIG-", value):
        count = value.count(",") + 1
        return f"{count} device{'s' * (count > 1)}"
    return value


def by_name(words: Sequence[str]) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    positions = 0
    for name, value in named_arguments(words):
        positions += not name
        values.setdefault(name or str(positions), []).append(value.replace("\0", ""))
    return {name: " ".join(of_name) for name, of_name in values.items()}


# Brings a record of format 1 to format 2.
#
# Format 1 kept values in the clear, except that it cut long ones and replaced the secrets that it recognised by
# unsalted masks. Such a value cannot be hashed anew, so it is matched against the value of the present run.

# Values were cut at 4,096 characters, after masks had changed their length.
_SURELY_KEPT = 4000
_MASK = r"(<secret [0-9a-f]{4}>)"
# A value with a mask inside was masked again, as far as the inner mask's space.
_MASKED_TWICE = r"> [0-9a-f]{4}>"


def from_format_1(parts: dict[str, dict[str, str]], script_digest: str, present: Snapshot) -> Snapshot:
    """The old run's snapshot, with the present run's own text wherever the old text stands for it."""
    restored = {part: _restored(entries, present.parts[part]) for part, entries in parts.items()}
    # Format 1 knew fewer secrets, and so took the `a=b` of `--dsn a=b` for an argument of its own.
    if _restored(parts["arguments"], as_written := by_name(present.words)) == as_written:
        restored["arguments"] = present.parts["arguments"]
    words = [f"{name}={value}" for name, value in restored["arguments"].items()]
    redactor = Redactor({**restored["variables"], **restored["flags"]}, words)
    return replace(present, parts=restored, script_digest=script_digest, redactor=redactor)


def _restored(old: dict[str, str], present: dict[str, str]) -> dict[str, str]:
    entries = {}
    for name, value in old.items():
        own = next((each for each in present if _stands_for(name, each)), name) if "<" in name else name
        entries[own] = present[own] if own in present and _stands_for(value, present[own]) else value
    return entries


def _stands_for(old: str, text: str) -> bool:
    if re.search(_MASKED_TWICE, old):  # it cannot be compared, so it is not called a change
        return True
    pieces = re.split(_MASK, old)
    position = length = 0
    for index, piece in enumerate(pieces):
        if index % 2:
            if (position := _end_of_masked(piece, text, position, pieces[index + 1 :])) < 0:
                return False
        elif text.startswith(piece[: max(0, _SURELY_KEPT - length)], position):
            position += len(piece)
        else:
            return False
        length += len(piece)
    return position == len(text) or max(position, length) >= _SURELY_KEPT <= len(text)


def _end_of_masked(old_mask: str, text: str, start: int, later_pieces: list[str]) -> int:
    """Where the part of `text` ends that has this mask and begins at `start`, or -1 if there is none."""
    nearest = _SURELY_KEPT if later_pieces == [""] else start + 1  # the last mask ends at the end or the cut
    for end in (len(text), *range(nearest, min(len(text), start + 2 * _SURELY_KEPT))):
        if text.startswith(later_pieces[0][:1], end) and mask(text[start:end]) == old_mask:
            return end
    return -1
