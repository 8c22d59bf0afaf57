"""The script that each rank of `spawn` runs.

It imports only the standard library until it has restored the caller's `sys.path`.
"""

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
    """Calls the function, and returns its results by index.

    The index is the rank. Under torch-xla it is the device's ordinal, and one process may have two of those.
    """
    if os.environ.get("RANKRUN_RANK_TORCH_XLA"):
        from rankrun.inrank.compat.xla import run_as_spawned

        if (results := run_as_spawned(fn, args)) is not None:
            return results
    rank = int(os.environ["RANK"])
    return {rank: fn(rank, *args)}


def main(directory: Path) -> None:
    rank, setup = os.environ["RANK"], json.loads((directory / "setup").read_text())
    sys.path[:] = setup["sys_path"]
    import cloudpickle

    from rankrun_preflight.guard import Guard

    try:
        spawn.prepare({**setup, "authkey": bytes.fromhex(setup["authkey"])})
        with open(directory / "call", "rb") as packed:
            fn, args = pickle.load(packed)
            linecache.cache.update(pickle.load(packed))
        _restore_main_names(fn)
        (directory / f"result{rank}").write_bytes(cloudpickle.dumps(call(fn, args)))
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        text = "".join(traceback.format_exception(type(error), error, trace))
        (directory / f"traceback{rank}").write_text(text, "utf-8", "replace")
        with Guard("the pickling of the rank's exception"):  # if it fails, the caller gets only the text
            (directory / f"error{rank}").write_bytes(cloudpickle.dumps((error, error.args)))
        raise


def _restore_main_names(fn: object) -> None:
    """Puts classes that were pickled by value back into `__main__`, where `torch.save` looks them up."""
    for name, value in getattr(fn, "__globals__", {}).items():
        if getattr(value, "__module__", None) == "__main__" and not hasattr(sys.modules["__main__"], name):
            setattr(sys.modules["__main__"], name, value)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
