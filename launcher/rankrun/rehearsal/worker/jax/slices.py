"""The shapes of TPU slices, and where each chip lies in one."""

import itertools
import math

Triple = tuple[int, int, int]

KINDS = {
    "v2": "TPU v2",
    "v3": "TPU v3",
    "v4": "TPU v4",
    "v5e": "TPU v5 lite",
    "v5p": "TPU v5",
    "v6e": "TPU v6 lite",
    "v7x": "TPU7x",
}
TWO_CORES_A_DEVICE = ("v4", "v5p")
_FLAT = {1: (1, 1), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16), 256: (16, 16)}
_BELOW_A_CUBE = {4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}


def shape_of(chip: str, chips: int) -> Triple | None:
    """The usual slice of this size, if there is one."""
    if chip in ("v5e", "v6e"):
        return (*_FLAT[chips], 1) if chips in _FLAT else None
    if chip not in TWO_CORES_A_DEVICE:
        return None
    if chips % 64:
        return _BELOW_A_CUBE.get(chips)
    cubes = chips // 64
    divisors = [each for each in range(1, cubes + 1) if cubes % each == 0]
    boxes = (box for box in itertools.combinations_with_replacement(divisors, 3) if math.prod(box) == cubes)
    x, y, z = min(boxes, key=sum)
    return 4 * x, 4 * y, 4 * z


def places(chip: str, chips: int) -> list[Triple]:
    """In the order of jax.devices(), which lists a host's square of four chips together."""
    width, depth, height = shape_of(chip, chips) or ((1, chips, 1) if chips % 2 else (2, chips // 2, 1))
    found = itertools.product(range(width), range(depth), range(height))
    return sorted(found, key=lambda at: (at[2], at[1] // 2, at[0] // 2, at[1], at[0]))
