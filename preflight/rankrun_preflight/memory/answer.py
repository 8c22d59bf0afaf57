"""From a question, and what the job's script and files say, to the answer."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rankrun_preflight.memory.budget import Budget, assess
from rankrun_preflight.memory.description import Description
from rankrun_preflight.memory.device import Device, device_found, device_named
from rankrun_preflight.memory.layout import LayoutError
from rankrun_preflight.memory.models import Model, ModelError, read_model
from rankrun_preflight.memory.models.config import Config
from rankrun_preflight.memory.models.single_model import read_single_model
from rankrun_preflight.memory.reading import Reading, merged
from rankrun_preflight.memory.request import NO_DEVICE, NO_MODEL, Request, Script, UnanswerableError

# Signs that a job is lighter than it was described, which turn a refusal into a warning.

_SAVING = re.compile(r"lora|peft|deepspeed|fsdp|zero|offload|quant|[48].?bit|freeze", re.IGNORECASE)


def doubt_about(request: Request, script: Script, reading: Reading) -> str:
    """A clause that says what the script may do and which option settles it; empty if there is no doubt."""
    given, traits = request.given, script.traits
    options = [word.partition("=")[0] for word in script.arguments if word.startswith("-") or "=" in word]
    serves = given.get("workload") == "inference" or request.preset == "vllm"
    if "saves-memory" in traits or reading.notes or any(map(_SAVING.search, options)):
        settles = "quantization" if serves else "zero"
        if settles not in given:
            return f"the script may shard, freeze or quantise weights; give --{settles} to be sure"
    may_spread = traits & {"loads-to-device", "serves"} or (script.target and request.preset == "vllm")
    if may_spread and not given.keys() & {"world_size", "tp", "zero"}:
        return "one process may spread the model over several devices; give --world-size to be sure"
    # JAX and SPMD shard by annotation, which leaves no sign that could be relied on.
    if script.drives_many and not (request.preset or given.keys() & {"world_size", "zero"}):
        return "the script may shard its weights; give --zero to be sure"
    evaluates = "--do_eval" in options and "--do_train" not in options
    if ("serves" in traits or evaluates) and not (serves or given.keys() & {"workload", "zero"}):
        return "the script may not train; give --workload to be sure"
    return ""


def answer(request: Request, script: Script, reading: Reading, ranks_on_host: int) -> Budget:
    """Raises UnanswerableError, or LayoutError if what the user stated describes no possible job."""
    job = _described(request, script, reading, ranks_on_host)
    # At a launch the script may pad its heads, unless it is said to use a framework that does not.
    pads_heads = script.cores is not None and not request.preset
    try:
        return assess(job, pads_heads)
    except LayoutError as error:
        if "model" not in job.guessed:
            assess(replace(job, guessed={}), pads_heads)
        raise UnanswerableError(f"as read from the script, {error}") from error


def _described(request: Request, script: Script, reading: Reading, ranks_on_host: int) -> Description:
    if "loads-to-device" in script.traits:
        reading = merged(reading, Reading({"loading": "transformers"}, {"loading": "the script"}))
    guessed: dict[str, Any] = {**reading.values, **({"preset": reading.preset} if reading.preset else {})}
    if (model := request.model) is None:
        model = _guessed_model(request, reading, offline=script.cores is not None)
        guessed["model"] = model.file
    device = request.device or _found_device(script, ranks_on_host)
    given: Mapping[str, Any] = request.given
    # vLLM starts workers of its own, so a launch's ranks say nothing of its cores.
    if script.cores and "vllm" not in (request.preset, reading.preset):
        given = {"world_size": script.cores, **given}
    doubt = doubt_about(request, script, reading)
    return Description(model, device, given, request.preset, guessed, reading.origins, reading.notes, doubt)


def _found_device(script: Script, ranks_on_host: int) -> Device:
    # A torch job may set this only to keep JAX off its GPU.
    if script.drives_many and script.environ.get("JAX_PLATFORMS") == "cpu":
        return device_named("cpu", ranks_on_host)
    if (device := device_found(script.environ, ranks_on_host)) is None:
        raise UnanswerableError(NO_DEVICE)
    return device


def _guessed_model(request: Request, reading: Reading, offline: bool) -> Model:
    origin = reading.origins.get("model", "the script")
    if request.no_model != NO_MODEL:
        raise UnanswerableError(request.no_model)
    try:
        if reading.model_config:
            return read_single_model(Config(origin, reading.model_config), folder="")
        return read_model(reading.model or "", offline)
    except ModelError as error:
        raise UnanswerableError(f"the model in {origin} is not at hand; {NO_MODEL}") from error
