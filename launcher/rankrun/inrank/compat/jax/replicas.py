"""Fingerprints the results that a JAX program declares replicated, and the batches that processes contribute.

JAX takes a replicated array to be equal in all processes, and never checks. Small ones, such as biases, are
copied on their device, since the next step may be given their memory. The copies are read at a later call,
once they are ready.
"""

import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

from ... import hook, observations, recorder

_SMALLEST, _MAX_BYTES = 2, 256 << 10
_MAX_PROGRAMS = 64
# The programs of pmap, of `multihost_utils`, of resharding and of random numbers.
_HELPERS = ("_fun", "_psum", "_identity_fn", "_multi_slice", "_threefry", "_normal_real", "random_")
_BATCHES, _MAX_ELEMENTS = 8, 1 << 18
_replicas = observations.Detector("replicas are not compared", "replicas-differ", "replica-departed")
_batches = observations.Detector("batches are not compared", "batches-identical")
_unfinished: "deque[tuple[list[Any], Any]]" = deque()
_programs_seen = 0
# Old releases ignore `may_alias`. The alternative compiles a tiny program for each shape.
_may_alias = False
_digests: "list[str]" = []


class Outputs:
    """The results of one compiled program that runs in several processes."""

    def __init__(self, world: recorder.World, name: str, subject: str) -> None:
        self._world, self._name, self._subject = world, name, subject
        self._schedule = observations.Schedule()

    def observe(self, results: Any) -> None:
        """This runs at every call of the program."""
        if (self._schedule.advance() or _unfinished) and recorder.current and _replicas.is_on:
            with _replicas, sys.modules["jax"].transfer_guard("allow"):
                _finish_those_ready()
                # The first call takes another path, on which its results have no names yet.
                if self._schedule.is_due and self._schedule.step:
                    self._sample(results)

    def _sample(self, results: Any) -> None:
        jax = sys.modules["jax"]
        by_peers: dict[tuple[int, ...], list[tuple[str, Any]]] = {}
        known: dict[Any, tuple[int, ...]] = {}
        for path, leaf in jax.tree_util.tree_flatten_with_path(results)[0]:
            if _is_suitable(jax, leaf):
                if (key := (leaf.sharding, leaf.shape)) not in known:
                    known[key] = _holders_of_first_shard(leaf)
                by_peers.setdefault(known[key], []).append(
                    (f"{self._name}()'s result{jax.tree_util.keystr(path)}", leaf)
                )
        for peers, arrays in by_peers.items():
            if len(peers) > 1:
                self._send(jax, peers, self._schedule.share_of(arrays))

    def _send(self, jax: Any, peers: "tuple[int, ...]", arrays: Any) -> None:
        names, step, site = [name for name, _ in arrays], self._schedule.step, observations.caller()
        shards = [leaf.addressable_data(0) for _, leaf in arrays]
        copies = [each.copy() for each in shards] if _may_alias else jax.device_put(shards, may_alias=False)
        for copy in copies:
            copy.copy_to_host_async()

        def finish() -> None:
            prints = [_fingerprint(jax, *each) for each in zip(names, copies)]  # noqa: B905
            fields = {
                "subject": self._subject,
                "step": step,
                "sites": {"step": site},
                "facts": {"kind": "JAX"},
            }
            observations.note("replicas", self._world, peers, fingerprints=prints, **fields)

        _unfinished.append((copies, finish))


# By the id of their executable. Ids are reused, so `follow` clears any stale entry.
by_executable: "dict[int, Outputs]" = {}


def follow(unloaded: Any, name: str, world: "recorder.World | None") -> None:
    """Registers a newly compiled program, if it spans several processes."""
    global _programs_seen
    by_executable.pop(id(unloaded.xla_executable), None)
    if not (world and _replicas.is_on and _programs_seen < _MAX_PROGRAMS):
        return
    with _replicas:
        devices = getattr(unloaded, "device_list", None) or unloaded.device_assignment
        processes = sorted({device.process_index for device in devices})
        # JAX's own small programs move or combine values that need not be state.
        if len(processes) > 1 and len(unloaded.output_avals) and not _is_part_of_jax(name):
            if not _programs_seen:
                hook.before_python_ends.append(_finish_at_exit)
            _programs_seen += 1
            subject = observations.identify(name, str(unloaded.output_avals), processes)
            by_executable[id(unloaded.xla_executable)] = Outputs(world, name, subject)


def _is_part_of_jax(name: str) -> bool:
    public = (vars(sys.modules[f"jax.{part}"]) for part in ("numpy", "lax", "nn", "random"))
    return name.startswith(_HELPERS) or any(name.lstrip("_") in names for names in public)


def _is_suitable(jax: Any, leaf: Any) -> bool:
    if type(leaf).__name__ != "ArrayImpl" or not jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating):
        return False
    if not (leaf.size >= _SMALLEST and leaf.sharding.addressable_devices):
        return False
    return bool(leaf.addressable_data(0).nbytes <= _MAX_BYTES)


def _holders_of_first_shard(array: Any) -> "tuple[int, ...]":
    """The processes whose first device has the same part of the array as ours."""
    firsts: dict[int, Any] = {}
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        firsts.setdefault(device.process_index, index)
    ours = array.addressable_shards[0].index
    return tuple(sorted(process for process, index in firsts.items() if index == ours))


def _fingerprint(jax: Any, name: str, copy: Any) -> "dict[str, Any]":
    values = sys.modules["numpy"].asarray(copy).ravel()
    window = values[max(0, values.size - observations.WINDOW) // 2 :][: observations.WINDOW]
    digest, epsilon = observations.checksum(values.tobytes()), float(jax.numpy.finfo(values.dtype).eps)
    return observations.fingerprint(name, digest, window.astype(float).tolist(), epsilon)


def _finish_those_ready() -> None:
    global _may_alias
    while _unfinished and all(copy.is_deleted() or copy.is_ready() for copy in _unfinished[0][0]):
        copies, finish = _unfinished.popleft()
        if any(copy.is_deleted() for copy in copies):  # it was donated with the original
            _may_alias = True
        else:
            finish()


def _finish_at_exit() -> None:
    if _replicas.is_on:
        with _replicas, sys.modules["jax"].transfer_guard("allow"):
            _finish_those_ready()


def observe_batch(worlds: "Mapping[str, recorder.World]", local_data: Any, result: Any) -> None:
    """Takes the checksums of the first batches of which this process gives a share."""
    if not (recorder.current and len(_digests) < _BATCHES and _batches.is_on):
        return
    with _batches:
        leaves, numpy = sys.modules["jax"].tree_util.tree_leaves, sys.modules["numpy"]
        pairs = zip(leaves(local_data), leaves(result))  # noqa: B905
        shares = [
            (own, whole) for own, whole in pairs if type(own) is numpy.ndarray and own.shape != whole.shape
        ]
        if not shares:
            return
        _digests.append(
            observations.checksum(b"".join(own.flat[:_MAX_ELEMENTS].tobytes() for own, _ in shares))
        )
        if len(_digests) == _BATCHES and len(set(_digests)) > _BATCHES // 2:
            whole = shares[0][1]
            # Processes that hold the same part of the batch must rightly give the same data.
            facts = {"loader": "process-local", "part": str(whole.addressable_shards[0].index)}
            value, sites = observations.checksum(_digests), {"loader": observations.caller()}
            if world := worlds.get(next(iter(whole.sharding.device_set)).platform):
                observations.note("batches", world, subject="", value=value, sites=sites, facts=facts)
