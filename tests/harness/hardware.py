"""Accelerators faked at their boundary, for real launches, and the real torch-xla to judge the result."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness import ROOT, require
from harness.launching import RANKRUN

DUMP = "--skip reachability --no-python sh -c 'env -0 > env$RANK'"
_PCI_IDS = {"v4": "0x005e", "v6e": "0x006f", "tpu7x": "0x0076", "v8t": "0x007c"}


def xla_python():
    python = Path(sys.prefix, "xla/python")
    require(python.exists(), "needs torch-xla, which `make test` installs with micromamba")
    return str(python)


def dumped(lab, ranks):
    """The environments that ranks started with DUMP were given."""
    texts = [(lab.folder / f"env{rank}").read_text() for rank in range(ranks)]
    return [dict(entry.split("=", 1) for entry in text.split("\0") if entry) for text in texts]


def on_a_tpu_host(lab, family, chips=4, command=RANKRUN):
    """Returns `command`, run in a mount namespace whose sysfs shows TPU chips."""
    require(os.geteuid() == 0, "replacing sysfs needs root")
    functions = 2 if family == "tpu7x" else 1
    for chip, function in itertools.product(range(chips), range(functions)):
        for name, value in (("vendor", "0x1ae0"), ("device", _PCI_IDS[family]), ("class", "0xff0000")):
            lab.write(f"pci/0000:00:{chip + 4:02x}.{function}/{name}", f"{value}\n")
    mount = 'mount --bind "$0" /sys/bus/pci/devices && exec "$@"'
    return ("unshare", "-m", "sh", "-c", mount, str(lab.folder / "pci"), *command)


def write_port(root, name="mlx5_0:1", state="4: ACTIVE", link_layer="InfiniBand", received=0):
    """Describes an adapter's port under `root`, as sysfs does."""
    device, number = name.split(":")
    physical = "2: Polling" if state.endswith("DOWN") else "5: LinkUp"
    files = {
        "state": state,
        "phys_state": physical,
        "link_layer": link_layer,
        "counters/port_rcv_data": received,
    }
    for file, text in files.items():
        path = root / "sys/class/infiniband" / device / "ports" / number / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def on_an_infiniband_host(lab, command):
    """Returns `command`, run in a mount namespace whose sysfs shows an active InfiniBand port."""
    require(os.geteuid() == 0, "replacing sysfs needs root")
    write_port(lab.folder)
    mount = 'mount --bind "$0" /sys/class && exec "$@"'
    return ("unshare", "-m", "sh", "-c", mount, str(lab.folder / "sys/class"), *command)


class Hardware:
    def __init__(self, lab):
        self._lab = lab

    def libtpu(self):
        """Gives torch-xla a libtpu that writes its variables to $SEEN.<pid>, and then waits for ever."""
        require(shutil.which("cc"), "there is no C compiler")
        library = self._lab.folder / "libtpu.so"
        source = Path(__file__).with_name("fake_libtpu.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        self._lab.environ.update(TPU_LIBRARY_PATH=str(library), PJRT_DEVICE="TPU")

    def two_gpus(self):
        """Puts a stand-in for NVML's library on the lab's path. The second GPU is busy."""
        require(shutil.which("cc"), "there is no C compiler")
        source = ROOT / "tests/harness/fake_nvml.c"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", self._lab.folder / "libnvidia-ml.so.1", source], check=True
        )
        paths = (str(self._lab.folder), self._lab.environ.get("LD_LIBRARY_PATH"))
        self._lab.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))

    def trn1(self, devices=16, holder=None):
        """Puts a `neuron-ls` on the lab's PATH."""
        listing = [
            {
                "neuron_device": device,
                "bdf": f"0000:10:{device:02x}.0",
                "connected_to": None,
                "nc_count": 2,
                "memory_size": 32 << 30,
                "neuroncore_ids": [2 * device, 2 * device + 1],
                "neuron_processes": [holder] if holder and device == 0 else [],
            }
            for device in range(devices)
        ]
        self._lab.write("bin/neuron-ls", f"#!/bin/sh\necho '{json.dumps(listing)}'\n", executable=True)
        self._lab.environ["PATH"] = f"{self._lab.folder}/bin:{self._lab.environ['PATH']}"
