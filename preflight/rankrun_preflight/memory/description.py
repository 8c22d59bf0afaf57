"""What is known of a job, from whom, and how the gaps are filled."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from math import gcd, lcm
from typing import Any

from rankrun_preflight.memory.device import Device
from rankrun_preflight.memory.estimates.setup import Setup
from rankrun_preflight.memory.layout import option
from rankrun_preflight.memory.models.model import Model
from rankrun_preflight.memory.presets import PLAIN, PRESETS, USUAL_ON, Preset
from rankrun_preflight.memory.settings import Settings

# The value that needs least, which a refusal assumes of each of these unless the user has stated another.
# The rest, such as ZeRO, LoRA and the optimizer, make a different job, and have to be said.
_FAVOURABLE: dict[str, Any] = {
    "virtual_stages": 1,
    "sequence_parallel": True,
    "engine": "auto",
    "shard_size": 0,
    "micro_batch": 1,
    "seq_len": 1,
    "grad_accum": 1,
    "precision": "bf16",
    "gradient_precision": "16-bit",
    "optimizer_step": "fused",
    "activation_checkpointing": "offload",
    "attention": "flash",
    "loss": "fused",
    "compile": True,
    "loading": "sharded",
    "kv_cache": "fp8",
    "prefill_tokens": 1,
    "max_sequences": 1,
    "sampler": "greedy",
    "memory_fraction": 1.0,
}
_USUAL_LORA_RANK = 16
_JAX_GPU_FRACTION = 0.75


@dataclass(frozen=True)
class Description:
    """`given` and `preset` are the user's word. All that is `guessed` can warn, but not refuse."""

    model: Model
    device: Device
    given: Mapping[str, Any]
    preset: str = ""
    guessed: Mapping[str, Any] = field(default_factory=dict)  # settings, and "preset" and "model"
    origins: Mapping[str, str] = field(default_factory=dict)  # of the guesses
    notes: tuple[str, ...] = ()  # what was seen and could not be read
    doubt: str = ""  # why the job may be lighter than described

    def changed(self, **options: Any) -> "Description":
        return replace(self, given={**self.given, **options})

    @property
    def read_from(self) -> dict[str, str]:
        """The origins of the guesses that the user has not overruled."""
        stated = {*self.given, *(["preset"] if self.preset else [])}
        return {
            key: place for key, place in self.origins.items() if key in self.guessed and key not in stated
        }

    @cached_property
    def framework(self) -> Preset:
        usual = USUAL_ON.get(self.device.kind, PLAIN)
        if not (name := self.preset or self.guessed.get("preset")):
            return usual
        return PRESETS[name] if PRESETS[name].compiler else replace(PRESETS[name], compiler=usual.compiler)

    @cached_property
    def usual(self) -> Setup:
        settings, model = Settings(**self._filled), self.model
        packed = 0.0
        if model.shape and model.stored_bytes and settings.quantization == model.quantization != "none":
            layers = model.shape.layer_parameters
            packed = max(0, model.stored_bytes - 2 * (model.parameters - layers)) / layers
        return Setup(settings, self.framework, self.device.kind, packed)

    @cached_property
    def favourable(self) -> Setup:
        unsettled = self.framework.unsettled if self.preset else _FAVOURABLE
        stated = {key for key in self.framework.defaults if key not in unsettled and key not in self.guessed}
        values = self._filled | {key: value for key, value in _FAVOURABLE.items() if key not in stated}
        if self._filled.get("optimizer_step") == "in-backward":
            values["optimizer_step"] = "in-backward"
        if self.model.is_pipeline and values["workload"] == "inference":
            values["offload"] = "components"
        if self.model.quantization != "none":  # only adapters can be trained on it as it is
            values |= {"quantization": self.model.quantization, "lora_rank": 1}
        values |= {key: self._filled[key] for key in self.given}
        if values["activation_checkpointing"] == "selective":  # every framework has several such policies
            values["activation_checkpointing"] = "full"
        ranks, shape = values["world_size"] // (values.get("tp", 1) * values.get("pp", 1)), self.model.shape
        if "ep" not in self.given and (shape is None or shape.experts):
            values["ep"] = gcd(ranks, shape.experts.count) if shape and shape.experts else max(1, ranks)
        as_stored = values.get("quantization") == self.model.quantization
        packed = self.model.quantization_bits / 8 * as_stored
        return Setup(Settings(**values), self.framework, self.device.kind, packed)

    @cached_property
    def _filled(self) -> dict[str, Any]:
        guessed = {key: value for key, value in self.guessed.items() if key not in ("preset", "model")}
        values = {**self.framework.defaults, **guessed, **self.given}
        if self.device.kind == "cpu":  # there is no other memory to offload to
            values["offload"] = "none"
        return {**self._from_model_and_device(values), **values}

    def _from_model_and_device(self, known: Mapping[str, Any]) -> dict[str, Any]:
        model, shape = self.model, self.model.shape
        tp, pp, cp, ep = (known.get(degree, 1) for degree in ("tp", "pp", "cp", "ep"))
        cores = self.device.cores
        values: dict[str, Any] = {
            "world_size": cores if cores and cores % (tp * pp * cp) == 0 else pp * lcm(tp * cp, ep),
            "workload": "inference" if model.is_pipeline else "training",
            "seq_len": min(Settings.seq_len, (shape and shape.learned_positions) or Settings.seq_len),
            "precision": "fp32" if model.dtype == "float32" else Settings.precision,
        }
        if known.get("workload", values["workload"]) == "inference":
            values |= {"precision": "bf16", "quantization": model.quantization}
            if self.device.kind == "neuron":  # its prefill is compiled for one sequence at a time
                values["prefill_tokens"] = known.get("seq_len", values["seq_len"])
            if self.framework.name == "vllm" and model.context_length:
                values["seq_len"] = model.context_length
        elif known.get("quantization", model.quantization).startswith("int") or known.get("lora_rank"):
            values |= {"quantization": model.quantization, "lora_rank": _USUAL_LORA_RANK}
        if known.get("engine", "").startswith("fsdp") or known.get("shard_size"):
            values["zero"] = 3
        if self.framework.compiler == "xla" and self.device.kind == "gpu":
            values["memory_fraction"] = _JAX_GPU_FRACTION
        return values


# Every setting that an answer rests on, and who said it.

GLUE = "\N{NO-BREAK SPACE}"  # keeps an option on the same line as its value
_ALWAYS = ("world_size", "micro_batch", "seq_len", "precision", "attention")
_IN_TRAINING = ("optimizer", "optimizer_step", "activation_checkpointing", "loss")
# These change nothing where only weights can be counted.
_NEED_LAYERS = {"micro_batch", "seq_len", "attention", "activation_checkpointing", "loss", "optimizer_step"}


def assumptions(job: Description) -> list[str]:
    usual, favourable = _relevant(job), asdict(job.favourable.settings)
    groups: dict[str, dict[str, Any]] = {"Given": {}}
    for name, value in {**usual, **job.given}.items():
        groups.setdefault(_source(name, job), {})[name] = value
    kv_cache = ["kv_cache"] if job.model.shape and not job.usual.trains else []
    groups['Assumed for "at least"'] = {
        field: favourable[field]
        for field in dict.fromkeys([*usual, "ep", "lora_rank", *kv_cache])
        if favourable[field] != getattr(job.usual.settings, field)
    }
    return [f"{title}: {as_options(values)}" for title, values in groups.items() if values]


def as_options(values: Mapping[str, Any]) -> str:
    return " ".join(
        option(field) if field == "compile" and value else f"{option(field)}{GLUE}{_typed(value)}"
        for field, value in values.items()
    )


def _relevant(job: Description) -> dict[str, Any]:
    """The settings that bear on this job: the main ones, and any other that is not at its default."""
    setup, shape = job.usual, job.model.shape
    values = asdict(setup.settings)
    fields = {*_ALWAYS, *(field for field, value in values.items() if value != getattr(Settings, field))}
    if setup.trains:
        fields |= {"zero", *_IN_TRAINING}
    else:
        fields -= {"engine", "gradient_precision", *_IN_TRAINING}
    if setup.trains and setup.settings.pp > 1:
        fields.add("grad_accum")
        values["grad_accum"] = setup.micro_batches
    if setup.adapts:
        fields.add("lora_targets")
    if setup.settings.tp > 1:
        fields.add("sequence_parallel")
    else:
        fields.discard("sequence_parallel")
    if setup.framework.compiler:
        fields -= {"optimizer_step", "engine"}
    if shape is None:
        fields -= _NEED_LAYERS
    elif shape.experts:
        fields.add("ep")
    return {field: value for field, value in values.items() if field in fields}


def _source(field: str, job: Description) -> str:
    if field in job.given:
        return "Given"
    if field in job.guessed:
        origin = job.origins.get(field, "")
        is_argument = origin.startswith("-") or not origin
        return "Read from the script's arguments" if is_argument else f"Read from {origin}"
    if job.framework.name and field in job.framework.defaults:
        return f"Default of {job.framework.name}"
    return "Assumed"


def _typed(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return ",".join(value) if isinstance(value, tuple) else str(value)
