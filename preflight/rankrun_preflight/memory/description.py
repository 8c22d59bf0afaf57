"""What is known of a job, from whom, and how the gaps are filled."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import gcd, lcm
from typing import Any

from .device import Device
from .estimates.setup import Setup
from .frameworks import PLAIN, PRESETS, USUAL_ON, Framework
from .job import Settings
from .models.model import Model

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
    def framework(self) -> Framework:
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
