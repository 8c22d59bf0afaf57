"""Finds log files and streams their text, however it is packed or encoded."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence

MAX_FILES = 20_000
_BLOCK_BYTES = 1 << 17
_LONGEST_HELD = 1 << 20
# A folder also holds checkpoints, and source code that quotes error messages.
_LOG_NAME = re.compile(
    r"([^.]+|.*\.(logs?|(std)?(out|err)|output|error|txt|jsonl|info|warning|[oe]?\d+)([._-][\d._T-]+)?)"
    r"(\.(gz|bz2|xz))?",
    re.IGNORECASE,
)
_NOT_LOGS = ("site-packages", "node_modules", "__pycache__")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile("[\x00-\x07\x0e-\x1a\ufffd]")


class LogError(ValueError):
    """The message names the file and the cause."""


def find_logs(paths: Sequence[str]) -> list[str]:
    found: dict[str, str] = {}
    for path in paths:
        inside = _logs_in(path) if path != "-" and os.path.isdir(path) else [path]
        if not inside:
            raise LogError(f"{path} holds no file that is named like a log; name the files themselves")
        for file in inside:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _logs_in(top: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise LogError(f"cannot read {error.filename}: {error.strerror}")

    logs: list[str] = []
    for folder, folders, names in os.walk(top, onerror=refuse):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in _NOT_LOGS)
        paths = (os.path.join(folder, name) for name in sorted(names) if _LOG_NAME.fullmatch(name))
        logs += filter(os.path.isfile, paths)  # a pipe would never end
        if len(logs) > MAX_FILES:
            raise LogError(f"{top} holds more than {MAX_FILES:,} logs; name the folder of one job")
    return logs


class LogFile:
    def __init__(self, path: str) -> None:
        self._path = path
        self.name = "standard input" if path == "-" else path
        self.is_binary = False

    def blocks(self) -> Iterator[str]:
        """Pieces of text that end where a line does, unless the line is immense."""
        held = ""
        for text in self._texts():
            held += text.replace("\0", "")  # a file that was truncated while open has holes
            end = max(held.rfind("\n"), held.rfind("\r")) + 1
            if not end and len(held) > _LONGEST_HELD:
                end = len(held) - _BLOCK_BYTES // 2
            if end:
                yield held[:end]
                held = held[end:]
        yield held + "\n"

    def _texts(self) -> Iterator[str]:
        chunks = self._chunks()
        head = next(chunks, b"")
        decoder = codecs.getincrementaldecoder(_encoding(head))("replace")
        text = decoder.decode(head)
        self.is_binary = "\0" in text and 4 * len(_NOT_TEXT.findall(text[:4096])) > len(text[:4096])
        yield text if "\n" in text or len(head) >= _BLOCK_BYTES else text.replace("\r", "\n")
        yield from map(decoder.decode, chunks)

    def _chunks(self) -> Iterator[bytes]:
        data = b""
        try:
            with self._open() as stream:
                while piece := stream.read1(_BLOCK_BYTES):
                    data += piece
                    if len(data) >= _BLOCK_BYTES:
                        yield data
                        data = b""
        except EOFError:
            pass  # a job that was killed leaves its compressed log unfinished
        except (OSError, zlib.error, lzma.LZMAError) as error:
            raise LogError(f"cannot read {self.name}: {getattr(error, 'strerror', '') or error}") from error
        yield data

    @contextlib.contextmanager
    def _open(self) -> Iterator[io.BufferedIOBase]:
        if self._path == "-" and sys.stdin is None:
            raise LogError("cannot read standard input: it is closed")
        is_file = self._path != "-"
        with open(self._path if is_file else sys.stdin.fileno(), "rb", closefd=is_file) as raw:
            start = raw.peek(10)
            if start.startswith(b"\x1f\x8b"):
                yield gzip.GzipFile(fileobj=raw)
            elif start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
                yield bz2.BZ2File(raw)
            elif start.startswith(b"\xfd7zXZ\0"):
                with lzma.LZMAFile(raw) as unpacked:
                    yield unpacked
            elif start.startswith((b"PK\x03\x04", b"\x28\xb5\x2f\xfd")):  # zip and zstd
                yield io.BytesIO(bytes(16))  # reads as binary
            else:
                yield raw


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    sample = head[:4096]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if 4 * abs(even - odd) > len(sample):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
