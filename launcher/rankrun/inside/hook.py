"""Tells the agent of an uncaught exception, and on request of the one that is being handled.

It changes nothing that the rank prints or returns.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import atexit
import os
import sys

_ANSWER_SECONDS = 2
_MAX_TRACEBACK = 60_000


class Hook:
    def __init__(self, address: str, local_rank: str) -> None:
        self._address = address
        self._local_rank = local_rank
        self._pid = os.getpid()
        self._main_thread = _thread.get_ident()
        self._previous_hook = sys.excepthook
        self._reported = False

    def excepthook(self, kind: "type[BaseException]", error: BaseException, trace: object) -> None:
        self.report_uncaught(about_to_print=True)
        self._previous_hook(kind, error, trace)  # type: ignore[arg-type]

    def report_uncaught(self, about_to_print: bool = False) -> None:
        """Also runs at exit, for scripts that replace `sys.excepthook`."""
        error = getattr(sys, "last_value", None)
        if self._reported or error is None or os.getpid() != self._pid:
            return
        trace = error.__traceback__
        if trace is not None and trace.tb_frame.f_back is not None:  # shown by a prompt; the script goes on
            return
        self._reported = True
        try:
            text = _as_printed(error)
            self._send(kind="raised", about_to_print=about_to_print, **_describe(error, text))
        except Exception:  # a fault of ours must not hide the user's
            pass

    def answer_inquiries(self) -> None:
        try:
            connection = self._connect("watch")
            while connection.recv(1):
                self._send(kind="glimpse", **self._glimpse())
        except BaseException:
            pass

    def _glimpse(self) -> "dict[str, object]":
        import traceback

        frame = sys._current_frames().get(self._main_thread)
        glimpse: dict[str, object] = {"stack": "".join(traceback.format_stack(frame, 200)) if frame else ""}
        by_thread = sys._current_exceptions() if hasattr(sys, "_current_exceptions") else {}  # since 3.10
        handled = by_thread.get(self._main_thread)
        error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
        if error is not None:
            text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
            glimpse.update(_describe(error, text))
        return glimpse

    def _connect(self, purpose: str) -> "_socket.socket":
        connection = _socket.socket(_socket.AF_UNIX)
        connection.settimeout(None if purpose == "watch" else _ANSWER_SECONDS)
        connection.connect(self._address)
        connection.sendall(f"{purpose} {self._local_rank} {self._pid}\n".encode())
        return connection

    def _send(self, **news: object) -> None:
        import json

        # A new connection each time: the script may have closed and reused an old descriptor.
        connection = self._connect("tell")
        try:
            connection.sendall(json.dumps(news).encode() + b"\n")
            connection.recv(1)  # the agent must know of a traceback before it is printed
        finally:
            connection.close()


def install(agent: str) -> None:
    local_rank, _, address = agent.partition(":")
    hook = Hook(address, local_rank)
    sys.excepthook = hook.excepthook
    atexit.register(hook.report_uncaught)
    # The thread inherits this mask, so it never takes a signal meant for the script.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        _thread.start_new_thread(hook.answer_inquiries, ())
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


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
    return {
        "type": type(error).__name__,
        "traceback": text if whole else f"{text[: _MAX_TRACEBACK // 2]}\n...\n{text[-_MAX_TRACEBACK // 2 :]}",
        "whole": whole,
        "exit_code": exit_code,
    }
