"""Hands the shadow's paths to libraries that open files in native code."""

import os
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from rankrun.rehearsal.worker.imports import after_import
from rankrun.rehearsal.worker.sandbox import reading, writing

# From a path and the rest of the call, the path that the library gets.
Locate = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def _read(path: Any, *_: Any) -> Any:
    return reading.readable(path)


def _write(path: Any, *_: Any) -> Any:
    return writing.writable(path, keeps=False)


def _by_mode(path: Any, later: tuple[Any, ...], options: dict[str, Any]) -> Any:
    mode = later[0] if later else options.get("mode", "r")
    return _read(path) if mode in ("r", "rb") else writing.writable(path, keeps=not mode.startswith("w"))


def _database(path: Any, later: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name = os.fsdecode(path)
    if name.startswith("file:"):
        from urllib.parse import quote, unquote, urlsplit

        address = urlsplit(name)
        if address.path in ("", ":memory:") or "mode=memory" in address.query:
            return path
        file = unquote(address.path)
        only_reads = "mode=ro" in address.query or "immutable=1" in address.query
        return f"file:{quote(_read(file) if only_reads else _database(file, later, options))}?{address.query}"
    if name in ("", ":memory:"):
        return path
    if os.path.exists(f"{name}-wal"):  # it holds the latest transactions
        writing.writable(f"{name}-wal", keeps=True)
    return writing.writable(name, keeps=True)


# By module: the function, the position and the name of its path, and what it does there.
_FUNCTIONS: dict[str, list[tuple[str, int, str, Locate]]] = {
    "sqlite3": [("connect", 0, "database", _database), ("dbapi2.connect", 0, "database", _database)],
    "ctypes": [("CDLL.__init__", 1, "name", lambda path, *_: _read(path) if "/" in str(path) else path)],
    "torch.serialization": [("save", 1, "f", _write), ("load", 0, "f", _read)],
    "torch.jit._serialization": [("save", 1, "f", _write), ("load", 0, "f", _read)],
    "torch.autograd.profiler": [("profile.export_chrome_trace", 1, "path", _write)],
    "safetensors": [("serialize_file", 1, "filename", _write), ("safe_open", 0, "filename", _read)],
    "tokenizers": [("Tokenizer.save", 1, "path", _write), ("Tokenizer.from_file", 0, "path", _read)],
    "sentencepiece": [("SentencePieceProcessor.LoadFromFile", 1, "arg", _read)],
    "h5py": [("File.__init__", 1, "name", _by_mode)],
    "pyarrow": [
        ("memory_map", 0, "path", _by_mode),
        ("OSFile", 0, "path", _by_mode),
        ("input_stream", 0, "source", _read),
        ("output_stream", 0, "source", _write),
    ],
    "pyarrow.ipc": [
        ("RecordBatchFileWriter.__init__", 1, "sink", _write),
        ("RecordBatchStreamWriter.__init__", 1, "sink", _write),
        ("RecordBatchFileReader.__init__", 1, "source", _read),
        ("RecordBatchStreamReader.__init__", 1, "source", _read),
    ],
    "pyarrow.parquet.core": [
        ("ParquetWriter.__init__", 1, "where", _write),
        ("ParquetFile.__init__", 1, "source", _read),
        ("ParquetDataset.__init__", 1, "path_or_paths", _read),
    ],
    "pyarrow.feather": [("write_feather", 1, "dest", _write), ("read_table", 0, "source", _read)],
    "pyarrow.csv": [("write_csv", 1, "output_file", _write), ("read_csv", 0, "input_file", _read)],
}


def install() -> None:
    for module, functions in _FUNCTIONS.items():
        for function in functions:
            after_import(module, partial(_divert, *function))
    after_import("socket", _divert_socket_files)


def _divert_socket_files(socket: Any) -> None:
    bind, connect = socket.socket.bind, socket.socket.connect

    def is_file(address: Any) -> bool:
        return isinstance(address, str | bytes) and os.fsdecode(address)[:1] not in ("", "\0")

    def bind_in_shadow(self: Any, address: Any) -> None:
        bind(self, writing.writable(address, keeps=False) if is_file(address) else address)

    def connect_in_shadow(self: Any, address: Any) -> None:
        connect(self, reading.readable(address) if is_file(address) else address)

    socket.socket.bind, socket.socket.connect = bind_in_shadow, connect_in_shadow


def _divert(dotted: str, position: int, keyword: str, locate: Locate, owner: Any) -> None:
    *holders, name = dotted.split(".")
    for holder in holders:
        owner = getattr(owner, holder)
    function = getattr(owner, name)

    def located(path: Any, later: tuple[Any, ...], options: dict[str, Any]) -> Any:
        is_local = isinstance(path, os.PathLike) or (isinstance(path, str) and "://" not in path)
        return locate(path, later, options) if is_local or (locate is _database and path) else path

    @wraps(function, updated=())
    def diverted(*arguments: Any, **options: Any) -> Any:
        if len(arguments) > position:
            later = arguments[position + 1 :]
            arguments = (*arguments[:position], located(arguments[position], later, options), *later)
        elif keyword in options:
            options[keyword] = located(options[keyword], (), options)
        return function(*arguments, **options)

    if isinstance(function, type):
        setattr(owner, name, _class_like(function, diverted))
    else:
        is_static = isinstance(vars(owner).get(name), staticmethod)
        setattr(owner, name, staticmethod(diverted) if is_static else diverted)


def _class_like(original: type, make: Callable[..., Any]) -> type:
    """A native class may admit no subclass, yet it is used with isinstance and in annotations."""

    class Like(type):
        def __call__(cls, *arguments: Any, **options: Any) -> Any:
            return make(*arguments, **options)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    return Like(original.__name__, (), {"__module__": original.__module__})
