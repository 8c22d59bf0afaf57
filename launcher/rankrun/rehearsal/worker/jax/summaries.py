"""What the rehearsal needs from a compiled program. One rank compiles it, and the others read the result."""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.jax.compilers import Request

_SIZES = ("argument", "output", "temp", "alias")


class Summary(NamedTuple):
    """Shardings are serialized, in hex. `refusal` is the TPU compiler's out-of-memory error."""

    input_shardings: list[str]
    output_shardings: list[str]
    collectives: str  # those lines of the HLO
    sizes: dict[str, int]
    refusal: str = ""


def summary_of(request: Request, compile_it: Callable[[], Any]) -> Summary:
    if journal.role.world_size == 1:
        return _summarise(request, compile_it)
    path = os.path.join(journal.role.folder, f"{_fingerprint(request)}.program")
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT), "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if text := file.read():
            return Summary(*json.loads(text))
        summary = _summarise(request, compile_it)
        file.write(json.dumps(summary))
        return summary


def _fingerprint(request: Request) -> str:
    text = request.module.operation.get_asm(enable_debug_info=False, large_elements_limit=1024)
    places = [device.id for device in request.devices] if len(request.devices) > 1 else []
    facts = places, request.open_inputs, request.open_outputs, request.options, request.is_for_tpu
    return hashlib.sha256(f"{facts}{text}".encode()).hexdigest()


def _summarise(request: Request, compile_it: Callable[[], Any]) -> Summary:
    try:
        executable = compile_it()
    except RuntimeError as error:
        if request.is_for_tpu and "RESOURCE_EXHAUSTED" in str(error):
            return Summary([], [], "", {}, str(error))
        raise
    stats = executable.get_compiled_memory_stats()
    sizes = {name: getattr(stats, f"{name}_size_in_bytes") for name in _SIZES}
    if len(request.devices) == 1:
        return Summary([], [], "", sizes)
    lines = (line for module in executable.hlo_modules() for line in module.to_string().splitlines())
    collectives = [line for line in lines if "replica_groups=" in line or "source_target_pairs=" in line]
    inputs, outputs = (
        [sharding.SerializeToString().hex() for sharding in shardings or ()]
        for shardings in (executable.get_parameter_shardings(), executable.get_output_shardings())
    )
    return Summary(inputs, outputs, "\n".join(collectives), sizes)
