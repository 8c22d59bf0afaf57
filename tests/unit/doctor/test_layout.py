"""Which devices the doctor uses, and what it says about the others."""

from dataclasses import replace

import pytest

from rankrun.doctor.devices import choose_layout, select_devices
from rankrun_preflight.hardware.facts import Accelerator, Holder, Inventory

GIB = 1 << 30
IDLE = Accelerator(0, "H100", 80 * GIB, 79 * GIB)
HELD = replace(IDLE, holders=(Holder(7),))
MASK = "CUDA_VISIBLE_DEVICES"


def on_gpus(*units, runtime="torch", uuid="GPU", **environ):
    """Returns the layout for a framework that sees all the GPUs that are selected for it."""
    units = tuple(replace(unit, index=index) for index, unit in enumerate(units))
    uuids = [f"{uuid}-{unit.index}" for unit in units]
    selection = select_devices(Inventory("nvidia", count=len(units), units=units), uuids, runtime, environ)
    return choose_layout(selection, True, len(selection.gpus))


@pytest.mark.parametrize(
    "other", [HELD, replace(IDLE, free_bytes=60 * GIB), replace(IDLE, fault="prohibited")]
)
def test_a_gpu_that_is_not_idle_is_left_alone(other):
    layout = on_gpus(IDLE, other, IDLE)
    assert (layout.ranks, layout.variables, layout.backend) == (2, {MASK: "GPU-0,GPU-2"}, "nccl")
    assert layout.left_out == {"other GPUs": "GPU 1 is in use or unavailable"}


def test_with_all_gpus_in_use_the_jobs_run_on_the_cpu():
    layout = on_gpus(HELD, HELD)
    assert (layout.variables[MASK], layout.backend) == ("", "gloo")
    assert layout.left_out == {"accelerators": "GPUs 0-1 are in use or unavailable"}


def test_four_gpus_are_enough():
    layout = on_gpus(*[IDLE] * 8)
    assert (layout.ranks, layout.where) == (4, "GPUs 0-3")
    assert layout.left_out["other GPUs"].startswith("GPUs 4-7 are not needed")


def test_the_choice_stays_within_the_users_mask():
    assert on_gpus(HELD, IDLE, IDLE, **{MASK: "5, 7,2"}).variables == {MASK: "7,2"}


def test_two_ranks_share_the_only_gpu_unless_it_is_exclusive():
    shared, alone = on_gpus(IDLE), on_gpus(replace(IDLE, exclusive=True))
    assert (shared.ranks, shared.shares_a_gpu, shared.left_out) == (2, True, {})
    assert (alone.ranks, alone.shares_a_gpu, list(alone.left_out)) == (1, False, ["several ranks"])


def test_one_mig_instance_is_taken():
    assert on_gpus(IDLE, IDLE, uuid="MIG").variables == {MASK: "MIG-0"}


def test_jax_that_is_told_to_stay_on_the_cpu_does():
    assert on_gpus(IDLE, runtime="jax", JAX_PLATFORMS="cpu").backend == "gloo"
    assert on_gpus(IDLE, runtime="torch", JAX_PLATFORMS="cpu").backend == "nccl"


@pytest.mark.parametrize(
    ("inventory", "supports_gpus", "seen", "reason"),
    [
        (Inventory("nvidia", count=1, units=(IDLE,)), False, 0, "they need a build of torch or JAX for GPUs"),
        (Inventory("nvidia", count=1, units=(IDLE,)), True, 0, "the framework sees no GPU"),
        (Inventory("nvidia", unread="NVML is wedged"), True, 0, "no GPU is usable"),
        (Inventory("tpu", count=4), False, 0, "the doctor has no jobs for a TPU chip"),
        (Inventory("neuron", count=2), False, 0, "the doctor has no jobs for a NeuronCore"),
        (Inventory(unread="reading the devices broke"), True, 0, "reading the devices broke"),
        (Inventory(), True, 2, "the framework sees GPUs that rankrun cannot read"),
    ],
)
def test_accelerators_that_run_no_job_are_said_to_be_left_out(inventory, supports_gpus, seen, reason):
    uuids = ["GPU-0"] * len(inventory.units)
    layout = choose_layout(select_devices(inventory, uuids, "torch", {}), supports_gpus, seen)
    assert (layout.where, layout.variables["JAX_PLATFORMS"]) == ("the CPU", "cpu")
    assert layout.left_out["accelerators"].startswith(reason)


def test_amd_gpus_are_counted_by_the_framework():
    layout = choose_layout(select_devices(Inventory("amd", unread="not read"), [], "torch", {}), True, 2)
    assert (layout.ranks, layout.where, layout.backend) == (2, "2 GPUs", "nccl")
