"""The shapes of simulated TPU slices."""

import pytest

from rankrun.rehearsal.worker.jax import tpu_slices


@pytest.mark.parametrize(
    ("chip", "chips", "shape"),
    [("v5e", 16, (4, 4, 1)), ("v6e", 128, (8, 16, 1)), ("v5p", 256, (4, 8, 8)), ("v5e", 24, None)],
)
def test_slices_have_their_usual_shapes_and_coordinates_for_every_chip(chip, chips, shape):
    assert tpu_slices.shape_of(chip, chips) == shape
    assert len(set(tpu_slices.coordinates(chip, chips))) == chips
