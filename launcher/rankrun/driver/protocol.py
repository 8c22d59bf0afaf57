"""What a driver asks of the launchers that it has started."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rankrun_preflight.redaction import looks_secret

BEAT_SECONDS = 2


@dataclass(frozen=True)
class Job:
    """The command line as typed, for each host to resolve. `config` is the job file's text."""

    typed: dict[str, tuple[str, ...]]
    words: tuple[str, ...]
    config: str | None
    check_only: bool
    folder: str
    environment: dict[str, str]
    named: tuple[str, ...]


@dataclass(frozen=True)
class Start:
    """`names` and `slots` are by node; a slot count of 0 stands for none. The `left_out` take no part."""

    job: Job
    platform: str
    token: str
    id: str
    port: int
    names: tuple[str, ...]
    slots: tuple[int, ...]
    left_out: tuple[int, ...] = ()


# Which of the user's variables go to the hosts. Any other must be named with `--env`.

_SETTINGS = re.compile(
    r"(NCCL|GLOO|XLA|JAX|NEURON|LIBTPU|TORCH|PYTORCH|FI|UCX|OMP|MKL|NVTE|CUBLAS|CUDNN|NXD|PET|RANKRUN)_.*"
    r"|PJRT_DEVICE|CUDA_(DEVICE_.*|LAUNCH_BLOCKING)|PYTHON(HASHSEED|FAULTHANDLER|WARNINGS)"
    r"|TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE|HF_HUB_OFFLINE"
)
_INSTALLATION = re.compile(r"PATH|PYTHONPATH|PYTHON_EXEC|LD_LIBRARY_PATH|VIRTUAL_ENV|CONDA_PREFIX|HF_HOME")
_OF_THIS_HOST = re.compile(r"NCCL_HOSTID|RANKRUN_(RUN_ID|SCOPE|STATE_DIR)")
# A host that has its own value knows better.
_DEFAULTS_ONLY = re.compile(r".*_SOCKET_IFNAME|NCCL_IB_(HCA|GID_INDEX)|NCCL_TOPO_FILE")


def forwarded(environ: Mapping[str, str], named: Collection[str], same_files: bool) -> dict[str, str]:
    def is_usual(name: str) -> bool:
        wanted = _SETTINGS.fullmatch(name) or (same_files and _INSTALLATION.fullmatch(name))
        is_flag = name.startswith("RANKRUN_FLAG_")
        return bool(wanted) and not _OF_THIS_HOST.fullmatch(name) and (is_flag or not looks_secret(name))

    return {name: value for name, value in environ.items() if name in named or is_usual(name)}


def on_top_of(own: Mapping[str, str], received: Mapping[str, str], named: Collection[str]) -> dict[str, str]:
    return {
        name: value
        for name, value in received.items()
        if name in named or name not in own or not _DEFAULTS_ONLY.fullmatch(name)
    }
