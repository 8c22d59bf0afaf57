"""Small text files as people really save them."""

import codecs
import os

MAX_BYTES = 1 << 20


class UnreadableFileError(ValueError):
    """The message names the file and the cause."""


def read_text(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> str:
    """UTF-8 or marked UTF-16 text, without its byte-order mark and with plain newlines."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UnreadableFileError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > max_bytes:
        raise UnreadableFileError(f"{path} is larger than the limit of {max_bytes // 1024} KiB")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UnreadableFileError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def stamp(path: str) -> str:
    """It changes whenever the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
