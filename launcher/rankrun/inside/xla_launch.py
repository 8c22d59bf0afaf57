"""`torch_xla.launch` sets up the runtime. Under torchrun it does not, and each rank is a world of one."""

import functools
import os
from typing import Any

from .xla_spawn import run_in_place


def adapt(module: Any) -> None:
    launch = module.launch

    @functools.wraps(launch)
    def launch_as_replica(fn: Any, args: Any = (), *more: Any, **options: Any) -> None:
        from torch_xla._internal import pjrt

        if os.environ.get("LOCAL_WORLD_SIZE", "1") == "1" or pjrt.runtime.is_spmd():
            launch(fn, args, *more, **options)
        else:
            run_in_place(pjrt, lambda _: launch(fn, args, *more, **options))

    module.launch = launch_as_replica
