"""The job to rehearse, and the choice of ranks that represent it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from rankrun.core.flags import Flag
from rankrun.core.plan import Command, RehearsalLimits
from rankrun.rehearsal.worker_config import RUN_ALL_RANKS_UP_TO
from rankrun_preflight.memory import Device
from rankrun_preflight.userfiles import UnreadableFileError, read_text

MAX_SAMPLED_RANKS, MAX_PIPELINE_STAGES = 8, 16
_MAX_SOURCE_BYTES = 16 << 20
_USES_JAX = re.compile(r"^\s*(?:import|from)\s+(?:jax|flax|MaxText|maxtext)\b", re.MULTILINE)
_RANK_COMPARISON = re.compile(
    r"\b(?:(?:get_|global_)?rank|process_index)(?:\(\))?\s*[=!]=\s*(\d{1,7})\b", re.IGNORECASE
)


@dataclass(frozen=True)
class Request:
    """A job to rehearse. A rank is a process: it has one device in torch, and one host's devices in JAX."""

    command: Command
    environment: Mapping[str, str]
    flags: tuple[Flag, ...]
    source: str  # the script's text, or empty if it cannot be read
    device: Device
    device_name: str
    device_count: int  # in the whole job
    world_size: int
    ranks_per_host: int
    extra_ranks: frozenset[int]  # from --ranks
    limits: RehearsalLimits

    def sampled_ranks(self) -> list[int]:
        """The ranks to start with: the first, the last, and any that the script compares its rank with.

        The runner adds a rank for each pipeline stage once a worker has created the pipeline's process group.
        """
        if self.world_size <= RUN_ALL_RANKS_UP_TO:
            return list(range(self.world_size))
        named = (int(number) for number in _RANK_COMPARISON.findall(self.source))
        wanted = dict.fromkeys([0, self.world_size - 1, *sorted(self.extra_ranks), *named])
        limit = max(MAX_SAMPLED_RANKS, 2 + len(self.extra_ranks))
        return [rank for rank in wanted if rank < self.world_size][:limit]


def script_source(command: Command) -> str:
    """The script's text. For `-m`, an import statement of the module takes its place."""
    if command.kind != "script":
        return f"import {command.target}"
    try:
        return read_text(command.target or "", _MAX_SOURCE_BYTES)
    except UnreadableFileError:  # the worker then reports Python's own error
        return ""


def uses_jax(source: str) -> bool:
    return bool(_USES_JAX.search(source)) and "torch.distributed" not in source
