"""Follows a JAX process as it joins and leaves its job, and meets the others at named barriers."""

import functools
import inspect
from typing import Any

from . import ledger
from .ledger import Call, World

# A backend numbers the processes in its own way, so each has a world besides the coordination service's.
by_platform: "dict[str, World]" = {}
_SERVICE = ""
_EXCHANGE_TOPOLOGIES = ("cpu", "cuda", "rocm", "tpu")


def adapt_distributed(distributed: Any) -> None:
    initialize, shutdown = distributed.State.initialize, distributed.State.shutdown
    signature = inspect.signature(initialize)

    @functools.wraps(initialize)
    def _join(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        address, size, rank = map(given.get, ("coordinator_address", "num_processes", "process_id"))
        if not (address and size and size > 1 and rank is not None and (book := ledger.begin())):
            return initialize(*arguments, **options)
        local = address.startswith(ledger.LOOPBACK)
        world = book.claim("jax", address.rpartition(":")[2], size, rank, local=local)
        book.rendezvous(world, "jax.distributed.initialize", lambda: initialize(*arguments, **options))
        by_platform[_SERVICE] = world
        return _follow_barriers(given["self"].client.__class__)

    @functools.wraps(shutdown)
    def _leave(state: Any) -> Any:
        while ledger.current and state.client and by_platform:
            ledger.current.leave(by_platform.popitem()[1])
        return shutdown(state)

    distributed.State.initialize, distributed.State.shutdown = _join, _leave


def adapt_backends(bridge: Any) -> None:
    init_backend = bridge._init_backend

    if list(inspect.signature(init_backend).parameters) != ["platform"]:
        raise TypeError("_init_backend has other parameters")

    @functools.wraps(init_backend)
    def _init_backend(platform: str) -> Any:
        start, service = functools.partial(init_backend, platform), by_platform.get(_SERVICE)
        if ledger.current and service and platform in _EXCHANGE_TOPOLOGIES and len(by_platform) == 1:
            call = Call("the search for devices", "rendezvous", detail=platform)
            backend = ledger.current.attend(ledger.current.meeting(service, "devices"), call, start)
        else:
            backend = start()
        size = 1 + max((device.process_index for device in backend.devices()), default=0)
        if size > 1 and (book := ledger.begin()):
            world = book.claim("jax", backend.platform, size, backend.process_index())
            book.note("joined", number=world.number)
            by_platform[backend.platform] = world
        return backend

    bridge._init_backend = _init_backend


@functools.cache
def _follow_barriers(client: Any) -> None:
    wait = client.wait_at_barrier

    def _wait_at_barrier(self: Any, barrier_id: str, timeout_in_ms: int, process_ids: Any = None) -> Any:
        book, world = ledger.current, by_platform.get(_SERVICE)
        arrive = functools.partial(wait, self, barrier_id, timeout_in_ms, process_ids)
        if not (book and world):
            return arrive()
        meeting = book.meeting(world, f"barrier {barrier_id}", sorted(process_ids) if process_ids else None)
        call = Call("barrier", "barrier", detail=repr(barrier_id))
        if meeting and timeout_in_ms < ledger.PROBING_MILLISECONDS:
            book.record(meeting, call, lambda _: call)
            return arrive()
        return book.attend(meeting, call, arrive)

    if "timeout_in_ms: int, process_ids" in str(wait.__doc__):  # the signature that we know
        client.wait_at_barrier = _wait_at_barrier
