"""What is to be rehearsed, and which ranks stand for the job."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from rankrun.core.flags import Flag
from rankrun.core.plan import Command, Limits
from rankrun.rehearsal.role import ALL_PLAY_UP_TO
from rankrun_preflight.memory.device import Device
from rankrun_preflight.userfiles import UnreadableFileError, read_text

MAX_CAST, MAX_STAGES = 8, 16
_MAX_SOURCE_BYTES = 16 << 20
_USES_JAX = re.compile(r"^\s*(?:import|from)\s+(?:jax|flax|MaxText|maxtext)\b", re.MULTILINE)
_NAMED_RANK = re.compile(
    r"\b(?:(?:get_|global_)?rank|process_index)(?:\(\))?\s*[=!]=\s*(\d{1,7})\b", re.IGNORECASE
)


@dataclass(frozen=True)
class Request:
    """A rank is a process: one device in torch, and one host's devices in JAX."""

    command: Command
    environment: Mapping[str, str]
    flags: tuple[Flag, ...]
    source: str  # the script's text, where it can be read
    device: Device
    device_name: str
    cores: int
    world_size: int
    ranks_per_host: int
    also: frozenset[int]  # ranks that the user wants rehearsed
    limits: Limits

    def cast(self) -> list[int]:
        """The first, the last, and those that the source singles out. Pipeline stages join as they show."""
        if self.world_size <= ALL_PLAY_UP_TO:
            return list(range(self.world_size))
        named = (int(number) for number in _NAMED_RANK.findall(self.source))
        wanted = dict.fromkeys([0, self.world_size - 1, *sorted(self.also), *named])
        return [rank for rank in wanted if rank < self.world_size][: max(MAX_CAST, 2 + len(self.also))]


def source_of(command: Command) -> str:
    """A module's name stands in for its text."""
    if command.kind != "script":
        return f"import {command.target}"
    try:
        return read_text(command.target or "", _MAX_SOURCE_BYTES)
    except UnreadableFileError:  # the rehearsal then says what Python makes of it
        return ""


def uses_jax(source: str) -> bool:
    return bool(_USES_JAX.search(source)) and "torch.distributed" not in source
