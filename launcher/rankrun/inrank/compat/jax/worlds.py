"""Follows a JAX process as it joins and leaves its job, and meets the others at named barriers."""

import functools
import inspect
import sys
from datetime import timedelta
from typing import Any

from ... import call_sites, gaps, hook, job_size, recorder
from ...import_hooks import AT_START
from ...recorder import Call, World

# A backend numbers the processes in its own way, so each has a world besides the coordination service's.
by_platform: "dict[str, World]" = {}
_SERVICE = ""
_EXCHANGE_TOPOLOGIES = ("cpu", "cuda", "rocm", "tpu")
_TOO_LATE = "jax.distributed.initialize() must be called before"


def adapt_distributed(distributed: Any) -> None:
    initialize, shutdown = distributed.State.initialize, distributed.State.shutdown
    signature = inspect.signature(initialize)

    @functools.wraps(initialize)
    def _join(*arguments: Any, **options: Any) -> Any:
        given, world = signature.bind(*arguments, **options).arguments, None
        with recorder.guard:
            address, size, rank = map(given.get, ("coordinator_address", "num_processes", "process_id"))
            is_chosen = str(size) != AT_START.get("WORLD_SIZE") or given.get("local_device_ids") is not None
            if size and is_chosen and call_sites.is_called_by_the_script(sys._getframe()):
                job_size.excuse()
            if address and size and size > 1 and rank is not None and (book := recorder.begin()):
                host, _, port = address.rpartition(":")
                world = book.claim("jax", port, size, rank, host=host)
        if not (world and (book := recorder.current)):
            return initialize(*arguments, **options)
        timeout = timedelta(seconds=given.get("initialization_timeout") or 0)
        join = functools.partial(initialize, *arguments, **options)
        result = book.rendezvous(world, "jax.distributed.initialize", join, recorder.is_brief(timeout))
        by_platform[_SERVICE] = world
        with gaps.Guard("JAX's named barriers are not watched"):
            _follow_barriers(given["self"].client.__class__)
        return result

    @functools.wraps(shutdown)
    def _leave(state: Any) -> Any:
        while recorder.current and state.client and by_platform:
            recorder.current.leave(by_platform.popitem()[1])
        return shutdown(state)

    distributed.State.initialize, distributed.State.shutdown = _join, _leave


def adapt_backends(bridge: Any) -> None:
    init_backend, backends = bridge._init_backend, bridge.backends

    if list(inspect.signature(init_backend).parameters) != ["platform"]:
        raise TypeError("_init_backend has other parameters")

    @functools.wraps(init_backend)
    def _init_backend(platform: str) -> Any:
        start, service = functools.partial(init_backend, platform), by_platform.get(_SERVICE)
        if recorder.current and service and platform in _EXCHANGE_TOPOLOGIES and len(by_platform) == 1:
            call = Call("the search for devices", "rendezvous", detail=platform)
            backend = recorder.current.connect(service, "devices", None, call, start)
        else:
            backend = start()
        with recorder.guard:
            for line in call_sites.origin(sys._getframe())[0][:1]:
                hook.earlier_causes.setdefault(_TOO_LATE, ("{}:{}".format(*line), "started JAX's backend"))
            size = 1 + max((device.process_index for device in backend.devices()), default=0)
            if size > 1 and (book := recorder.begin()):
                world = book.claim("jax", backend.platform, size, backend.process_index())
                book.note("joined", number=world.number)
                by_platform[backend.platform] = world
        return backend

    @functools.wraps(backends)
    def _first_backends() -> Any:
        found, bridge.backends = backends(), backends
        with gaps.Guard("the world is not compared with the plan"):
            if AT_START.get("RANKRUN_RANK_RUNTIME") == "jax" and "proxy" not in found:
                backend = bridge.get_backend()
                accelerators = 0 if backend.platform == "cpu" else backend.local_device_count()
                job_size.compare("JAX", bridge.process_count(), accelerators)
        return found

    bridge._init_backend, bridge.backends = _init_backend, _first_backends


@functools.cache
def _follow_barriers(client: Any) -> None:
    wait = client.wait_at_barrier

    def _wait_at_barrier(self: Any, barrier_id: str, timeout_in_ms: int, process_ids: Any = None) -> Any:
        book, world = recorder.current, by_platform.get(_SERVICE)
        arrive = functools.partial(wait, self, barrier_id, timeout_in_ms, process_ids)
        if not (book and world):
            return arrive()
        call = Call("barrier", "barrier", detail=repr(barrier_id))
        step = book.arrive(world, f"barrier {barrier_id}", sorted(process_ids) if process_ids else None, call)
        return arrive() if timeout_in_ms < recorder.PROBING_MILLISECONDS else book.blocked(step, arrive)

    if "timeout_in_ms: int, process_ids" not in str(wait.__doc__):
        raise TypeError("wait_at_barrier has other parameters")
    client.wait_at_barrier = _wait_at_barrier
