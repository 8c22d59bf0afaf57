"""The shapes of TPU slices, and the coordinates of their chips."""

import itertools
import math

Triple = tuple[int, int, int]

DEVICE_KINDS = {
    "v2": "TPU v2",
    "v3": "TPU v3",
    "v4": "TPU v4",
    "v5e": "TPU v5 lite",
    "v5p": "TPU v5",
    "v6e": "TPU v6 lite",
    "v7x": "TPU7x",
}
MEGACORE_CHIPS = ("v4", "v5p")  # two TensorCores make one device
_SHAPES_2D = {
    1: (1, 1),
    4: (2, 2),
    8: (2, 4),
    16: (4, 4),
    32: (4, 8),
    64: (8, 8),
    128: (8, 16),
    256: (16, 16),
}
_SMALL_SHAPES_3D = {4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}  # below a 4x4x4 cube


def shape_of(chip: str, chips: int) -> Triple | None:
    """The usual shape of a slice with this many chips, or None if there is none."""
    if chip in ("v5e", "v6e"):
        return (*_SHAPES_2D[chips], 1) if chips in _SHAPES_2D else None
    if chip not in MEGACORE_CHIPS:
        return None
    if chips % 64:
        return _SMALL_SHAPES_3D.get(chips)
    cubes = chips // 64
    divisors = [each for each in range(1, cubes + 1) if cubes % each == 0]
    boxes = (box for box in itertools.combinations_with_replacement(divisors, 3) if math.prod(box) == cubes)
    x, y, z = min(boxes, key=sum)
    return 4 * x, 4 * y, 4 * z


def coordinates(chip: str, chips: int) -> list[Triple]:
    """Each chip's coordinates, in the order of jax.devices(), which keeps a host's 2x2 chips together."""
    width, depth, height = shape_of(chip, chips) or ((1, chips, 1) if chips % 2 else (2, chips // 2, 1))
    found = itertools.product(range(width), range(depth), range(height))
    return sorted(found, key=lambda at: (at[2], at[1] // 2, at[0] // 2, at[1], at[0]))
