"""Tells the user's frames from the libraries', and finds where a call came from."""

import os
import sys

from . import hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

MACHINERY, LIBRARY, OWN, FLAGS = range(4)
_RANKRUN = os.path.dirname(os.path.dirname(__file__))
_STANDARD = os.path.dirname(os.__file__) + "/"
_FRAMEWORKS = ("torch", "jax", "jaxlib", "torch_xla", "rankrun", "typing_extensions.py")
_NESTED = 0x10  # as a decorator's wrapper is
_MAX_LINES = 6
_MAX_FILES = 4096
_kinds: "dict[str, int]" = {}


def kind_of(file: str) -> int:
    if file not in _kinds:
        if len(_kinds) > _MAX_FILES:  # generated code has ever new names
            _kinds.clear()
        _kinds[file] = _classify(file)
    return _kinds.get(file, MACHINERY)


def package_of(file: str) -> str:
    """The installed package that a file is in, or nothing."""
    _, installed, within = file.replace("/dist-packages/", "/site-packages/").rpartition("/site-packages/")
    return within.partition("/")[0] if installed else ""


def _classify(file: str) -> int:
    if file.endswith("/rankrun/flags.py"):
        return FLAGS
    if package := package_of(file):
        return MACHINERY if package in _FRAMEWORKS else LIBRARY
    built_here = any(f"/{name}/{part}/" in file for name in _FRAMEWORKS for part in ("_src", "distributed"))
    generated = file.startswith("<") or "/torchinductor_" in file
    return MACHINERY if built_here or generated or file.startswith((_STANDARD, f"{_RANKRUN}/")) else OWN


def origin(frame: "FrameType | None") -> "tuple[tuple[tuple[str, int], ...], str, str]":
    """The user's lines, innermost first; the function that the first of them calls; and a gate's name.

    `flags.gated` is on the stack only while it runs code on the gated ranks alone.
    """
    own: list[tuple[str, int]] = []
    libraries: list[tuple[str, int]] = []
    called = gate = ""
    while frame is not None:
        code = frame.f_code
        kind = _kinds.get(code.co_filename)
        if kind is None:
            kind = kind_of(code.co_filename)
        if kind == OWN:
            own.append((code.co_filename, frame.f_lineno or 0))
        elif kind == FLAGS:
            gate = gate or (str(frame.f_locals.get("name", "")) if code.co_name == "gated" else "")
        elif not own:
            if code.co_name[0] not in "_<" and not code.co_flags & _NESTED:
                called = called if code.co_filename.startswith(_RANKRUN) else code.co_name
            if kind == LIBRARY:
                libraries.append((code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    # An installed trainer, run with -m, has no lines that are the user's.
    return tuple((own or libraries)[:_MAX_LINES]), called if own else "", gate


def is_called_by_the_script(frame: "FrameType") -> bool:
    """Whether the nearest caller outside the frameworks is the user's own code, and not a library."""
    kinds = (kind_of(each.f_code.co_filename) for each in outwards(frame))
    return next((kind for kind in kinds if kind != MACHINERY), OWN) == OWN


def main_frame() -> "FrameType | None":
    return sys._current_frames().get(hook.main_thread)


def outwards(frame: "FrameType | None") -> "list[FrameType]":
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def waiting_frame(stack: "list[FrameType]", functions: "set[tuple[str, str]]") -> "FrameType | None":
    """The call of one of the `functions` that the stack ends in, if that has no timeout."""
    for frame in stack:
        if kind_of(frame.f_code.co_filename) != MACHINERY:
            break
        if (os.path.basename(frame.f_code.co_filename), frame.f_code.co_name) in functions:
            return frame if frame.f_locals.get("timeout") is None else None
    return None
