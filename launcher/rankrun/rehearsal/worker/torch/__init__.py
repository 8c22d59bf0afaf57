"""Rehearses torch: large tensors have no memory behind them, and collectives have no peers."""

import os
from typing import Any

from rankrun.rehearsal.role import Role
from rankrun.rehearsal.worker.imports import after_import


def prepare(role: Role) -> None:
    os.environ["PYTORCH_JIT"] = "0"  # TorchScript cannot compile our stand-ins, and changes no shape
    after_import("torch", _adapt)


def _adapt(torch: Any) -> None:
    from rankrun.rehearsal.worker.torch import collectives, cuda, dispatch, groups, libraries, phases, reading

    reading.adapt()
    phases.adapt()
    if torch.distributed.is_available():
        groups.adapt()
        collectives.adapt()
    cuda.adapt()
    libraries.adapt()
    dispatch.begin()
