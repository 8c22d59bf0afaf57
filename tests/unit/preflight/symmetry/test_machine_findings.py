"""Each way in which machines can differ has its own code, which its fix names."""

import pytest

from rankrun_preflight.hardware.facts import Accelerator, Inventory
from rankrun_preflight.hardware.limits import Limits
from rankrun_preflight.symmetry import machine


@pytest.fixture
def describe(scratch):
    def describe(model="H100", count=8, driver="550.54.15", port="4: ACTIVE", open_files=65536):
        scratch.write("sys/module/nvidia/version", driver)
        scratch.write("sys/class/infiniband/mlx5_0/ports/1/state", port)
        inventory = Inventory("nvidia", count=count, units=(Accelerator(0, model),))
        return {
            **machine.read_devices(inventory, False, scratch.folder),
            **machine.read_infiniband({}, scratch.folder),
            **machine.describe_limits(Limits(open_files=open_files)),
        }

    return describe


@pytest.mark.parametrize(
    ("difference", "code", "shown"),
    [
        ({"model": "A100"}, "devices-differ", "A100"),
        ({"count": 7}, "devices-differ", "7 GPUs"),
        ({"driver": "535.10"}, "driver-differs", "535.10"),
        ({"port": "1: DOWN"}, "infiniband-differs", "0 active ports"),
        ({"open_files": 1024}, "limits-differ", "1024"),
    ],
)
def test_one_host_that_differs(spread, describe, difference, code, shown):
    (finding,) = machine.compare_machines(spread(describe(), describe(**difference), describe()))
    assert (finding.code, finding.severity, finding.hosts) == (code, "warning", ("h1",))
    assert shown in finding.message
    assert f"--skip {code}" in finding.fix


def test_a_clock_that_is_ahead(spread):
    (finding,) = machine.compare_clocks(spread(0, 90, 0), 0.01)
    assert (finding.code, finding.severity, finding.hosts) == ("clock-differs", "warning", ("h1",))
    assert "90 s ahead" in finding.message
