"""The benchmark for JAX, on all the devices that JAX gives each rank."""

import functools
import os
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rankrun.ranks.benchmark import LARGEST_ENTRY, ROWS_AT_ONCE
from rankrun.ranks.benchmark.devices import describe_cpu, describe_gpu
from rankrun.ranks.probes import jax as probe
from rankrun_preflight.benchmark import Device

# The types of the factors and of the product, by platform. A product in bfloat16 would be rounded.
_DTYPES = {"cpu": ("float32", "float32"), "gpu": ("float16", "float16")}
_OTHER_DTYPES = ("bfloat16", "float32")


class Backend:
    name = "JAX"

    def __init__(self, traits: Collection[str]) -> None:
        rank = int(os.environ["RANK"])
        probe.initialize(lambda *_: None)
        # On a TPU, a process's index follows its place in the slice and not its rank.
        self._rank_of_process = np.ravel(multihost_utils.process_allgather(np.int32(rank))).tolist()
        self.devices = [_describe(rank, device) for device in jax.local_devices()]

    def product(self, device: int, size: int) -> "_Product":
        return _Product(jax.local_devices()[device], size)

    def connect(self, ranks: Sequence[int], name: str) -> "_Group":
        members = set(ranks)
        return _Group(
            [each for each in jax.devices() if self._rank_of_process[each.process_index] in members]
        )

    def disconnect(self) -> None:
        pass

    def release(self) -> None:
        probe.release()


def _describe(rank: int, device: Any) -> Device:
    if device.platform == "cpu":
        return describe_cpu(rank)
    memory = device.memory_stats() or {}
    free = memory["bytes_limit"] - memory.get("bytes_in_use", 0) if memory.get("bytes_limit") else None
    if device.platform == "gpu":
        return describe_gpu(rank, device.local_hardware_id, device.device_kind, free)
    return Device(rank, f"{device.platform.upper()} {device.id}", device.device_kind, str(device.id), free)


class _Product:
    def __init__(self, device: Any, size: int) -> None:
        self.dtype, product_dtype = _DTYPES.get(device.platform, _OTHER_DTYPES)
        original, self._vector, self._expected = _problem(size)
        self._matrix = jax.device_put(original, device).astype(self.dtype)
        self._square = _squaring(product_dtype)

    def multiply(self) -> None:
        self._latest = self._square(self._matrix).block_until_ready()

    def verify(self) -> bool:
        self._verified = self._latest
        return bool(np.array_equal(_times(np.asarray(self._verified), self._vector), self._expected))

    def is_unchanged(self) -> bool:
        return bool(jnp.array_equal(self._latest, self._verified))


class _Group:
    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices = len(devices)
        self._own = {
            each: position
            for position, each in enumerate(devices)
            if each.process_index == jax.process_index()
        }
        mesh = Mesh(np.array(devices), ("devices",))
        self._by_device, everywhere = (
            NamedSharding(mesh, PartitionSpec("devices")),
            NamedSharding(mesh, PartitionSpec()),
        )
        self._sum = jax.jit(lambda rows: rows.sum(0), out_shardings=everywhere)
        self._max = jax.jit(lambda rows: rows.max(0), out_shardings=everywhere)

    def allocate(self, size: int) -> None:
        # The terms are small, so that their sum is exact in any order and for any number of devices.
        rows = [
            jnp.full((1, size // 4), position % 7 + 1, jnp.float32, device=each)
            for each, position in self._own.items()
        ]
        self._messages = self._stacked(rows).block_until_ready()

    def all_reduce(self) -> None:
        self._total = self._sum(self._messages).block_until_ready()

    def verify(self) -> bool:
        expected = sum(position % 7 + 1 for position in range(self.devices))
        return all(bool((shard.data == expected).all()) for shard in self._total.addressable_shards)

    def largest(self, value: float) -> float:
        rows = [jax.device_put(np.full((1, 1), value, np.float32), device) for device in self._own]
        return float(np.asarray(self._max(self._stacked(rows)).addressable_data(0))[0])

    def _stacked(self, rows: list[Any]) -> Any:
        return jax.make_array_from_single_device_arrays((self.devices, rows[0].size), self._by_device, rows)


@functools.cache
def _problem(size: int) -> tuple[Any, Any, Any]:
    """A matrix, a vector, and the matrix's square times that vector. A rank's devices all get the same."""
    random = np.random.default_rng()
    matrix = random.integers(-LARGEST_ENTRY, LARGEST_ENTRY + 1, (size, size), np.int8)
    vector = random.integers(1, 1 << 16, size).astype(np.float64)
    return matrix, vector, _times(matrix, _times(matrix, vector))


@functools.cache
def _squaring(dtype: str) -> Any:
    return jax.jit(lambda matrix: jnp.matmul(matrix, matrix, preferred_element_type=dtype))


def _times(matrix: Any, vector: Any) -> Any:
    blocks = (matrix[row : row + ROWS_AT_ONCE] for row in range(0, len(matrix), ROWS_AT_ONCE))
    return np.concatenate([(rows * vector).sum(1) for rows in blocks])
