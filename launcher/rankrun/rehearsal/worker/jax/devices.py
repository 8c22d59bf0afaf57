"""Disguises this process's virtual CPU devices as the devices of the whole job."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.jax import holdings, slices
from rankrun.rehearsal.worker.jax.internals import bridge, distributed, xla

_PLATFORMS = {"tpu": "tpu", "gpu": "cuda", "neuron": "neuron"}
_DEVICE_FACTS = ("platform", "device_kind", "process_index", "host_id", "task_id", "local_hardware_id")
_TPU_FACTS = ("coords", "core_on_chip", "num_cores")
_CLIENT_FACTS = ("platform", "process_index", "host_id", "task_id", "local_devices", "local_device_count")

# By device or client.
_disguises: dict[Any, dict[str, Any]] = {}
_thread = threading.local()


def adapt() -> None:
    for name in (*_DEVICE_FACTS, *_TPU_FACTS, "slice_index", "memory_stats"):
        _disguise(xla.Device, name)
    for name in (*_CLIENT_FACTS, "live_arrays", "supports_cross_host_transfers"):
        _disguise(xla.Client, name)
    for name in ("__repr__", "__str__"):
        setattr(xla.Device, name, _describing(getattr(xla.Device, name)))
    xla.DeviceList.is_fully_addressable = property(lambda devices: all(map(is_local, devices)))
    xla.DeviceList.addressable_device_list = property(
        lambda devices: xla.DeviceList(tuple(filter(is_local, devices)))
    )
    xla.DeviceList.process_indices = property(lambda devices: {each.process_index for each in devices})
    xla.DeviceList.device_kind = property(lambda devices: devices[0].device_kind)
    bridge.backends, bridge._PLATFORM_NAME = _backends, _PlatformChoice(bridge._PLATFORM_NAME)


class _PlatformChoice:
    """The rehearsal is of the device that was named, whatever jax_platform_name says."""

    def __init__(self, flag: Any) -> None:
        self._flag = flag

    @property
    def value(self) -> str:
        if self._flag.value == "cpu" and journal.role.kind != "cpu":
            journal.note("the script's choice of the CPU as its platform was ignored")
        return ""


def is_local(device: Any) -> bool:
    return bool(device.process_index == device.client.process_index())


def is_the_targets(device: Any) -> bool:
    """False for the CPU of a host that has accelerators."""
    return device.client is bridge._default_backend


@contextlib.contextmanager
def as_cpu() -> Iterator[None]:
    """JAX lowers a program only for its backend's platform."""
    before, _thread.is_cpu = getattr(_thread, "is_cpu", False), True
    try:
        yield
    finally:
        _thread.is_cpu = before


def _disguise(kind: Any, name: str) -> None:
    original = vars(kind).get(name)

    def look_up(thing: Any) -> Any:
        is_bare = name == "platform" and kind is xla.Client and getattr(_thread, "is_cpu", False)
        if not is_bare and name in (facts := _disguises.get(thing, {})):
            return facts[name]
        if original is None:
            raise AttributeError(name)
        return original.__get__(thing, kind)

    setattr(kind, name, property(look_up))


def _describing(original: Callable[[Any], str]) -> Callable[[Any], str]:
    def describe(device: Any) -> str:
        if device not in _disguises or device.platform == "cpu":
            return original(device)
        return f"{device.platform.capitalize()}Device(id={device.id}, process_index={device.process_index})"

    return describe


def _backends() -> Any:
    with bridge._backend_lock:
        if not bridge._backends:
            role = journal.role
            rank, processes = role.rank, role.world_size
            # Only a TPU slice finds its other hosts unasked.
            if processes > 1 and role.kind != "tpu" and distributed.global_state.client is None:
                journal.note("jax.distributed.initialize was not called, so each process works alone")
                rank, processes = 0, 1
            each = max(role.cores // role.world_size, 1)
            on_host = _cpu_devices_asked_for() or (each if role.kind == "cpu" else 1)
            bridge._backends["cpu"] = bridge._default_backend = _client(rank, processes, on_host)
            if role.kind != "cpu":
                client = _client(rank, processes, each)
                _dress_as_accelerator(client)
                bridge._backends[_PLATFORMS[role.kind]] = bridge._default_backend = client
        return bridge._backends


def _cpu_devices_asked_for() -> int:
    flag = re.search(r"xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return max(int(bridge.num_cpu_devices.value), 0) or (int(flag[1]) if flag else 0)


def _client(rank: int, processes: int, each: int) -> Any:
    client = xla.make_cpu_client(num_devices=processes * each)
    devices = client.devices()
    for device in devices:
        process, place = divmod(device.id, each)
        _disguises[device] = dict.fromkeys(("process_index", "host_id", "task_id"), process)
        _disguises[device]["local_hardware_id"] = place
    _disguises[client] = {
        **dict.fromkeys(("process_index", "host_id", "task_id"), lambda: rank),
        "local_devices": lambda: devices[rank * each : (rank + 1) * each],
        "local_device_count": lambda: each,
        "live_arrays": holdings.live_arrays,
        "supports_cross_host_transfers": True,
    }
    return client


def _dress_as_accelerator(client: Any) -> None:
    role, devices = journal.role, client.devices()
    _disguises[client]["platform"] = role.kind
    kind = slices.KINDS.get(role.chip, role.chip.upper())
    for device in devices:
        _disguises[device] |= {"platform": role.kind, "device_kind": kind, "memory_stats": _meter_of(device)}
        if role.kind == "gpu":
            _disguises[device]["slice_index"] = 0
    if role.kind == "tpu":
        cores = 2 if role.chip in slices.TWO_CORES_A_DEVICE else 1
        for device, place in zip(devices, slices.places(role.chip, len(devices)), strict=True):
            _disguises[device] |= {"coords": list(place), "core_on_chip": 0, "num_cores": cores}


def _meter_of(device: Any) -> Callable[[], dict[str, int]]:
    def memory_stats() -> dict[str, int]:
        used = holdings.on(device).total()
        return {"bytes_in_use": used, "peak_bytes_in_use": used, "bytes_limit": journal.role.usable_bytes}

    return memory_stats
