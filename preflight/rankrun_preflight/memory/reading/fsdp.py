"""FSDP and its device mesh, as the Trainer and accelerate both describe them."""

from .options import Options
from .reader import Reader
from .result import Reading

# The stage of ZeRO, and whether it shards within a host only. Old configs give a strategy by its number.
STRATEGIES = {
    **dict.fromkeys(("full_shard", "1", "true"), (3, False)),
    **dict.fromkeys(("shard_grad_op", "2", "false"), (2, False)),
    **dict.fromkeys(("no_shard", "3"), (0, False)),
    **dict.fromkeys(("hybrid_shard", "4"), (3, True)),
    **dict.fromkeys(("hybrid_shard_zero2", "5"), (2, True)),
}
_VERSIONS = {"1": 1, "2": 2}
# `accelerate launch` sets both, and each version heeds its own first.
_STRATEGY_NAMES = {
    1: ("sharding_strategy", "reshard_after_forward"),
    2: ("reshard_after_forward", "sharding_strategy"),
}
_USUAL_HOST = 8


def read_fsdp(config: Options, version: int, world_size: int, host_size: int | None = None) -> Reading:
    """`config` has "enabled" for whatever turned FSDP on; `version` holds where it gives none."""
    reader = Reader(config.without_prefix("fsdp_"))
    version = reader.choice(_VERSIONS, "version") or version
    if not reader.flag("xla"):  # torch_xla has an FSDP of its own
        reader.set("engine", f"fsdp{version}", "version", "enabled")
    names = _STRATEGY_NAMES[version]
    stage, hybrid = reader.choice(STRATEGIES, *names) or (3, False)
    reader.set("zero", stage, *names, "enabled")
    if hybrid and host_size:
        reader.set("shard_size", host_size, *names)
    elif hybrid and world_size % _USUAL_HOST == 0:
        reader.set("shard_size", _USUAL_HOST, *names)
        reader.note_on(names, f"shards within a host, which is taken to have {_USUAL_HOST} devices")
    elif hybrid:
        reader.note_on(names, "shards within a host, and the job is taken to have one")
    reader.take_flag("offload", "weights", None, "offload_params", "cpu_offload")
    for name in ("activation_checkpointing", "xla_fsdp_grad_ckpt"):
        reader.take_flag("activation_checkpointing", "full", None, name)
    reader.take_flag("activation_checkpointing", "offload", None, "activation_checkpointing_offload")
    if reader.word("auto_wrap_policy") == "no_wrap":
        reader.note_on("auto_wrap_policy", "gathers the whole model at once, which is not modelled")
    return reader.reading()


def read_mesh(config: Options) -> Reading:
    """accelerate's `parallelism_config`."""
    reader = Reader(config.without_prefix("parallelism_config_"))
    reader.take_count("tp", "tp_size")
    if reader.values.get("tp", 1) > 1:
        reader.set("sequence_parallel", False, "tp_size")
    reader.take_count("cp", "sp_size" if (reader.count("sp_size") or 1) > 1 else "cp_size")
    if (reader.count("dp_replicate_size") or 1) > 1 and (shards := reader.count("dp_shard_size")):
        reader.set("shard_size", shards * (reader.count("cp_size") or 1), "dp_shard_size")
    return reader.reading()
