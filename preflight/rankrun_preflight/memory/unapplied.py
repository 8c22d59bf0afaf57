"""Finds files that describe a job to the memory check, but whose settings the job itself never gets.

`--settings-from` configures nothing. accelerate's file reaches a job only through `accelerate launch`, as
environment variables, and DeepSpeed's reaches the HF Trainer only through its `--deepspeed`.
"""

import os
import shlex
from dataclasses import replace

from rankrun_preflight.findings import Finding
from rankrun_preflight.memory.reading import Reading, read_file, read_script
from rankrun_preflight.memory.request import MemoryRequest, ScriptContext
from rankrun_preflight.memory.settings import Settings

SETTINGS_NOT_APPLIED = "settings-not-applied"
_ENGINES = {"deepspeed": "DeepSpeed", "fsdp1": "FSDP", "fsdp2": "FSDP2", "megatron": "Megatron-LM"}
# The settings that a job's arguments cannot refine, so that another value means another job.
_EXACT = {"zero": "ZeRO-{}", "offload": "{} offload"}
_REFINABLE = {
    "tp": "tensor parallelism",
    "cp": "context parallelism",
    "precision": "{} precision",
    "grad_accum": "{} accumulation steps",
    "activation_checkpointing": "activation checkpointing",
    "compile": "compilation",
}
_WITHOUT_A_FILE = {**vars(Settings()), "precision": "fp32", "grad_accum": 1}


def without_unapplied_files(
    request: MemoryRequest, script: ScriptContext
) -> tuple[MemoryRequest, list[Finding]]:
    """Returns the request for the job as it will really run, and a warning for each file that is left out."""
    world_size, warnings = script.device_count or 1, []
    own = read_script(script.target, script.arguments, script.environ, world_size)
    for path in request.settings_files:
        described = read_file(path, world_size)
        if (fix := _how_to_apply(described.format, path, own, script)) and (lost := _lost(described, own)):
            name = os.path.basename(path)
            message = (
                f"the job runs without the settings in {name}: {', '.join(lost)}\n"
                "--settings-from describes a job to the memory check, and does not configure it. "
                "The check has left this file out."
            )
            fix += f" If the script makes these settings itself, add --skip {SETTINGS_NOT_APPLIED}."
            warnings.append(Finding(SETTINGS_NOT_APPLIED, "warning", message, fix))
            request = replace(
                request,
                settings_files=tuple(each for each in request.settings_files if each != path),
                notes=(*request.notes, f"{name} is left out, since the job does not get it"),
            )
    return request, warnings


def _how_to_apply(format: str, path: str, own: Reading, script: ScriptContext) -> str:
    """The advice for a file that only a launcher or an argument can apply. A script may open any other."""
    if format == "accelerate":
        return (
            f"put `rankrun wrap accelerate launch --config_file {shlex.quote(path)}` in front of the script, "
            "so that accelerate applies the file."
        )
    if format == "deepspeed" and own.preset == "hf-trainer" and "saves-memory" not in script.traits:
        return f"give the file to the Trainer too, with --deepspeed {shlex.quote(path)} after the script."
    return ""


def _lost(described: Reading, own: Reading) -> list[str]:
    """The settings of a file that the job lacks, in words."""
    wanted = {key: value for key, value in described.values.items() if value != _WITHOUT_A_FILE[key]}
    differing = {key: value for key, value in wanted.items() if value != own.values.get(key)}
    return [
        *([_ENGINES[differing["engine"]]] if "engine" in differing else []),
        *(text.format(wanted[key]) for key, text in _EXACT.items() if key in differing),
        *(text.format(wanted[key]) for key, text in _REFINABLE.items() if key in wanted.keys() - own.values),
    ]
