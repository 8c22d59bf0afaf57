"""The script's settings by name, from its arguments and the YAML files that they name."""

import os
import re
from collections.abc import Sequence

from rankrun_preflight.commandline import grouped
from rankrun_preflight.textfile import UnreadableFileError, read_text

# Only plain values at the top level, which is all that MaxText's settings need.
_YAML_SETTING = re.compile(r"""^([A-Za-z_][\w.-]*):[^\S\n]+(?:"(.*?)"|'(.*?)'|([^\s#]+))""", re.MULTILINE)
_MAX_BASE_CONFIGS = 8


def setting_name(written: str) -> str:
    return written.lstrip("-+").replace("-", "_")


def named_arguments(words: Sequence[str]) -> list[tuple[str, str]]:
    """A switch is "true"; a bare word has no name."""
    return [(name, " ".join(values) if values else "true") for name, values in grouped(words)]


def settings(words: Sequence[str]) -> dict[str, str]:
    """Arguments override files, as in MaxText, and a later argument an earlier one."""
    pairs = named_arguments(words)
    found: dict[str, str] = {}
    for _, value in pairs:
        if value.lower().endswith((".yml", ".yaml")):
            found |= _read_config(value, _MAX_BASE_CONFIGS)
    return found | {setting_name(name): value for name, value in pairs if name}


def _read_config(path: str, depth: int) -> dict[str, str]:
    # Reading a pipe would take its content from the script.
    if not depth or not os.path.isfile(path):
        return {}
    try:
        text = read_text(path)
    except UnreadableFileError:
        return {}
    own = {setting_name(name): "".join(value) for name, *value in _YAML_SETTING.findall(text)}
    if base := own.get("base_config"):
        return _read_config(os.path.join(os.path.dirname(path), base), depth - 1) | own
    return own
