"""How the options of `rankrun rehearse` give the job's device count, world size and ranks per host."""

import pytest

from rankrun.cli.rehearse import make_request
from rankrun.config.settings import Settings
from rankrun.core.report import UsageError


def size(tmp_path, framework, **options):
    script = tmp_path / "job.py"
    script.write_text(f"import {framework}")
    request = make_request(Settings({key: [str(value)] for key, value in options.items()}, {}), [str(script)])
    return request.device_count, request.world_size, request.ranks_per_host


@pytest.mark.parametrize(
    ("framework", "options", "expected"),
    [
        ("torch", {"device": "h100", "world_size": 64}, (64, 64, 8)),
        ("torch", {"device": "h100", "nnodes": 2}, (16, 16, 8)),
        ("torch", {"device": "v5e-16", "nproc_per_node": "tpu"}, (16, 16, 4)),
        ("torch", {"device": "p5.48xlarge", "nnodes": 2, "nproc_per_node": 4}, (8, 8, 4)),
        ("torch", {"world_size": 6}, (6, 6, 6)),
        ("jax", {"world_size": 2}, (2, 2, 2)),
        ("jax", {"device": "v5e-16"}, (16, 4, 1)),
        ("jax", {"device": "h100", "nnodes": 2}, (16, 2, 1)),
        ("jax", {"device": "h100", "nproc_per_node": 2}, (2, 2, 2)),
        ("jax", {"device": "h100", "nnodes": 2, "nproc_per_node": "gpu"}, (16, 16, 8)),
        ("jax", {"device": "h100", "world_size": 16, "nproc_per_node": 8}, (16, 16, 8)),
        ("jax", {"device": "v5e-16", "nnodes": 4, "nproc_per_node": 1}, (16, 4, 1)),
        ("jax", {"device": "v5e-16", "nproc_per_node": 2}, (16, 8, 2)),
        ("jax", {"device": "p5.48xlarge", "nnodes": 2, "nproc_per_node": 1}, (16, 2, 1)),
    ],
)
def test_device_count_world_size_and_ranks_per_host(tmp_path, framework, options, expected):
    assert size(tmp_path, framework, **options) == expected


@pytest.mark.parametrize("device", ["v5e-0", "v4-0", "v6e-00"])
def test_a_slice_without_chips_is_a_usage_error(tmp_path, device):
    with pytest.raises(UsageError, match="--device"):
        size(tmp_path, "jax", device=device, world_size=4)
