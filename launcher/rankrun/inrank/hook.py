"""A process's line to its agent: it tells of an uncaught exception, and answers questions from a thread.

It changes nothing that the rank prints or returns.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import atexit
import faulthandler
import os
import sys
import time

from . import gaps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ANSWER_SECONDS = 2
_LAST_TURN_SECONDS = 0.02
_MAX_TRACEBACK = 60_000
# A real-time signal, which the agent aims at our own thread alone when the GIL keeps it from answering.
STACK_SIGNAL = 61
GLIMPSE, WAITS, POSE = b"?", b"w", b"p"

main_thread = _thread.get_ident()
# By words of an error that the script may yet meet: the line that is to blame, and what that line did.
earlier_causes: "dict[str, tuple[str, str]]" = {}
before_python_ends: "list[Any]" = []
_hook: "Hook | None" = None


class Hook:
    """A child of a rank's Python is not `primary`: it is silent unless it joins a world."""

    def __init__(self) -> None:
        self.address, self._local_rank, self._primary = "", "", False
        self._previous_hook = sys.excepthook
        self._reported = False
        self._line: _socket.socket | None = None
        self._line_file: os.stat_result | None = None
        self._stacks = -1

    def attach(self, agent: str) -> None:
        self._local_rank, _, self.address = agent.split(":", 2)
        self._primary = _is_primary(agent)
        if self._primary:
            os.environ["RANKRUN_HOOK"] = f"{self._local_rank}:{os.getpid()}:{self.address}"
            self.begin()
            gaps.flush()

    def begin(self) -> None:
        if self._line:
            return
        self._line = _socket.socket(_socket.AF_UNIX)
        self._line_file = os.fstat(self._line.fileno())
        if sys.platform == "linux" and _signal.getsignal(STACK_SIGNAL) == _signal.SIG_DFL:
            self._stacks = nameless_file(0)
            faulthandler.register(STACK_SIGNAL, self._stacks, all_threads=True)
            _signal.signal = self._yielding(_signal.signal)
        # The thread inherits this mask, so it never takes a signal meant for the script.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            _thread.start_new_thread(self._answer, (self._line,))
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _yielding(self, set_handler: "Any") -> "Any":
        """A script may take our signal: the agent sends it only while our file for stacks is open."""
        stacks, file = self._stacks, os.fstat(self._stacks)

        def signal(signum: int, handler: object) -> object:
            if signum == STACK_SIGNAL and _is_open(stacks, file):
                faulthandler.unregister(signum)
                os.close(stacks)
            return set_handler(signum, handler)

        signal.__doc__ = set_handler.__doc__
        return signal

    def start_afresh(self) -> None:
        """In a forked child, which has none of our threads."""
        global main_thread
        main_thread = _thread.get_ident()
        if self._line:
            self._line.close() if self._owns(self._line) else self._line.detach()
        self._line, self._primary = None, False

    def at_exit(self) -> None:
        self.report_uncaught()
        while before_python_ends:
            with gaps.Guard("the watch could not be removed at exit"):
                before_python_ends.pop()()
        gaps.flush()
        ledger = sys.modules.get(f"{__package__}.recorder")
        if ledger and ledger.current:
            with ledger.guard:
                ledger.current.note("exiting", handling=ledger.in_flight(getattr(sys, "last_value", None)))
            # gloo's threads take the GIL to free a tensor that we have seen, and abort if Python is ending.
            time.sleep(_LAST_TURN_SECONDS)

    def excepthook(self, kind: "type[BaseException]", error: BaseException, trace: object) -> None:
        self.report_uncaught(about_to_print=True)
        self._previous_hook(kind, error, trace)  # type: ignore[arg-type]

    def report_uncaught(self, about_to_print: bool = False) -> None:
        """Also runs at exit, for scripts that replace `sys.excepthook`."""
        error = getattr(sys, "last_value", None)
        if self._reported or error is None or not self._primary:
            return
        trace = error.__traceback__
        if trace is not None and trace.tb_frame.f_back is not None:  # shown by a prompt; the script goes on
            return
        self._reported = True
        with gaps.Guard("an uncaught exception could not be reported"):
            text = _as_printed(error)
            self.send(kind="raised", about_to_print=about_to_print, **_describe(error, text))

    def _answer(self, line: _socket.socket) -> None:
        try:
            thread = _thread.get_native_id()
            self._connect(line, f"watch {int(self._primary)} {thread} {main_thread} {self._stacks}", None)
            _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [STACK_SIGNAL] * (self._stacks >= 0))
            while (question := line.recv(1)) and self._owns(line):
                gaps.flush()
                if question == GLIMPSE:
                    with gaps.Guard("the stack could not be taken"):
                        self.send(kind="glimpse", **self._glimpse())
                else:
                    line.sendall(_pose(with_stack=question == POSE))
        except BaseException:  # the agent has gone, or the script has closed our socket
            pass
        line.detach()

    def _owns(self, line: _socket.socket) -> bool:
        return _is_open(line.fileno(), self._line_file)

    def _glimpse(self) -> "dict[str, object]":
        import traceback

        frame = sys._current_frames().get(main_thread)
        glimpse: dict[str, object] = {"stack": "".join(traceback.format_stack(frame, 200)) if frame else ""}
        by_thread = sys._current_exceptions() if hasattr(sys, "_current_exceptions") else {}  # since 3.10
        handled = by_thread.get(main_thread)
        error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
        if error is not None:
            text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
            glimpse.update(_describe(error, text))
        return glimpse

    def _connect(self, connection: _socket.socket, purpose: str, timeout: "float | None") -> None:
        connection.settimeout(timeout)
        connection.connect(self.address)
        connection.sendall(f"{self._local_rank} {os.getpid()} {purpose}\n".encode())

    def send(self, **news: object) -> None:
        import json

        connection = _socket.socket(_socket.AF_UNIX)
        try:
            self._connect(connection, "tell", _ANSWER_SECONDS)
            connection.sendall(json.dumps(news).encode() + b"\n")
            connection.recv(1)  # the agent must know of a traceback before it is printed
        finally:
            connection.close()


def install(agent: str) -> None:
    """A template has no `agent`: each of its forks is attached to one."""
    global _hook
    _hook = Hook()
    gaps.send = _hook.send
    atexit.register(_hook.at_exit)
    os.register_at_fork(after_in_child=_hook.start_afresh)
    if not agent or _is_primary(agent):
        sys.excepthook = _hook.excepthook
    if agent:
        _hook.attach(agent)


def attach(agent: str) -> None:
    if _hook:
        _hook.attach(agent)


def is_the_rank() -> bool:
    """False in a process that the rank's Python has started."""
    return bool(_hook and _hook._primary)


def _is_primary(agent: str) -> bool:
    return agent.split(":", 2)[1] in ("", str(os.getpid()))


def share_ledger(descriptor: int) -> None:
    if _hook:
        _hook.begin()
        _hook.send(kind="ledger", descriptor=descriptor)


def nameless_file(size: int) -> int:
    """In memory, where untouched pages cost nothing. Some builds of Python cannot make one there."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("rankrun")
        os.ftruncate(descriptor, size)
        return descriptor
    path = f"{_hook and _hook.address}.{os.urandom(8).hex()}"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    if size:  # a mapped page with no room on the disk would kill the rank
        os.posix_fallocate(descriptor, 0, size)
    return descriptor


def _is_open(descriptor: int, file: "os.stat_result | None") -> bool:
    """The script may have closed our descriptor, and used its number again."""
    try:
        return file is not None and os.path.samestat(os.fstat(descriptor), file)
    except OSError:
        return False


def _pose(with_stack: bool) -> bytes:
    import json

    with gaps.Guard("stacks and waits are not seen"):
        from . import stack_sample

        return json.dumps(stack_sample.take(with_stack)).encode() + b"\n"
    return b"{}\n"


def _as_printed(error: BaseException) -> str:
    import io

    console, sys.stderr = sys.stderr, io.StringIO()
    try:
        sys.__excepthook__(type(error), error, error.__traceback__)
        return sys.stderr.getvalue()
    finally:
        sys.stderr = console


def _describe(error: BaseException, text: str) -> "dict[str, object]":
    exit_code = 1
    if isinstance(error, SystemExit) and (error.code is None or isinstance(error.code, int)):
        exit_code = (error.code or 0) % 256
    whole = len(text) <= _MAX_TRACEBACK
    caused_at, deed = next((cause for words, cause in earlier_causes.items() if words in text), ("", ""))
    return {
        "type": type(error).__name__,
        "traceback": text if whole else f"{text[: _MAX_TRACEBACK // 2]}\n...\n{text[-_MAX_TRACEBACK // 2 :]}",
        "whole": whole,
        "exit_code": exit_code,
        "caused_at": caused_at,
        "text": deed,
    }
