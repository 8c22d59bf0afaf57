"""The stacks of this process's threads, as the agent gets them. It runs on the hook's thread.

It imports nothing, so it is safe in any script at any time, even beside a file named like a standard module.
"""

import _thread
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_MAX_FRAMES = 200
_MAX_THREADS = 64
_DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd.py", "/pudb/debugger.py", "/code.py")
_AT_A_PROMPT = ("interaction", "do_wait_suspend", "_do_wait_suspend", "interact")


def lines_of(frame: "FrameType | None") -> "list[list[Any]]":
    """The file, line and function of a frame and its callers, innermost first."""
    lines: list[list[Any]] = []
    while frame is not None and len(lines) < _MAX_FRAMES:
        lines.append([frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name])
        frame = frame.f_back
    return lines


def other_threads(main_thread: int) -> "list[dict[str, Any]]":
    """The threads that `threading` knows, except the main one."""
    threads: list[Any] = getattr(sys.modules.get("threading"), "enumerate", list)()  # it may be half imported
    others = [each for each in threads if each.ident not in (main_thread, _thread.get_ident())]
    return [
        {
            "id": getattr(each, "native_id", None) or 0,  # a green thread has none
            "name": str(each.name),
            "daemon": bool(each.daemon),
            "stack": lines_of(sys._current_frames().get(each.ident)),
        }
        for each in others[:_MAX_THREADS]
    ]


def is_in_a_debugger() -> bool:
    lines = [line for frame in sys._current_frames().values() for line in lines_of(frame)]
    return any(function in _AT_A_PROMPT and file.endswith(_DEBUGGERS) for file, _, function in lines)
