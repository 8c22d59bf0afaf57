"""From a question, and what the job's script and files say, to the answer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .budget import Budget, assess
from .description import Description
from .device import Device, device_found, device_named
from .doubts import doubt_about
from .layout import LayoutError
from .models import Model, ModelError, read_model
from .models.config import Config
from .models.single_model import read_single_model
from .question import NO_DEVICE, NO_MODEL, Question, Script, UnanswerableError
from .reading import Reading, merged


def answer(question: Question, script: Script, reading: Reading, ranks_on_host: int) -> Budget:
    """Raises UnanswerableError, or LayoutError if what the user stated describes no possible job."""
    job = _described(question, script, reading, ranks_on_host)
    # At a launch the script may pad its heads, unless it is said to use a framework that does not.
    pads_heads = script.cores is not None and not question.preset
    try:
        return assess(job, pads_heads)
    except LayoutError as error:
        if "model" not in job.guessed:
            assess(replace(job, guessed={}), pads_heads)
        raise UnanswerableError(f"as read from the script, {error}") from error


def _described(question: Question, script: Script, reading: Reading, ranks_on_host: int) -> Description:
    if "loads-to-device" in script.traits:
        reading = merged(reading, Reading({"loading": "transformers"}, {"loading": "the script"}))
    guessed: dict[str, Any] = {**reading.values, **({"preset": reading.preset} if reading.preset else {})}
    if (model := question.model) is None:
        model = _guessed_model(question, reading, offline=script.cores is not None)
        guessed["model"] = model.file
    device = question.device or _found_device(script, ranks_on_host)
    given: Mapping[str, Any] = question.given
    # vLLM starts workers of its own, so a launch's ranks say nothing of its cores.
    if script.cores and "vllm" not in (question.preset, reading.preset):
        given = {"world_size": script.cores, **given}
    doubt = doubt_about(question, script, reading)
    return Description(model, device, given, question.preset, guessed, reading.origins, reading.notes, doubt)


def _found_device(script: Script, ranks_on_host: int) -> Device:
    # A torch job may set this only to keep JAX off its GPU.
    if script.drives_many and script.environ.get("JAX_PLATFORMS") == "cpu":
        return device_named("cpu", ranks_on_host)
    if (device := device_found(script.environ, ranks_on_host)) is None:
        raise UnanswerableError(NO_DEVICE)
    return device


def _guessed_model(question: Question, reading: Reading, offline: bool) -> Model:
    origin = reading.origins.get("model", "the script")
    if question.no_model != NO_MODEL:
        raise UnanswerableError(question.no_model)
    try:
        if reading.model_config:
            return read_single_model(Config(origin, reading.model_config), folder="")
        return read_model(reading.model or "", offline)
    except ModelError as error:
        raise UnanswerableError(f"the model in {origin} is not at hand; {NO_MODEL}") from error
