"""What the user asks of the memory check."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rankrun_preflight.memory.reading import Reading, merged, read_file, read_script

if TYPE_CHECKING:
    from rankrun_preflight.memory.device import Device
    from rankrun_preflight.memory.models.model import Model

NO_MODEL = "name the model with --model"
NO_DEVICE = "this host's accelerator cannot be read; name it with --device"


class UnanswerableError(Exception):
    """The model or the device is not known. The message is the reason for "unchecked"."""


@dataclass(frozen=True)
class Request:
    """A `device` of None stands for the one found. `given` holds only the settings that the user stated."""

    model: "Model | None" = None
    device: "Device | None" = None
    given: Mapping[str, Any] = field(default_factory=dict)
    preset: str = ""
    settings_files: tuple[str, ...] = ()
    no_model: str = NO_MODEL  # why there is none


@dataclass(frozen=True)
class Script:
    """`cores` is None without a launch, and 0 if the launch cannot tell how many its processes drive."""

    target: str | None
    arguments: Sequence[str]
    environ: Mapping[str, str]
    traits: frozenset[str] = frozenset()
    cores: int | None = None
    drives_many: bool = False  # a process takes several devices, as under JAX or SPMD


def read_settings(request: Request, script: Script) -> Reading:
    """What the job's files and script say. Raises UnanswerableError if nothing names a model."""
    named_cores = request.device.cores if request.device else 0
    cores = request.given.get("world_size") or script.cores or named_cores or 1
    reading = merged(
        *(read_file(path, cores) for path in request.settings_files),
        read_script(script.target, script.arguments, script.environ, cores),
    )
    if not (request.model or reading.model or reading.model_config):
        raise UnanswerableError(request.no_model)
    return reading
