"""Redirects file access to the overlay, in the standard library and in libraries with native I/O."""

import builtins
import errno
import io
import os
import posix
import sys
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from types import FunctionType, SimpleNamespace
from typing import Any

from rankrun.rehearsal.worker.imports import after_import
from rankrun.rehearsal.worker.sandbox import files, overlay

# --- The standard library ---


_open, _FileIO = io.open, io.FileIO

# These modules keep their own references to the functions, if they were imported before the patch.
_EARLY_BINDERS = ("bz2", "glob", "lzma", "pathlib", "shutil", "tarfile", "tempfile", "tokenize")
_SUPPORTS_SETS = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)


class _Replacement:
    """Replaces a built-in function. Like one, it does not become a method when it is a class attribute.

    Its errors name the script's path, not the location in the overlay.
    """

    def __init__(self, original: Any, function: Callable[..., Any], module: str) -> None:
        update_wrapper(self, original)
        self._function, self._name, self.__module__ = function, str(original.__name__), module

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        try:
            return self._function(*arguments, **options)
        except OSError as error:
            paths = [os.fspath(one) for one in arguments[:2] if isinstance(one, str | bytes | os.PathLike)]
            if paths and error.errno:
                error.filename = paths[0]
                if self._name in ("link", "rename", "replace", "symlink"):
                    error.filename2 = paths[-1]
            raise

    def __reduce__(self) -> str:
        return self._name


def patch_standard_library() -> None:
    replacements: dict[int, _Replacement] = {}
    for name, function in _os_functions().items():
        original = getattr(posix, name)
        replacements[id(original)] = replacement = _Replacement(original, function, "os")
        setattr(os, name, replacement)
        for supported in _SUPPORTS_SETS:
            if original in supported:
                supported.add(replacement)
    replacements[id(_open)] = _Replacement(_open, _open_file, "io")
    vars(builtins)["open"] = vars(io)["open"] = replacements[id(_open)]
    vars(io).update(FileIO=FileIO, open_code=lambda path: _open_file(path, "rb"))
    for name in _EARLY_BINDERS:
        if name in sys.modules:
            _rebind(sys.modules[name], name, replacements)
    _patch_import_system()


def _os_functions() -> dict[str, Callable[..., Any]]:
    metadata_setters = ("chmod", "chown", "fchmod", "fchown", "utime", "setxattr", "removexattr")
    return {
        "access": files.access,
        "chdir": files.chdir,
        "getcwd": files.getcwd,
        "getcwdb": lambda: os.fsencode(files.getcwd()),
        "listdir": files.listdir,
        "lstat": files.lstat,
        "readlink": files.wrap_reader(posix.readlink, follows=False),
        "scandir": files.scandir,
        "stat": files.stat,
        "lchown": files.wrap_metadata_setter(posix.lchown, follows=False),
        "link": files.link,
        "open": files.open_descriptor,
        "remove": files.unlink,
        "rename": files.rename,
        "replace": files.rename,
        "rmdir": files.rmdir,
        "symlink": files.symlink,
        "truncate": files.truncate,
        "unlink": files.unlink,
        **{
            name: files.wrap_reader(getattr(posix, name))
            for name in ("getxattr", "listxattr", "pathconf", "statvfs")
        },
        **{name: files.wrap_creator(getattr(posix, name)) for name in ("mkdir", "mkfifo", "mknod")},
        **{name: files.wrap_metadata_setter(getattr(posix, name)) for name in metadata_setters},
    }


def _opener(path: Any, flags: int) -> int:
    return files.open_descriptor(path, flags, 0o666)


def _open_file(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    return _open(file, mode, buffering, encoding, errors, newline, closefd, opener or _opener)


class _AnyFileIO(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _FileIO) if cls is FileIO else super().__instancecheck__(instance)


class FileIO(io.FileIO, metaclass=_AnyFileIO):  # type: ignore[metaclass]
    def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
        super().__init__(file, mode, closefd, opener or _opener)


def _rebind(owner: Any, module: str, replacements: dict[int, _Replacement]) -> None:
    """Replaces the references that a module or a class holds to the original functions."""
    for name, value in list(vars(owner).items()):
        function = value.__func__ if isinstance(value, staticmethod) else value
        if id(function) in replacements:
            setattr(owner, name, replacements[id(function)])
        elif isinstance(function, FunctionType) and function.__defaults__:
            function.__defaults__ = tuple(replacements.get(id(one), one) for one in function.__defaults__)
        elif isinstance(value, type) and value.__module__ == module and not isinstance(owner, type):
            _rebind(value, module, replacements)


def _patch_import_system() -> None:
    """Patches the import system, which calls `posix` and `_io` directly."""
    machinery = vars(sys.modules["_frozen_importlib_external"])
    functions = vars(posix) | _os_functions() | {"stat": _stat_preferring_upper}
    machinery["_os"] = SimpleNamespace(**functions)
    machinery["_io"] = SimpleNamespace(
        **vars(machinery["_io"]) | {"FileIO": FileIO, "open_code": io.open_code}
    )


def _stat_preferring_upper(path: str) -> os.stat_result:
    """A finder lists a directory again only when its mtime changes, which the real directory's never does."""
    entry = overlay.find(path)
    return posix.stat(entry.upper if entry.in_upper else entry.location)


# --- Libraries that open files in native code, and so must be given the overlay's paths ---


# Takes the script's path and the call's other arguments, and returns the path to give the library.
Locate = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def _for_reading(path: Any, *_: Any) -> Any:
    return files.path_for_reading(path)


def _for_writing(path: Any, *_: Any) -> Any:
    return files.path_for_writing(path, keep_contents=False)


def _by_mode(path: Any, rest: tuple[Any, ...], options: dict[str, Any]) -> Any:
    mode = rest[0] if rest else options.get("mode", "r")
    if mode in ("r", "rb"):
        return _for_reading(path)
    return files.path_for_writing(path, keep_contents=not mode.startswith("w"))


def _for_sqlite(path: Any, rest: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name = os.fsdecode(path)
    if name.startswith("file:"):
        from urllib.parse import quote, unquote, urlsplit

        address = urlsplit(name)
        if address.path in ("", ":memory:") or "mode=memory" in address.query:
            return path
        file = unquote(address.path)
        only_reads = "mode=ro" in address.query or "immutable=1" in address.query
        location = _for_reading(file) if only_reads else _for_sqlite(file, rest, options)
        return f"file:{quote(location)}?{address.query}"
    if name in ("", ":memory:"):
        return path
    if os.path.exists(f"{name}-wal"):  # the write-ahead log holds the latest transactions
        files.path_for_writing(f"{name}-wal", keep_contents=True)
    return files.path_for_writing(name, keep_contents=True)


# For each module: a function, the position and keyword of its path argument, and how to redirect that.
_NATIVE_FUNCTIONS: dict[str, list[tuple[str, int, str, Locate]]] = {
    "sqlite3": [("connect", 0, "database", _for_sqlite), ("dbapi2.connect", 0, "database", _for_sqlite)],
    "ctypes": [
        ("CDLL.__init__", 1, "name", lambda path, *_: _for_reading(path) if "/" in str(path) else path)
    ],
    "torch.serialization": [("save", 1, "f", _for_writing), ("load", 0, "f", _for_reading)],
    "torch.jit._serialization": [("save", 1, "f", _for_writing), ("load", 0, "f", _for_reading)],
    "torch.autograd.profiler": [("profile.export_chrome_trace", 1, "path", _for_writing)],
    "safetensors": [
        ("serialize_file", 1, "filename", _for_writing),
        ("safe_open", 0, "filename", _for_reading),
    ],
    "tokenizers": [
        ("Tokenizer.save", 1, "path", _for_writing),
        ("Tokenizer.from_file", 0, "path", _for_reading),
    ],
    "sentencepiece": [("SentencePieceProcessor.LoadFromFile", 1, "arg", _for_reading)],
    "h5py": [("File.__init__", 1, "name", _by_mode)],
    "pyarrow": [
        ("memory_map", 0, "path", _by_mode),
        ("OSFile", 0, "path", _by_mode),
        ("input_stream", 0, "source", _for_reading),
        ("output_stream", 0, "source", _for_writing),
    ],
    "pyarrow.ipc": [
        ("RecordBatchFileWriter.__init__", 1, "sink", _for_writing),
        ("RecordBatchStreamWriter.__init__", 1, "sink", _for_writing),
        ("RecordBatchFileReader.__init__", 1, "source", _for_reading),
        ("RecordBatchStreamReader.__init__", 1, "source", _for_reading),
    ],
    "pyarrow.parquet.core": [
        ("ParquetWriter.__init__", 1, "where", _for_writing),
        ("ParquetFile.__init__", 1, "source", _for_reading),
        ("ParquetDataset.__init__", 1, "path_or_paths", _for_reading),
    ],
    "pyarrow.feather": [
        ("write_feather", 1, "dest", _for_writing),
        ("read_table", 0, "source", _for_reading),
    ],
    "pyarrow.csv": [
        ("write_csv", 1, "output_file", _for_writing),
        ("read_csv", 0, "input_file", _for_reading),
    ],
}


def patch_native_libraries() -> None:
    for module, functions in _NATIVE_FUNCTIONS.items():
        for function in functions:
            after_import(module, partial(_redirect, *function))
    after_import("socket", _redirect_socket_files)
    after_import("tensorstore", _patch_tensorstore)


def _redirect_socket_files(socket: Any) -> None:
    bind, connect = socket.socket.bind, socket.socket.connect

    def is_file(address: Any) -> bool:
        return isinstance(address, str | bytes) and os.fsdecode(address)[:1] not in ("", "\0")

    def bind_in_overlay(self: Any, address: Any) -> None:
        bind(self, files.path_for_writing(address, keep_contents=False) if is_file(address) else address)

    def connect_in_overlay(self: Any, address: Any) -> None:
        connect(self, files.path_for_reading(address) if is_file(address) else address)

    socket.socket.bind, socket.socket.connect = bind_in_overlay, connect_in_overlay


def _redirect(dotted: str, position: int, keyword: str, locate: Locate, owner: Any) -> None:
    *parents, name = dotted.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    function = getattr(owner, name)

    def located(path: Any, rest: tuple[Any, ...], options: dict[str, Any]) -> Any:
        is_local = isinstance(path, os.PathLike) or (isinstance(path, str) and "://" not in path)
        if is_local or (locate is _for_sqlite and path):  # sqlite also takes bytes and file: URIs
            return locate(path, rest, options)
        return path

    @wraps(function, updated=())
    def redirected(*arguments: Any, **options: Any) -> Any:
        if len(arguments) > position:
            rest = arguments[position + 1 :]
            arguments = (*arguments[:position], located(arguments[position], rest, options), *rest)
        elif keyword in options:
            options[keyword] = located(options[keyword], (), options)
        return function(*arguments, **options)

    if isinstance(function, type):
        setattr(owner, name, _class_like(function, redirected))
    else:
        is_static = isinstance(vars(owner).get(name), staticmethod)
        setattr(owner, name, staticmethod(redirected) if is_static else redirected)


def _class_like(original: type, make: Callable[..., Any]) -> type:
    """Imitates a native class that may not be subclassed, so that isinstance and annotations still work."""

    class Like(type):
        def __call__(cls, *arguments: Any, **options: Any) -> Any:
            return make(*arguments, **options)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    return Like(original.__name__, (), {"__module__": original.__module__})


# --- TensorStore, which Orbax uses for checkpoints, and whose paths are nested in a spec ---


_WRITING_OPTIONS = ("write", "create", "delete_existing")


def _patch_tensorstore(tensorstore: Any) -> None:
    def redirecting(function: Any) -> Any:
        def open_redirected(spec: Any, **options: Any) -> Any:
            is_native = isinstance(spec, tensorstore.Spec | tensorstore.KvStore.Spec)
            given = spec.to_json() if is_native else spec
            settings = given | options if isinstance(given, dict) else options
            located = _redirect_spec(given, writes=any(settings.get(name) for name in _WRITING_OPTIONS))
            return function(spec if located == given else located, **options)

        return open_redirected

    tensorstore.open = redirecting(tensorstore.open)
    tensorstore.KvStore.open = staticmethod(redirecting(tensorstore.KvStore.open))


def _redirect_spec(spec: Any, writes: bool) -> Any:
    if isinstance(spec, str) and spec.startswith("file://"):
        return "file://" + _store_location(spec.removeprefix("file://"), writes)
    if not isinstance(spec, dict):
        return spec
    if spec.get("driver") == "file" and spec.get("path"):
        return spec | {"path": _store_location(spec["path"], writes)}
    return {key: _redirect_spec(value, writes) for key, value in spec.items()}


def _store_location(path: str, writes: bool) -> str:
    if writes:
        os.makedirs(path, exist_ok=True)
        location = files.path_for_writing(path, keep_contents=False)
    else:
        location = _existing_or_upper(os.path.abspath(path))
    return location + ("/" if path.endswith("/") else "")


def _existing_or_upper(path: str) -> str:
    """A KvStore is opened without a mode. One that does not exist is assumed to be for writing."""
    if os.path.exists(path):
        return overlay.find(path).location
    parent, name = os.path.split(path)
    upper_parent = overlay.find(parent).upper if os.path.exists(parent) else _existing_or_upper(parent)
    return f"{upper_parent}/{name}"


# --- A last line of defence for kernels without Landlock ---


# The audit events that change a file, and how many of their first arguments are paths.
_WRITE_EVENTS = {"os.link": 2, "os.rename": 2, "os.remove": 1, "os.rmdir": 1, "os.mkdir": 1, "os.truncate": 1}


def deny_unpatched_writes() -> None:
    """Denies the writes by Python code that bypass the patches, such as direct calls of `posix`."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _WRITE_EVENTS:
        for path in arguments[: _WRITE_EVENTS[event]]:
            _require_private(path)
    elif event == "open" and arguments[2] & files.WRITE_FLAGS and not _is_our_open(arguments):
        _require_private(arguments[0])


def _is_our_open(arguments: tuple[Any, ...]) -> bool:
    """Whether the event is from our `open`, which reports the script's path before its opener redirects it.

    Only the events of file objects have a mode. The caller is two frames up, past `_audit`.
    """
    return arguments[1] is not None and sys._getframe(2).f_globals.get("__package__") == __package__


def _require_private(path: Any) -> None:
    if isinstance(path, int):
        return
    location = os.path.normpath(os.path.join(posix.getcwd(), os.fsdecode(path)))
    if not overlay.is_private(location) and not overlay.is_special(location):
        raise OSError(errno.EACCES, "The rehearsal cannot redirect this write, so it denies it", path)
