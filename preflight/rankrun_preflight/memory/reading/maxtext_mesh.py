"""MaxText's device mesh and batch, as degrees of parallelism and the micro-batch of one replica."""

import math
import re

from rankrun_preflight.memory.settings import MAX_COUNT

from .reader import Reader

_AXIS = re.compile(r"(ici|dcn)_(\w+)_parallelism")
_ROLES = {
    **dict.fromkeys(("data", "diloco"), "data"),
    **dict.fromkeys(("fsdp", "fsdp_transpose"), "fsdp"),
    **dict.fromkeys(("tensor", "tensor_transpose", "tensor_sequence", "autoregressive"), "tp"),
    **dict.fromkeys(("context", "context_usp_ulysses", "context_autoregressive", "sequence"), "cp"),
    "pipeline": "pp",
    "expert": "ep",
}
_REST = -1
_DEFAULTS = {"ici_fsdp_parallelism": _REST, "dcn_data_parallelism": _REST}


def take_mesh(reader: Reader, world_size: int, layers: int | None) -> None:
    axes = _axes(reader, world_size)
    if axes is None:
        return
    names = {role: [name for name in axes if _role(name) == role] for role in _ROLES.values()}
    degrees = {role: math.prod(axes[name] for name in group) for role, group in names.items()}
    for role in ("tp", "pp", "cp", "ep"):
        if degrees[role] > 1:
            reader.set(role, degrees[role], *(name for name in names[role] if axes[name] > 1))
    # Weights are sharded over the context and expert axes too.
    shards = degrees["fsdp"] * degrees["cp"] * degrees["ep"]
    sharding = [name for role in ("fsdp", "cp", "ep") for name in names[role] if axes[name] > 1]
    if shards > 1 and reader.options.has(*sharding):
        reader.set("zero", 3, *sharding)
        if degrees["data"] > 1:
            reader.set("shard_size", shards, *sharding)
        reader.note_unmodelled("shard_optimizer_over_data")
    elif shards == 1 and reader.flag("shard_optimizer_over_data"):
        reader.set("zero", 1, "shard_optimizer_over_data")
    elif shards == 1 and reader.count("ici_fsdp_parallelism"):
        reader.set("zero", 0, "ici_fsdp_parallelism")
    _take_batch(reader, degrees["tp"] * degrees["cp"] * degrees["pp"], degrees["pp"], layers)


def _role(name: str) -> str | None:
    match = _AXIS.fullmatch(name)
    return _ROLES.get(match[2]) if match else None


def _axes(reader: Reader, world_size: int) -> dict[str, int] | None:
    """Each axis's size. One within a slice (ici) and one across slices (dcn) may be -1, for the rest."""
    given = {name: reader.count(name, least=_REST) for name in reader.options.names if _role(name)}
    axes = {**_DEFAULTS, **{name: size for name, size in given.items() if size}}
    within, across = ([n for n in axes if n.startswith(kind) and axes[n] == _REST] for kind in ("ici", "dcn"))
    if len(within) > 1 or len(across) > 1:
        reader.notes.append("MaxText's mesh has several axes of -1, so it and the batch are not read")
        return None
    axes.update(dict.fromkeys(within + across, 1))
    slices = reader.count("num_slices") or reader.count("compile_topology_num_slices")
    if across and slices:
        axes[across[0]] = max(slices // math.prod(axes[name] for name in axes if name.startswith("dcn")), 1)
    fixed = math.prod(axes.values())
    if world_size == 1 and 1 < fixed < MAX_COUNT:  # no size was given, and the mesh needs at least this
        reader.set("world_size", fixed, *(name for name in axes if axes[name] > 1), "num_slices")
        reader.origins["world_size"] = reader.origins["world_size"] or "the mesh"
        return axes
    if world_size % fixed or (world_size > fixed and not within + across):
        reader.notes.append(
            f"MaxText's mesh does not fit {world_size} devices, so it and the batch are not read"
        )
        return None
    if world_size > fixed:
        axes[(within + across)[0]] *= world_size // fixed
        if within and across and not slices:
            reader.notes.append("the job is taken to have no more slices than its mesh names; see num_slices")
    return axes


def _take_batch(reader: Reader, replica_size: int, stages: int, layers: int | None) -> None:
    """The batch is given for a device, so a replica has as many times that as it has devices."""
    pieces = 1
    if stages > 1:
        delayed = reader.flag("pipeline_delay_activation_forwarding")
        pieces = reader.count("num_pipeline_microbatches") or stages * (2 if delayed else 1)
        steps = reader.values.get("grad_accum", 1)
        pipeline = ("ici_pipeline_parallelism", "dcn_pipeline_parallelism")
        reader.set("grad_accum", pieces * steps, "num_pipeline_microbatches", *pipeline)
        in_a_round = stages * (reader.count("num_layers_per_pipeline_stage") or 1)
        repeats = reader.count("num_pipeline_repeats") or (layers or 0) // in_a_round
        reader.set("virtual_stages", repeats or None, "num_pipeline_repeats", *pipeline)
    name = "per_device_batch_size"
    batch = reader.number(name)
    if batch is None:
        return
    if not 0 < batch < MAX_COUNT:
        reader.note_on(name, "is not a usable batch size")
        return
    sequences = round(batch * replica_size / pieces, 3)  # a third is typed as 0.3333
    reader.set("micro_batch", max(math.ceil(sequences), 1), name)
    if sequences % 1 or not sequences:
        reader.note_on(name, "is rounded up to whole sequences")
