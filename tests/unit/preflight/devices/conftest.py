import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from rankrun.checks.devices import runtime_facts
from rankrun.runtimes.base import NodeContext
from rankrun_preflight.codes import codes_of
from rankrun_preflight.devices.check import DeviceRequest, check_devices
from rankrun_preflight.hardware.inventory import take_inventory
from rankrun_preflight.hardware.limits import Limits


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

    def add(self, gib, *, used_gib=0, mig_gib=(), name="", mode=0, pids=(), lost=False, **answers):
        """`answers` are the card's replies to calls such as `RemappedRows`. It supports no others."""
        number = len(self.cards)
        slots = [size and self._gpu(f"MIG-{number}{slot}", size, 0) for slot, size in enumerate(mig_gib)]
        card = self._gpu(f"GPU-{number}abc", gib, used_gib)
        card.slots, card.busId = slots, f"00000000:{0x3B + number:02X}:00.0".encode()
        card.name, card.mode, card.pids, card.lost = name or card.name, mode, pids, lost
        card.answers = answers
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
        if function is None and any(
            name.removeprefix("nvmlDeviceGet") in card.answers for card in self.cards
        ):
            return partial(self._answer, name.removeprefix("nvmlDeviceGet"))
        if function is None:
            raise AttributeError(name)
        return self._fail if name == self.failing else function

    def _answer(self, name, gpu, *_):
        if (answer := getattr(gpu, "answers", {}).get(name)) is None:
            raise self.NVMLError(3)
        return answer.pop(0) if isinstance(answer, list) else answer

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


class FakeHost:
    """A root directory with the /dev, /proc and /sys of some host."""

    def __init__(self, root):
        self.root = root
        self.result = None  # of the last check

    def write(self, name, content=""):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{content}\n")
        return file

    def link(self, name, target):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).symlink_to(target)

    def process(self, pid, command, *open_files):
        self.write(f"proc/{pid}/cmdline", command.replace(" ", "\0"))
        self.write(f"proc/{pid}/status", "Name:\tpython\nUid:\t0\t0\t0\t0")
        for descriptor, file in enumerate(open_files, 3):
            self.link(f"proc/{pid}/fd/{descriptor}", file)

    def pci(self, address, device, subsystem="0x0000", vendor="0x1ae0", group=None):
        directory = f"sys/bus/pci/devices/{address}"
        for name, value in {"vendor": vendor, "device": device, "subsystem_device": subsystem}.items():
            self.write(f"{directory}/{name}", value)
        if group is not None:
            self.link(f"{directory}/iommu_group", f"../../../kernel/iommu_groups/{group}")
            self.write(f"dev/vfio/{group}")

    def neuron_ls(self, output, directory="opt/aws/neuron/bin", then=""):
        file = self.write("neuron-ls.out", output if isinstance(output, str) else json.dumps(output))
        script = f'#!/bin/sh\n[ "$1" = --json-output ] || exit 2\n/bin/cat "{file}"\n{then}'
        self.write(f"{directory}/neuron-ls", script).chmod(0o755)

    def inventory(self, **environ):
        inventory = take_inventory(environ, self.root)
        assert "broke" not in inventory.unread
        return inventory

    def findings(self, nproc, runtime, environ=(), **fields):
        """{code: severity} for a job that is certain to need the devices, unless it says otherwise."""
        inventory = self.inventory(**dict(environ))
        facts = runtime_facts(NodeContext(runtime, nproc, inventory=inventory))
        request = DeviceRequest(nproc, runtime=facts, **{"needs_device": True, **fields})
        self.result = check_devices(inventory, Limits(cpus=256), request)
        assert {finding.code for finding in self.result.findings} <= set(codes_of("devices"))
        return {finding.code: finding.severity for finding in self.result.findings}

    @property
    def text(self):
        return "\n".join(finding.render() for finding in self.result.findings)


@pytest.fixture
def host(tmp_path, nvml, monkeypatch):
    for name in ("LD_LIBRARY_PATH", "LD_PRELOAD"):
        monkeypatch.delenv(name, raising=False)
    return FakeHost(tmp_path.resolve())


@pytest.fixture
def hold():
    """Starts a real process that keeps a file open, and perhaps locked, until its input is closed."""
    processes = []

    def start(file: Path, lock=""):
        locking = f"fcntl.{lock}(file, fcntl.LOCK_EX)" if lock else "pass"
        code = f"import fcntl, sys; file = open({str(file)!r}, 'a'); {locking}; print(); sys.stdin.read()"
        command = [sys.executable, "-uc", code]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        processes.append(process)
        assert process.stdout.readline()
        return process

    yield start
    for process in processes:
        if process.returncode is None:
            process.communicate()
