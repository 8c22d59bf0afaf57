"""What a job reserves on a Ray cluster, and in which order its nodes are numbered."""

import json

import pytest

from rankrun.platforms.ray.actor import launcher_environment
from rankrun.platforms.ray.cluster import shipped_subdirectory
from rankrun.platforms.ray.placement import Node, Refusal, Request, candidate_bundles, host_order

HEAD = Node("head", {"CPU": 2})
GPUS = [HEAD, *(Node(f"gpu{n}", {"CPU": 64, "GPU": 8}) for n in range(2))]
TRAINIUM = [Node(f"trn{n}", {"CPU": 128, "neuron_cores": 32}) for n in range(2)]


def tpu_slice(name, hosts):
    return [
        Node(
            f"{name}-{hosts - worker}",
            {"CPU": 96, "TPU": 4, name: 1},
            {"ray.io/tpu-slice-name": name, "ray.io/tpu-worker-id": str(worker)},
        )
        for worker in range(hosts)
    ]


@pytest.mark.parametrize(
    ("nodes", "asked", "bundle"),
    [
        (GPUS, {"nproc": "gpu"}, {"GPU": 8}),
        (GPUS, {"nproc": "auto"}, {"GPU": 8}),
        (GPUS, {"nproc": 2}, {"GPU": 2}),
        (GPUS, {"runtime": "torch"}, {"GPU": 1}),
        (GPUS, {"runtime": "jax"}, {"GPU": 8}),
        (GPUS, {}, {"GPU": 8}),
        (GPUS, {"nproc": 1}, {"GPU": 1}),
        (GPUS, {"nproc": 9}, {"CPU": 9}),
        (GPUS, {"nproc": 999}, {"CPU": 64}),
        (GPUS, {"nproc": "cpu"}, {"CPU": 64}),
        (GPUS, {"nproc": 8, "resources": {"CPU": 4, "GPU": 0}}, {"CPU": 4}),
        (GPUS, {"nproc": "gpu", "resources": {"CPU": 4}}, {"CPU": 4, "GPU": 8}),
        (TRAINIUM, {"nproc": 8}, {"neuron_cores": 8}),
        (GPUS + TRAINIUM, {"nproc": 2}, {"CPU": 2}),
        (GPUS + TRAINIUM, {"nproc": "neuron"}, {"neuron_cores": 32}),
        (tpu_slice("a", 4) + tpu_slice("b", 2), {"nproc": 1}, {"TPU": 4, "b": 1}),
        (tpu_slice("a", 4), {"resources": {"TPU": 4}}, {"TPU": 4}),
    ],
)
def test_what_is_reserved(nodes, asked, bundle):
    assert candidate_bundles(Request(2, **asked), nodes) == [bundle]


def test_any_whole_slice_will_do():
    found = candidate_bundles(Request(2, "tpu"), tpu_slice("a", 2) + tpu_slice("b", 2))
    assert found == [{"TPU": 4, "a": 1}, {"TPU": 4, "b": 1}]


@pytest.mark.parametrize(
    ("nodes", "asked", "words"),
    [
        (GPUS, Request(3, "gpu"), "3 nodes with GPU=8\nit has     2 nodes with GPU=8,CPU=64 (gpu0, gpu1)"),
        (GPUS, Request(2, "tpu"), "2 nodes with TPU=1"),
        (GPUS, Request(2, resources={"object_store_memory": 10}), "cannot be reserved"),
        (GPUS, Request(4), "4 nodes with CPU=1"),
        (tpu_slice("a", 4), Request(2, "tpu"), "no TPU slice in the Ray cluster has 2 hosts"),
    ],
)
def test_what_cannot_fit(nodes, asked, words):
    with pytest.raises(Refusal) as refusal:
        candidate_bundles(asked, nodes)
    assert words in refusal.value.finding.message


def test_an_autoscaler_is_asked_for_more_of_the_same():
    assert candidate_bundles(Request(5, "gpu"), GPUS, may_grow=True) == [{"GPU": 8}]
    assert candidate_bundles(Request(5, 4), GPUS, may_grow=True) == [{"GPU": 4}]
    with pytest.raises(Refusal, match="nothing to count"):
        candidate_bundles(Request(5, "gpu"), [HEAD], may_grow=True)


def test_host_order():
    named = [Node(name, {}) for name in ("10.0.0.9", "10.0.0.10", "gpu", "gpu2", "gpu10")]
    for nodes in (named, tpu_slice("a", 12)):
        assert sorted(nodes[1::2] + nodes[::2], key=host_order) == nodes


def test_a_whole_tpu_host_stays_in_its_slice():
    own = {"TPU_HOST_BOUNDS": "2,2,1", "OMP_NUM_THREADS": "8"}
    masked = {**own, "TPU_HOST_BOUNDS": "1,1,1", "TPU_VISIBLE_CHIPS": "0"}
    assert launcher_environment(masked, own, ["TPU"]) == own
    assert launcher_environment(masked, own, []) == masked


def test_a_submitted_jobs_directory_is_not_shipped_again(tmp_path):
    job = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"working_dir": "gcs://p.zip"}})}
    assert shipped_subdirectory(tmp_path / "working_dir_files/p/src", job) == "src"
    assert shipped_subdirectory(tmp_path, job) is None
