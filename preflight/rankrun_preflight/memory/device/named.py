"""A core by its name, in the spellings of drivers, clouds and people."""

import re
from dataclasses import replace

from ...spelling import did_you_mean
from .core import GIB, Device, device_under
from .instances import INSTANCES
from .table import ALIASES, CHIPS, Kind, runtime_of

_SIZED_KINDS: dict[str, Kind] = {"gpu": "gpu", "tpu": "tpu", "neuron": "neuron"}
# These stay uncompiled until a name needs them.
_MAKER = r"^(?:(?:nvidia|tesla|geforce|amd|instinct|radeon|aws|tpu)-?|ml\.)+"
# A board type, an edition or an instance size: none changes what one core has.
_PACKAGING = r"-(?:sxm\d?(?:-ac)?|pcie|hbm\de?|oam|vf|generation)\b|-blackwell.*|\.\d*xlarge$"
_SLICE = r"(v\d[a-z]*|7x)-(\d+)"
_CARD_SIZE = r"(?<=00)-?(\d\d)(?:g|gb|gib)?$"
# Slices of these are named after their cores, and the two cores of a chip make one device.
_JOINED_CORES = ("v4", "v5p")


class UnknownDeviceError(ValueError):
    """The message offers the nearest name."""


def device_named(name: str, ranks_on_host: int = 1) -> Device:
    """From a chip, a TPU slice, a cloud machine type, or a kind and a size in GiB such as gpu:48."""
    if ":" in name:
        return _sized(name)
    spelling = re.sub(r"[\s_]+", "-", name.strip().lower())
    if instance := INSTANCES.get(spelling.removeprefix("ml.").removeprefix("standard-")):
        return _machine(*instance)
    key = re.sub(_PACKAGING, "", re.sub(_MAKER, "", spelling))
    tpu_slice = re.fullmatch(_SLICE, key)
    key = tpu_slice[1] if tpu_slice else re.sub(_CARD_SIZE, r"-\1gb", key).replace("rtx-", "rtx")
    key = ALIASES.get(key, key)
    if key == "cpu":
        from .cpu import host_share

        return host_share(ranks_on_host)
    if key not in CHIPS:
        raise _unknown(name, key, spelling)
    if tpu_slice and not int(tpu_slice[2]):
        raise UnknownDeviceError(f"{name} has no chips")
    if tpu_slice:
        return _slice(key, int(tpu_slice[2]))
    if CHIPS[key].runtime.kind == "neuron" and spelling.endswith("xlarge"):
        from ...neuron.instances import FAMILIES, cores_of

        return _machine(key, cores_of(spelling, FAMILIES[key].default_core_size) or 0)
    return _machine(key, 0)


def _machine(key: str, cores: int) -> Device:
    runtime, usable, most, per_host = CHIPS[key]
    device = device_under(runtime, key, int(usable * GIB), int(most * GIB), cores or per_host)
    return replace(device, cores=cores)


def _slice(key: str, size: int) -> Device:
    cores = max(size // 2, 1) if key in _JOINED_CORES else size
    # A v5e or v6e host has eight chips only if it is the whole slice.
    per_host = 4 if key in ("v5e", "v6e") and cores > 8 else CHIPS[key].per_host
    return replace(_machine(key, min(cores, per_host)), cores=cores)


def _sized(name: str) -> Device:
    match = re.fullmatch(r"([a-z]+):([0-9]{1,5}(?:\.[0-9]+)?)(?:g|gb|gib)?", "".join(name.lower().split()))
    if not match or match[1] not in _SIZED_KINDS or not int(float(match[2]) * GIB):
        raise UnknownDeviceError(
            f"unknown device {name!r}. Give a kind and its GiB for one core, as gpu:48, tpu:32 or neuron:16"
        )
    kind, gib = _SIZED_KINDS[match[1]], float(match[2])
    return device_under(runtime_of(kind, gib), f"{kind}:{gib:g}", int(gib * GIB), int(gib * GIB), 0)


def _unknown(name: str, key: str, spelling: str) -> UnknownDeviceError:
    names = ["cpu", *CHIPS]
    hint = did_you_mean(key, names) or did_you_mean(spelling, INSTANCES) or "."
    return UnknownDeviceError(
        f"unknown device {name!r}{hint} The known ones are {', '.join(names)}. "
        "A machine type such as p5.48xlarge also works, as does a size in GiB such as gpu:48"
    )
