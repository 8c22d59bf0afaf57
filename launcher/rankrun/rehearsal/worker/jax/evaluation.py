"""Really runs the small programs, so that keys, counters and checks have their values."""

from collections.abc import Sequence

import numpy

from rankrun.rehearsal.worker.jax import compilers
from rankrun.rehearsal.worker.jax.arrays import Contents, stand_in
from rankrun.rehearsal.worker.jax.executables import Executable
from rankrun.rehearsal.worker.jax.internals import core, really_put, shardings
from rankrun.rehearsal.worker.jax.slots import Slot
from rankrun.rehearsal.worker.jax.traits import Traits

_MOST_STAND_INS = 1024


def is_worthwhile(traits: Traits, inputs: Sequence[Contents]) -> bool:
    if traits.is_step or traits.has_kernels or traits.calls_back or not traits.is_small:
        return False
    if not (traits.has_imaginary_constants or any(each.is_imaginary for each in inputs)):
        return True
    # A little arithmetic is done on stand-ins, so that a loss is finite. A loop might not end on them.
    return (
        traits.most_elements <= _MOST_STAND_INS and not traits.is_a_model and "while" not in traits.primitives
    )


def evaluate(
    executable: Executable, inputs: Sequence[Contents], takes: Sequence[Slot], gives: Sequence[Slot]
) -> list[Contents]:
    devices, cpus = executable.request.devices, compilers.cpus_for(executable.request)
    buffers = []
    for contents, (aval, sharding) in zip(inputs, takes, strict=True):
        value = stand_in(aval.shape, aval.dtype) if contents.value is None else contents.value
        value = numpy.zeros(aval.shape, bool) if value.dtype.kind == "V" and not value.itemsize else value
        places = sharding.devices_indices_map(aval.shape)
        shards = [numpy.array(value[places[device]], aval.dtype) for device in devices]
        on_cpus = shardings.GSPMDSharding(cpus, sharding._to_xla_hlo_sharding(aval.ndim))
        buffers.append(really_put(core.ShapedArray(aval.shape, aval.dtype), on_cpus, shards, cpus, True))
    results = executable.real.execute_sharded(buffers).disassemble_into_single_device_arrays()
    is_imaginary = executable.traits.has_imaginary_constants or any(each.is_imaginary for each in inputs)
    is_partial = any(each.is_partial for each in inputs)
    outputs = []
    for shards, (aval, sharding) in zip(results, gives, strict=True):
        whole, places = numpy.empty(aval.shape, aval.dtype), sharding.devices_indices_map(aval.shape)
        for device, shard in zip(devices, shards, strict=True):
            whole[places[device]] = shard._single_device_array_to_np_array_did_copy()[0]
        outputs.append(Contents(whole, is_imaginary, is_partial and not sharding.is_fully_replicated))
    return outputs
