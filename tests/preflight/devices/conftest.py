import sys
from types import SimpleNamespace

import pytest


class FakeNvml:
    """Stands in for the pynvml module. A handle is the card itself."""

    class NVMLError(Exception):
        def __init__(self, value=999):
            self.value = value

    def __init__(self):
        self.cards = []
        self.failing = None  # the name of a function that raises
        self.code = 999  # of its error
        self.sessions = 0

    def add(self, gib, *, used_gib=0, mig_gib=(), name="", mode=0, pids=(), lost=False):
        number = len(self.cards)
        slots = [size and self._gpu(f"MIG-{number}{slot}", size, 0) for slot, size in enumerate(mig_gib)]
        card = self._gpu(f"GPU-{number}abc", gib, used_gib)
        card.slots, card.busId = slots, f"00000000:{0x3B + number:02X}:00.0".encode()
        card.name, card.mode, card.pids, card.lost = name or card.name, mode, pids, lost
        self.cards.append(card)

    def __getattr__(self, name):
        function = {
            "nvmlInit": lambda: self._open(1),
            "nvmlShutdown": lambda: self._open(-1),
            "nvmlDeviceGetCount": lambda: len(self.cards),
            "nvmlDeviceGetHandleByIndex": self._handle,
            "nvmlDeviceGetPciInfo": lambda card: card,
            "nvmlDeviceGetMemoryInfo": lambda gpu: gpu,
            "nvmlDeviceGetName": lambda gpu: gpu.name,
            "nvmlDeviceGetComputeMode": lambda gpu: gpu.mode,
            "nvmlDeviceGetComputeRunningProcesses": lambda gpu: [SimpleNamespace(pid=p) for p in gpu.pids],
            "nvmlDeviceGetUUID": lambda gpu: gpu.uuid,
            "nvmlDeviceGetMaxMigDeviceCount": lambda card: len(card.slots) or self._fail(),
            "nvmlDeviceGetMigDeviceHandleByIndex": lambda card, slot: card.slots[slot] or self._fail(),
        }.get(name)
        if function is None:
            raise AttributeError(name)
        return self._fail if name == self.failing else function

    def _handle(self, index):
        if self.cards[index].lost:
            raise self.NVMLError(15)
        return self.cards[index]

    def _open(self, count):
        if self.sessions + count < 0:
            self._fail()
        self.sessions += count

    def _fail(self, *_):
        raise self.NVMLError(self.code)

    @staticmethod
    def _gpu(uuid, gib, used_gib):
        memory = {"total": gib << 30, "free": (gib - used_gib) << 30}
        return SimpleNamespace(uuid=uuid, name=f"Card {gib}GB", mode=0, pids=(), **memory)


@pytest.fixture
def nvml(monkeypatch):
    fake = FakeNvml()
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    return fake
