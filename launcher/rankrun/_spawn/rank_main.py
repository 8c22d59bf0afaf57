"""The script that each rank of a phase runs. It imports only the library until it has its `sys.path`."""

import contextlib
import json
import linecache
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from multiprocessing import spawn
from pathlib import Path
from typing import Any


def call(fn: Callable[..., Any], args: tuple[Any, ...]) -> dict[int, Any]:
    """The results by index. Under torch-xla that is the runtime's ordinal, and a process may have two."""
    if os.environ.get("RANKRUN_RANK_RUNTIME") in ("xla", "neuron"):
        with contextlib.suppress(ImportError):
            from torch_xla._internal import pjrt

        if "torch_xla" in sys.modules and not pjrt.runtime.is_spmd():
            from rankrun.inrank.compat.xla.spawn import run_in_place

            if os.environ["WORLD_SIZE"] == "1":
                return {0: pjrt._run_singleprocess(fn, 0, *args)}
            return run_in_place(pjrt, lambda index: fn(index, *args))
    rank = int(os.environ["RANK"])
    return {rank: fn(rank, *args)}


def main(folder: Path) -> None:
    rank, setup = os.environ["RANK"], json.loads((folder / "setup").read_text())
    sys.path[:] = setup["sys_path"]
    import cloudpickle

    from rankrun_preflight.guard import Guard

    try:
        spawn.prepare({**setup, "authkey": bytes.fromhex(setup["authkey"])})
        with open(folder / "call", "rb") as packed:
            fn, args = pickle.load(packed)
            linecache.cache.update(pickle.load(packed))
        _give_names_back(fn)
        (folder / f"result{rank}").write_bytes(cloudpickle.dumps(call(fn, args)))
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        text = "".join(traceback.format_exception(type(error), error, trace))
        (folder / f"traceback{rank}").write_text(text, "utf-8", "replace")
        with Guard("the pickling of the rank's exception"):  # the caller then gets its text alone
            (folder / f"error{rank}").write_bytes(cloudpickle.dumps((error, error.args)))
        raise


def _give_names_back(fn: object) -> None:
    """A class that came by value must be found in `__main__` again, for `torch.save` to pickle it."""
    for name, value in getattr(fn, "__globals__", {}).items():
        if getattr(value, "__module__", None) == "__main__" and not hasattr(sys.modules["__main__"], name):
            setattr(sys.modules["__main__"], name, value)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
