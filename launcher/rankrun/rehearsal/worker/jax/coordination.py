"""Stands in for jax.distributed and its service of barriers and named values."""

import base64
from collections.abc import Sequence
from typing import Any

from rankrun.inrank.recorder import Call
from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.jax.internals import distributed


def adapt() -> None:
    distributed.State.initialize, distributed.State.shutdown = _initialize, _shut_down
    distributed.State.initialize_preemption_sync_manager = lambda state: None


def _initialize(state: Any, coordinator_address: str | None = None, *_: Any, **__: Any) -> None:
    if state.client is not None:
        raise RuntimeError("distributed.initialize should only be called once.")
    state.process_id, state.num_processes = journal.role.rank, journal.role.world_size
    state.coordinator_address = coordinator_address or "localhost:0"
    state.client, state.preemption_sync_manager = _Client(), _NeverPreempted()


def _shut_down(state: Any) -> None:
    state.client = state.preemption_sync_manager = None


class _NeverPreempted:
    def reached_sync_point(self, step: int) -> bool:
        return False


class _Client:
    """A process sees the values that it has set itself, and those of the first process."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def wait_at_barrier(
        self, barrier_id: str, timeout_in_ms: int = 0, process_ids: Sequence[int] | None = None
    ) -> None:
        members = sorted(process_ids or range(journal.role.world_size))
        if len(members) > 1:
            call = Call("barrier", "barrier", detail=repr(barrier_id))
            journal.collective(f"barrier {barrier_id}", members, call)

    def get_live_nodes(self, process_ids: Sequence[int]) -> dict[int, int]:
        return dict.fromkeys(process_ids, 0)

    def key_value_set_bytes(self, key: str, value: bytes, allow_overwrite: bool = False) -> None:
        self._values[key] = value
        journal.write("value", key=f"value {key}", value=base64.b64encode(value).decode())

    def key_value_set(self, key: str, value: str, allow_overwrite: bool = False) -> None:
        self.key_value_set_bytes(key, value.encode())

    def blocking_key_value_get_bytes(self, key: str, timeout_in_ms: int = 0) -> bytes:
        if key not in self._values:
            if not (event := journal.role.rank and journal.from_peer(0, f"value {key}")):
                raise NotImplementedError(f"{key!r} was set neither by this process nor by the first")
            self._values[key] = base64.b64decode(event["value"])
        return self._values[key]

    def blocking_key_value_get(self, key: str, timeout_in_ms: int = 0) -> str:
        return self.blocking_key_value_get_bytes(key).decode()

    def key_value_dir_get_bytes(self, key: str) -> list[tuple[str, bytes]]:
        return [(name, value) for name, value in self._values.items() if name.startswith(key)]

    def key_value_dir_get(self, key: str) -> list[tuple[str, str]]:
        return [(name, value.decode()) for name, value in self.key_value_dir_get_bytes(key)]

    def key_value_delete(self, key: str) -> None:
        self._values.pop(key, None)
