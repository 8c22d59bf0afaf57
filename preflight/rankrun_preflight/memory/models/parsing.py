"""A config's text, as people save it, to its values."""

from rankrun_preflight.userfiles import UnreadableFileError, parse_json, read_text

from .config import Config
from .errors import ModelError

MAX_FILE_BYTES = 8 << 20  # label maps and lists of quantised modules run to megabytes
_MAX_REPAIRED_BYTES = 256 << 10  # files that people edit are small, and repairing is slow


def read_config(file: str) -> Config:
    try:
        return parse_config(read_text(file, MAX_FILE_BYTES), file)
    except UnreadableFileError as error:
        raise ModelError(str(error)) from error


def parse_config(text: str, file: str) -> Config:
    if text.startswith("version https://git-lfs"):
        raise ModelError(f"{file} is a Git LFS pointer; run `git lfs pull` to get the file itself")
    if text.lstrip().startswith("<"):
        raise ModelError(f"{file} is a web page, not JSON")
    try:
        values = parse_json(text, file, repair=len(text) <= _MAX_REPAIRED_BYTES)
    except UnreadableFileError as error:
        raise ModelError(str(error)) from error
    if not isinstance(values, dict):
        raise ModelError(f"{file}: a model's config.json holds one JSON object, in braces")
    return Config(file, values)
