"""`torch.cuda` for a GPU that is not there."""

import contextlib
import itertools
import time
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.torch import dispatch, kernels, placing
from rankrun.rehearsal.worker.torch.meter import meter

# By the start of a chip's name. Later ones are taken for Hopper.
_CAPABILITIES = {"v100": (7, 0), "t4": (7, 5), "a": (8, 0), "rtx3": (8, 6), "l": (8, 9), "rtx4": (8, 9)}
_NCCL_VERSION = (2, 27, 5)
_IDLE = """
    _lazy_init init set_device set_device_index synchronize empty_cache ipc_collect seed seed_all
    set_rng_state set_rng_state_all reset_accumulated_memory_stats set_per_process_memory_fraction
    set_sync_debug_mode _dump_snapshot _record_memory_history
""".split()
_numbers = itertools.count()


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = time.monotonic()

    def record(self, stream: Any = None) -> None:
        self._time = time.monotonic()

    def wait(self, stream: Any = None) -> None: ...

    def synchronize(self) -> None: ...

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        return max(1e-3, 1000 * (end._time - self._time))


class Stream:
    """Work is done at once. A stream matters only to the allocator, which keeps a pool for each."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.stream_id = self.cuda_stream = next(_numbers)
        self.device = placing.own_device()
        self._outer: list[Stream] = []

    def __enter__(self) -> "Stream":
        self._outer.append(_current)
        _set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        _set_stream(self._outer.pop())

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: Event) -> None: ...

    def wait_stream(self, stream: "Stream") -> None: ...

    def synchronize(self) -> None: ...

    def query(self) -> bool:
        return True


_current = _default = Stream()


def adapt() -> None:
    if journal.role.kind != "gpu":
        return
    placing.adapt()
    kernels.adapt()
    torch.Stream, torch.Event = Stream, Event
    torch._C._get_accelerator = lambda *args: torch.device("cuda")
    torch.Generator = _on_the_host(torch.Generator)
    answers = {
        **dict.fromkeys(_IDLE, _always(None)),
        **_about_the_device(),
        **_about_memory(),
        **_about_streams(),
    }
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, getattr(torch, "accelerator", None)):
        for name, answer in answers.items():
            if hasattr(module, name):
                setattr(module, name, answer if isinstance(answer, type) else _alias_of(answer))
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _always(0))
    torch.cuda.nccl.version = _always(_NCCL_VERSION)


def _about_the_device() -> dict[str, Any]:
    role = journal.role
    major, minor = next(
        (level for start, level in _CAPABILITIES.items() if role.chip.startswith(start)), (9, 0)
    )
    name = role.chip.upper()
    properties = _Properties(
        name=name,
        major=major,
        minor=minor,
        total_memory=role.usable_bytes,
        multi_processor_count=128,
        uuid=f"GPU-{role.rank}",
    )
    return {
        **dict.fromkeys(("is_available", "is_initialized"), _always(True)),
        **dict.fromkeys(("is_bf16_supported", "is_tf32_supported"), _always(major >= 8)),
        **dict.fromkeys(("current_device", "current_device_index"), _always(role.local_rank)),
        **dict.fromkeys(("device", "device_of", "device_index"), _NoSwitch),
        "current_accelerator": _always(torch.device("cuda")),
        "device_count": _always(role.ranks_per_host),
        "get_device_name": _always(name),
        "get_device_capability": _always((major, minor)),
        "get_device_properties": _always(properties),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), dispatch.device_generator.manual_seed),
        "initial_seed": dispatch.device_generator.initial_seed,
        "utilization": _always(0),
        "get_rng_state": lambda *args, **kwargs: torch.zeros(16, dtype=torch.uint8, device="cpu"),
        "get_rng_state_all": lambda: [torch.cuda.get_rng_state()],
        "is_current_stream_capturing": _always(False),
    }


def _about_memory() -> dict[str, Any]:
    def statistics(*args: Any, **kwargs: Any) -> dict[str, int]:
        sizes = {"current": meter.held, "peak": meter.most}
        known = {
            f"{what}_bytes.all.{when}": size
            for what in ("active", "allocated")
            for when, size in sizes.items()
        }
        return defaultdict(
            int, known | {f"reserved_bytes.all.{when}": meter.allocator.reserved for when in sizes}
        )

    def reset_peak(*args: Any, **kwargs: Any) -> None:
        meter.most = meter.held

    total = journal.role.usable_bytes
    return {
        "memory_stats": statistics,
        "reset_peak_memory_stats": reset_peak,
        "memory_summary": _always(""),
        "mem_get_info": lambda *args, **kwargs: (max(0, total - meter.held), total),
    }


def _about_streams() -> dict[str, Any]:
    return {
        "Stream": Stream,
        "Event": Event,
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "current_stream": lambda *args, **kwargs: _current,
        "default_stream": _always(_default),
        "set_stream": _set_stream,
    }


class _Properties(SimpleNamespace):
    """A class of ours, so that an attribute that it lacks is known for our fault."""


class _NoSwitch(contextlib.nullcontext[None]):
    def __init__(self, *args: Any) -> None:
        super().__init__()


def _set_stream(stream: Stream) -> None:
    global _current
    _current, meter.stream = stream, stream.stream_id


def _always(answer: Any) -> Any:
    return lambda *args, **kwargs: answer


def _alias_of(function: Any) -> Any:
    """dynamo's tables want one object for each name."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def _on_the_host(generator: Any) -> Any:
    class AnyGenerator(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, generator)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return generator()

    return AnyGenerator("Generator", (), {"__module__": "torch"})
