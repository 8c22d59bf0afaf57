"""The benchmark for torch: on GPUs through NCCL if every rank has one, and otherwise on CPUs through gloo."""

import os
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankrun.ranks.benchmark import LARGEST_ENTRY, ROWS_AT_ONCE
from rankrun.ranks.benchmark.devices import describe_cpu, describe_gpu
from rankrun.ranks.probes import torch as probe

# The coordinator enforces the real deadline.
_TIMEOUT = timedelta(hours=1)


class Backend:
    def __init__(self, traits: Collection[str]) -> None:
        probe.check_usable()
        self._rank = int(os.environ["RANK"])
        self._store = probe.join_store(traits, lambda *_: None)
        self.name = probe.choose_backend(self._store, traits)
        torch.set_num_threads(1)  # one thread is disturbed least by other work
        if self.name == "nccl":
            index = probe.claim_gpu(self._store, int(os.environ["LOCAL_RANK"]))
            self._device = torch.device("cuda", index)
            torch.cuda.set_device(self._device)
            properties, (free, _) = torch.cuda.get_device_properties(index), torch.cuda.mem_get_info(index)
            uuid = str(getattr(properties, "uuid", ""))  # older releases have none
            self.devices = [describe_gpu(self._rank, index, properties.name, free, uuid)]
        else:
            self._device = torch.device("cpu")
            self.devices = [describe_cpu(self._rank, ", one thread")]

    def product(self, device: int, size: int) -> "_Product":
        return _Product(self._device, size)

    def connect(self, ranks: Sequence[int], name: str) -> "_Group":
        # Each group is a world of its own, because `new_group` would involve the ranks outside it.
        store, position = dist.PrefixStore(name, self._store), ranks.index(self._rank)
        dist.init_process_group(
            self.name, store=store, rank=position, world_size=len(ranks), timeout=_TIMEOUT
        )
        return _Group(self._device, position, len(ranks))

    def disconnect(self) -> None:
        dist.destroy_process_group()

    def release(self) -> None:
        pass


class _Product:
    def __init__(self, device: Any, size: int) -> None:
        self.dtype = "float32" if device.type == "cpu" else "float16"
        self._original = torch.randint(-LARGEST_ENTRY, LARGEST_ENTRY + 1, (size, size), dtype=torch.int8)
        self._matrix = self._original.to(getattr(torch, self.dtype)).to(device)
        self._latest, self._verified = torch.zeros_like(self._matrix), torch.zeros_like(self._matrix)

    def multiply(self) -> None:
        torch.mm(self._matrix, self._matrix, out=self._latest)
        _wait_for(self._latest)

    def verify(self) -> bool:
        self._verified.copy_(self._latest)
        vector = torch.randint(1, 1 << 16, (len(self._original),)).double()
        expected = _times(self._original, _times(self._original, vector))
        return bool(torch.equal(_times(self._verified.cpu(), vector), expected))

    def is_unchanged(self) -> bool:
        return bool(torch.equal(self._latest, self._verified))


class _Group:
    def __init__(self, device: Any, position: int, size: int) -> None:
        self.devices, self._device, self._position = size, device, position

    def allocate(self, size: int) -> None:
        self._message = torch.zeros(size // 4, dtype=torch.float32, device=self._device)
        _wait_for(self._message)

    def all_reduce(self) -> None:
        dist.all_reduce(self._message)
        _wait_for(self._message)

    def verify(self) -> bool:
        # The terms are small, so that their sum is exact in any order and for any number of ranks.
        self._message.fill_(self._position % 7 + 1)
        self.all_reduce()
        expected = sum(position % 7 + 1 for position in range(self.devices))
        return bool((self._message == expected).all())

    def largest(self, value: float) -> float:
        tensor = torch.tensor([value], dtype=torch.float32).to(self._device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return float(tensor.item())


def _times(matrix: Any, vector: Any) -> Any:
    return torch.cat([(rows.double() * vector).sum(1) for rows in matrix.split(ROWS_AT_ONCE)])


def _wait_for(tensor: Any) -> None:
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)
