"""Presents this process's virtual CPU devices as the devices of the whole job."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

from rankrun.rehearsal.worker import recorder
from rankrun.rehearsal.worker.jax import tpu_slices
from rankrun.rehearsal.worker.jax.arrays import bytes_on, live_arrays
from rankrun.rehearsal.worker.jax.internals import bridge, distributed, xla

_PLATFORMS = {"tpu": "tpu", "gpu": "cuda", "neuron": "neuron"}
_DEVICE_ATTRIBUTES = ("platform", "device_kind", "process_index", "host_id", "task_id", "local_hardware_id")
_TPU_ATTRIBUTES = ("coords", "core_on_chip", "num_cores")
_CLIENT_ATTRIBUTES = (
    "platform",
    "process_index",
    "host_id",
    "task_id",
    "local_devices",
    "local_device_count",
)

# The attributes that each device or client reports in place of its own.
_overrides: dict[Any, dict[str, Any]] = {}
_thread = threading.local()


def patch_devices() -> None:
    for name in (*_DEVICE_ATTRIBUTES, *_TPU_ATTRIBUTES, "slice_index", "memory_stats"):
        _make_overridable(xla.Device, name)
    for name in (*_CLIENT_ATTRIBUTES, "live_arrays", "supports_cross_host_transfers"):
        _make_overridable(xla.Client, name)
    for name in ("__repr__", "__str__"):
        setattr(xla.Device, name, _wrap_repr(getattr(xla.Device, name)))
    xla.DeviceList.is_fully_addressable = property(lambda devices: all(map(is_local, devices)))
    xla.DeviceList.addressable_device_list = property(
        lambda devices: xla.DeviceList(tuple(filter(is_local, devices)))
    )
    xla.DeviceList.process_indices = property(lambda devices: {each.process_index for each in devices})
    xla.DeviceList.device_kind = property(lambda devices: devices[0].device_kind)
    bridge.backends, bridge._PLATFORM_NAME = _backends, _IgnoredPlatformFlag(bridge._PLATFORM_NAME)


class _IgnoredPlatformFlag:
    """Replaces the flag jax_platform_name, so that a script cannot override --device."""

    def __init__(self, flag: Any) -> None:
        self._flag = flag

    @property
    def value(self) -> str:
        if self._flag.value == "cpu" and recorder.config.kind != "cpu":
            recorder.note("the script's choice of the CPU as its platform was ignored")
        return ""


def is_local(device: Any) -> bool:
    return bool(device.process_index == device.client.process_index())


def is_target_device(device: Any) -> bool:
    """Whether a device is of the rehearsed kind, as opposed to the CPU of a host with accelerators."""
    return device.client is bridge._default_backend


@contextlib.contextmanager
def as_cpu() -> Iterator[None]:
    """Makes clients report their real platform, because JAX lowers a program only for its backend's."""
    before, _thread.is_cpu = getattr(_thread, "is_cpu", False), True
    try:
        yield
    finally:
        _thread.is_cpu = before


def _make_overridable(kind: Any, name: str) -> None:
    original = vars(kind).get(name)

    def look_up(item: Any) -> Any:
        wants_real = name == "platform" and kind is xla.Client and getattr(_thread, "is_cpu", False)
        if not wants_real and name in (overrides := _overrides.get(item, {})):
            return overrides[name]
        if original is None:
            raise AttributeError(name)
        return original.__get__(item, kind)

    setattr(kind, name, property(look_up))


def _wrap_repr(original: Callable[[Any], str]) -> Callable[[Any], str]:
    def describe(device: Any) -> str:
        if device not in _overrides or device.platform == "cpu":
            return original(device)
        return f"{device.platform.capitalize()}Device(id={device.id}, process_index={device.process_index})"

    return describe


def _backends() -> Any:
    with bridge._backend_lock:
        if not bridge._backends:
            config = recorder.config
            rank, processes = config.rank, config.world_size
            # Only a TPU slice finds its other hosts without jax.distributed.initialize.
            if processes > 1 and config.kind != "tpu" and distributed.global_state.client is None:
                recorder.note("jax.distributed.initialize was not called, so each process runs on its own")
                rank, processes = 0, 1
            per_process = max(config.device_count // config.world_size, 1)
            on_host = _requested_cpu_devices() or (per_process if config.kind == "cpu" else 1)
            bridge._backends["cpu"] = bridge._default_backend = _make_client(rank, processes, on_host)
            if config.kind != "cpu":
                client = _make_client(rank, processes, per_process)
                _present_as_accelerator(client)
                bridge._backends[_PLATFORMS[config.kind]] = bridge._default_backend = client
        return bridge._backends


def _requested_cpu_devices() -> int:
    flag = re.search(r"xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return max(int(bridge.num_cpu_devices.value), 0) or (int(flag[1]) if flag else 0)


def _make_client(rank: int, processes: int, per_process: int) -> Any:
    client = xla.make_cpu_client(num_devices=processes * per_process)
    devices = client.devices()
    for device in devices:
        process, local_id = divmod(device.id, per_process)
        _overrides[device] = dict.fromkeys(("process_index", "host_id", "task_id"), process)
        _overrides[device]["local_hardware_id"] = local_id
    _overrides[client] = {
        **dict.fromkeys(("process_index", "host_id", "task_id"), lambda: rank),
        "local_devices": lambda: devices[rank * per_process : (rank + 1) * per_process],
        "local_device_count": lambda: per_process,
        "live_arrays": live_arrays,
        "supports_cross_host_transfers": True,
    }
    return client


def _present_as_accelerator(client: Any) -> None:
    config, devices = recorder.config, client.devices()
    _overrides[client]["platform"] = config.kind
    kind = tpu_slices.DEVICE_KINDS.get(config.chip, config.chip.upper())
    for device in devices:
        _overrides[device] |= {
            "platform": config.kind,
            "device_kind": kind,
            "memory_stats": _memory_stats_for(device),
        }
        if config.kind == "gpu":
            _overrides[device]["slice_index"] = 0
    if config.kind == "tpu":
        cores = 2 if config.chip in tpu_slices.MEGACORE_CHIPS else 1
        for device, coords in zip(devices, tpu_slices.coordinates(config.chip, len(devices)), strict=True):
            _overrides[device] |= {"coords": list(coords), "core_on_chip": 0, "num_cores": cores}


def _memory_stats_for(device: Any) -> Callable[[], dict[str, int]]:
    def memory_stats() -> dict[str, int]:
        used = bytes_on(device).total()
        return {"bytes_in_use": used, "peak_bytes_in_use": used, "bytes_limit": recorder.config.usable_bytes}

    return memory_stats
