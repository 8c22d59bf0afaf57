"""An accelerate config, as a file or as the variables that `accelerate launch` makes of it."""

from collections.abc import Mapping

from .deepspeed import OFFLOAD_DEVICES, STAGES, read_deepspeed_option, take_offload
from .fsdp import read_fsdp, read_mesh
from .options import Options
from .reader import Reader
from .result import Reading, merged

_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "fp16-mixed", "fp8": "bf16-mixed", "no": None, "false": None}
_UNSHARDED = ("no", "false", "xla", "tpu")
# Each prefix of variables, and the start of the same names in a file.
_SECTIONS = {
    "ACCELERATE_": "",
    "ACCELERATE_DEEPSPEED_": "deepspeed_config.",
    "FSDP_": "fsdp_config.",
    "MEGATRON_LM_": "megatron_lm_config.",
    "PARALLELISM_CONFIG_": "parallelism_config.",
}


def read_accelerate_variables(environ: Mapping[str, str], world_size: int) -> Reading:
    if Reader(Options.of_variables(environ, "ACCELERATE_")).switched_off("use_parallelism_config"):
        environ = {name: text for name, text in environ.items() if not name.startswith("PARALLELISM_CONFIG_")}
    sections = [
        Options.of_variables(environ, prefix).with_prefix(section) for prefix, section in _SECTIONS.items()
    ]
    return read_accelerate(Options().over(*sections), world_size)


def read_accelerate(config: Options, world_size: int) -> Reading:
    reader = Reader(config)
    reader.take_count("world_size", "num_processes")
    if world_size == 1:
        world_size = reader.values.get("world_size", 1)
    reader.take_choice("precision", _PRECISIONS, "mixed_precision")
    if reader.word("mixed_precision") == "fp8":
        reader.note_on("mixed_precision", "is fp8, which is counted as bf16")
    reader.take_count("grad_accum", "gradient_accumulation_steps")
    backend = ("dynamo_config.dynamo_backend", "dynamo_config.backend", "dynamo_backend")
    if config.has(*backend) and not reader.switched_off(*backend):
        reader.set("compile", True, *backend)
    engine = _read_engine(reader, world_size)
    return merged(read_mesh(config.section("parallelism_config")), engine, reader.reading())


def _read_engine(reader: Reader, world_size: int) -> Reading:
    """A section counts only when its engine is switched on."""
    config = reader.options
    for engine in ("deepspeed", "fsdp", "megatron_lm"):
        switch = "distributed_type" if reader.word("distributed_type") == engine else f"use_{engine}"
        if switch == "distributed_type" or reader.flag(switch):
            section = Options({"enabled": config.entries[switch]}).over(config.section(f"{engine}_config"))
            if engine == "fsdp":
                return read_fsdp(section, 1, world_size, _host_size(reader))
            return _read_deepspeed(section, world_size) if engine == "deepspeed" else _read_megatron(section)
    kind = reader.word("distributed_type")
    if kind is None and config.has("compute_environment", "num_processes"):
        reader.notes.append("accelerate's config has no distributed_type, so nothing is taken to be sharded")
    elif kind and kind not in _UNSHARDED and not kind.startswith("multi_"):
        reader.note_on("distributed_type", "has a value that is not modelled")
    return Reading()


def _host_size(reader: Reader) -> int | None:
    processes, hosts = reader.count("num_processes"), reader.count("num_machines")
    return processes // hosts if processes and hosts and processes % hosts == 0 else None


def _read_deepspeed(section: Options, world_size: int) -> Reading:
    reader = Reader(section.without_prefix("deepspeed_"))
    reader.set("engine", "deepspeed", "enabled")
    in_file = Reading()
    if reader.word("config_file") not in (None, "none"):
        in_file = read_deepspeed_option(reader.options, "config_file", world_size)
    elif not section.has("zero_stage"):
        reader.set("zero", 2, "enabled")  # accelerate's default, where DeepSpeed's own is 0
    reader.take_choice("zero", STAGES, "zero_stage")
    reader.take_count("grad_accum", "gradient_accumulation_steps")
    names = ("offload_optimizer_device", "offload_param_device")
    optimizer, weights = (reader.choice(OFFLOAD_DEVICES, name) for name in names)
    stage = in_file.values.get("zero", reader.values.get("zero", 3))
    take_offload(reader, stage, optimizer, weights, *names)
    return merged(in_file, reader.reading())


def _read_megatron(section: Options) -> Reading:
    reader = Reader(section.without_prefix("megatron_lm_"))
    reader.set("engine", "megatron", "enabled")
    reader.take_count("tp", "tp_degree")
    reader.take_count("pp", "pp_degree")
    reader.take_count("cp", "context_parallel_size")
    reader.take_count("ep", "expert_model_parallel_size")
    reader.take_count("grad_accum", "num_micro_batches")
    reader.take_flag("sequence_parallel", True, False, "sequence_parallelism")
    reader.take_flag("zero", 1, 0, "use_distributed_optimizer")
    reader.take_flag("offload", "optimizer", None, "optimizer_cpu_offload")
    if reader.word("recompute_granularity") == "full":
        reader.set("activation_checkpointing", "full", "recompute_granularity")
    elif reader.flag("recompute_activations"):
        reader.note_on("recompute_activations", "recomputes only attention, as flash attention does anyway")
    return reader.reading()
