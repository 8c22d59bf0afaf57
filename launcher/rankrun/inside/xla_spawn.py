"""`xmp.spawn` runs its function in place, since the ranks have already been started."""

import functools
import os
from collections.abc import Callable
from typing import Any


def adapt(pjrt: Any) -> None:
    spawn = pjrt.spawn

    @functools.wraps(spawn)
    def spawn_once(fn: Any, nprocs: Any = None, start_method: str = "spawn", args: Any = ()) -> Any:
        # One rank on a TPU host stands for all its chips, as it does under torchrun.
        stands_for_host = (
            os.environ.get("LOCAL_WORLD_SIZE", "1") == "1" and pjrt.runtime.device_type() == "TPU"
        )
        if nprocs == 1 or stands_for_host or "LOCAL_RANK" not in os.environ:
            return spawn(fn, nprocs, start_method, args)
        run_in_place(pjrt, lambda index: fn(index, *args))
        return None

    pjrt.spawn = spawn_once


def run_in_place(pjrt: Any, work: "Callable[[int], Any]") -> "dict[int, Any]":
    """Sets up the runtime as a child of `xmp.spawn` would. Returns each device's result by its index."""
    runtime = pjrt.runtime
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    pjrt.initialize_multiprocess(local_rank, local_size)
    devices = runtime.addressable_device_count()
    # On the CPU each process is a world of its own, whose ordinals start at 0.
    first = int(os.environ["RANK"]) * devices if runtime.device_type() == "CPU" else 0
    results = {}

    def on_this_device() -> None:
        index = first + runtime.global_ordinal()
        results[index] = work(index)

    if devices > 1:
        pjrt._run_thread_per_device(local_rank, local_size, on_this_device, lambda *_: None)
    else:  # the main thread can take signals
        runtime._init_world_size_ordinal()
        on_this_device()
    return results
