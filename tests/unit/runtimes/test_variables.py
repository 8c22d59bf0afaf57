"""The arithmetic that divides devices among ranks."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.runtimes import RUNTIMES
from rankrun.runtimes.base import NodeContext, RankPosition
from rankrun.runtimes.tpu import Slice
from rankrun_preflight.hardware.inventory import Inventory


def variables(runtime, inventory, nproc, nnodes=1, **more):
    context = NodeContext(runtime, nproc, nnodes, inventory=inventory, **more)
    positions = [RankPosition(local, local, nproc * nnodes, "fd00::1", 4000) for local in range(nproc)]
    return [RUNTIMES[runtime].variables(context, position) for position in positions]


def column(rows, name):
    return [row.get(name) for row in rows]


@given(st.integers(1, 8), st.integers(1, 8))
def test_jax_processes_share_out_every_gpu(nproc, each):
    shares = column(variables("jax", Inventory("nvidia", count=nproc * each), nproc), "JAX_LOCAL_DEVICE_IDS")
    assert ",".join(shares) == ",".join(map(str, range(nproc * each)))


def test_the_users_choice_of_gpus_stands():
    environ = {"JAX_LOCAL_DEVICE_IDS": "3"}
    assert "JAX_LOCAL_DEVICE_IDS" not in variables("jax", Inventory("nvidia", count=8), 1, environ=environ)[0]


def test_a_script_that_counts_nodes_by_node_rank_keeps_it():
    assert "NODE_RANK" not in variables("jax", Inventory(), 2, traits=("node-rank",))[1]


@given(st.sampled_from([2, 4]), st.tuples(*[st.integers(1, 4)] * 3), st.data())
def test_a_tpu_slice_is_covered_exactly(nproc, host_bounds, data):
    hosts = tuple(f"w{n}" for n in range(math.prod(host_bounds)))
    worker = data.draw(st.integers(0, len(hosts) - 1))
    tpu_slice = Slice(hosts, worker, host_bounds, (2, 2, 1))
    rows = variables("jax", Inventory("tpu", "v4", 4), nproc, len(hosts), tpu_slice=tpu_slice)
    assert ",".join(column(rows, "TPU_VISIBLE_CHIPS")) == "0,1,2,3"
    for row in rows:
        addresses = row["TPU_PROCESS_ADDRESSES"].split(",")
        assert (
            len(addresses) == math.prod(map(int, row["TPU_PROCESS_BOUNDS"].split(","))) == nproc * len(hosts)
        )
        own = hosts[worker] if len(hosts) > 1 else "localhost"
        assert addresses[int(row["CLOUD_TPU_TASK_ID"])] == f"{own}:{row['TPU_PROCESS_PORT']}"


def test_a_mask_of_chips_is_shared_out():
    rows = variables(
        "xla", Inventory("tpu", "v4", 2), 2, tpu_slice=Slice(), environ={"TPU_VISIBLE_CHIPS": "2,3"}
    )
    assert (column(rows, "TPU_VISIBLE_CHIPS"), rows[0]["TPU_PROCESS_BOUNDS"]) == (["2", "3"], "1,2,1")


def test_the_mask_lists_one_neuroncore_for_each_rank():
    rows = variables("neuron", Inventory("neuron", "trn1", 8), 2, environ={"NEURON_RT_VISIBLE_CORES": "8-15"})
    assert column(rows, "NEURON_RT_VISIBLE_CORES") == ["8,9", "8,9"]


@pytest.mark.parametrize(
    ("given", "expected"), [("", "[fd00::1]:4000"), ("localhost:1", "[fd00::1]:4000"), ("a:1", None)]
)
def test_the_root_communicator_is_where_all_hosts_reach_it(given, expected):
    (row,) = variables("neuron", Inventory("neuron"), 1, 2, environ={"NEURON_RT_ROOT_COMM_ID": given})
    assert row.get("NEURON_RT_ROOT_COMM_ID") == expected


def test_jax_on_trainium_2():
    rows = variables("jax", Inventory("neuron", "trn2", 4, logical_core_size=2), 2, 2)
    assert column(rows, "NEURON_RT_VISIBLE_CORES") == ["0,1", "2,3"]
    assert (rows[1]["NEURON_PJRT_PROCESSES_NUM_DEVICES"], rows[1]["NEURON_PJRT_PROCESS_INDEX"]) == (
        "2,2,2,2",
        "1",
    )
    assert rows[0]["NEURON_LOGICAL_NC_CONFIG"] == rows[0]["NEURON_RT_VIRTUAL_CORE_SIZE"] == "2"


def test_several_jax_processes_on_a_tpu_host_do_without_libtpus_lock():
    rows = variables("jax", Inventory("tpu", "v6e", 8), 2, tpu_slice=Slice())
    assert column(rows, "ALLOW_MULTIPLE_LIBTPU_LOAD") == ["1", "1"]


def test_the_chips_of_an_8i_host_lie_in_a_row():
    row, _ = variables("jax", Inventory("tpu", "v8i", 4), 2, tpu_slice=Slice())
    assert (row["TPU_PROCESS_BOUNDS"], row["TPU_CHIPS_PER_PROCESS_BOUNDS"]) == ("2,1,1", "2,1,1")


def test_a_single_rank_on_an_unknown_slice_is_left_to_jax():
    assert variables("jax", Inventory("tpu", "v6e", 4), 1) == [{}]
    assert variables("jax", Inventory("tpu", "v6e", 4), 1, tpu_slice=Slice())[0]["JAX_NUM_PROCESSES"] == "1"


def test_maxtext_keeps_a_coordinator_that_has_no_port():
    environ = {"JAX_COORDINATOR_ADDRESS": "job-0-0.job"}
    (row,) = variables("jax", Inventory(), 1, 2, environ=environ, traits=("maxtext",))
    assert ("JAX_COORDINATOR_ADDRESS" in row, row["JAX_COORDINATOR_IP"]) == (False, "job-0-0.job")
