"""Keeps jax.experimental.multihost_utils from copying or comparing what has no value."""

import functools
from typing import Any

import numpy

from rankrun.rehearsal.worker.jax import peers
from rankrun.rehearsal.worker.jax.arrays import Array, quietly
from rankrun.rehearsal.worker.jax.internals import jax


def adapt(module: Any) -> None:
    broadcast, assert_equal = module.broadcast_one_to_all, module.assert_equal

    @functools.wraps(broadcast)
    def _broadcast(in_tree: Any, is_source: bool | None = None) -> Any:
        with peers.broadcasting(from_the_first=is_source is None):
            return broadcast(in_tree, is_source)

    @functools.wraps(assert_equal)
    def _assert_equal(in_tree: Any, fail_message: str = "") -> None:
        """device_put calls it too, on whole weights."""
        with quietly():
            if all(map(_is_comparable, jax.tree.leaves(in_tree))):
                assert_equal(in_tree, fail_message)
            else:
                module.process_allgather(in_tree, tiled=True)

    module.broadcast_one_to_all, module.assert_equal = _broadcast, _assert_equal


def _is_comparable(leaf: Any) -> bool:
    if isinstance(leaf, Array) and leaf.contents.is_imaginary:
        return False
    return peers.can_share(numpy.size(leaf) * jax.process_count())
