"""Files of settings: opening them safely, and telling whose they are."""

import os
import stat
from collections.abc import Set

from rankrun_preflight.userfiles import UnreadableFileError, parse_json, read_text

from . import signs
from .options import Options
from .result import ReadingError
from .yamlfile import parse_yaml

_TELLING_WORDS = (
    signs.TRAINER
    | signs.MAXTEXT
    | signs.VLLM
    | signs.DEEPSPEED
    | signs.ACCELERATE
    | {"model_name_or_path", "per_device_batch_size", "base_config"}
)


def load(path: str) -> Options:
    return parse(regular_text(path), path)


def load_if_telling(path: str) -> Options:
    """Most files in a script's arguments are none of our business: those are not parsed or complained of."""
    try:
        text = regular_text(path)
    except ReadingError:
        return Options()
    words = text.replace("-", "_")
    return parse(text, path) if any(word in words for word in _TELLING_WORDS) else Options()


def regular_text(path: str) -> str:
    """Opening a pipe could block, and reading it would take the script's input away."""
    try:
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            raise ReadingError(f"{path} is {'a folder' if stat.S_ISDIR(mode) else 'not a regular file'}")
        return read_text(path)
    except OSError as error:
        raise ReadingError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ReadingError(str(error)) from error


def parse(text: str, path: str) -> Options:
    document = _document(text, path)
    if document is None:
        raise ReadingError(f"{path} is empty")
    if not isinstance(document, dict):
        raise ReadingError(f"{path} does not hold names with values")
    return Options.of_document(document, os.path.basename(path), os.path.dirname(path))


def _document(text: str, path: str) -> object:
    is_json = path.lower().endswith(".json")
    if not is_json and not text.lstrip().startswith(("{", "//", "/*")):
        return parse_yaml(text, path)
    try:
        return parse_json(text, path)
    except UnreadableFileError as error:
        if path.lower().endswith((".yaml", ".yml")):
            return parse_yaml(text, path)
        raise ReadingError(str(error)) from error


def nested(options: Options, name: str) -> Options:
    """Settings that an option holds as a table, as JSON text, or as the name of a file."""
    value = options.text(name)
    if value is None:
        return options.section(name)
    if value.startswith("{"):
        return parse(value, options.origin(name))
    path = os.path.expanduser(value)
    for candidate in (path, os.path.join(options.folder(name), path)):
        if os.path.exists(candidate):
            return load(candidate)
    # What names no file may be anything, a secret too, so it is not repeated.
    raise ReadingError(f"the file named by {options.label(name)} is not there")


def format_of(names: Set[str]) -> str | None:
    """Whose settings these are, judged by names that no other framework has."""
    if names & signs.ACCELERATE:
        return "accelerate"
    if names & signs.DEEPSPEED:
        return "deepspeed"
    if names & signs.TRAINER:
        return "trainer"
    like_maxtext = len(names & signs.MAXTEXT_LIKE) > 1 and names & {"per_device_batch_size", "base_config"}
    if names & signs.MAXTEXT or like_maxtext:
        return "maxtext"
    if names & signs.VLLM:
        return "vllm"
    return "trainer" if "model_name_or_path" in names else None
