"""The reaper: the parent of a process tree, which starts its processes, signals them, and outlives them all.

It runs in its own session, and uses only the standard library. As a subreaper it adopts every orphan, even
one that called setsid. It kills a process only through a child that it has not yet reaped, so it never hits a
recycled pid. When the launcher's end of the channel closes, for any reason, it kills everything.

SLURM signals either its tasks alone or all of their descendants, depending on the cluster. The reaper tells
which by whether it gets the signal itself, and then does not send the same one again.

After a warm start it has children from the outset, each waiting on a socket, its gate (see
inrank/forkserver.py).
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from subprocess import Popen
    from typing import Any

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Leftover processes, such as a wrapper's `tee`, get a moment to finish, then SIGTERM and a short grace
# period.
_SETTLE_SECONDS = 3.0
_LEFTOVER_GRACE_SECONDS = 3.0
# A process stuck in a driver ignores even SIGKILL.
_GIVE_UP_SECONDS = 30.0
_STUCK_GIVE_UP_SECONDS = 2.0
_POLL_SECONDS = 0.05
# SLURM's signal may reach the reaper this long after or before the launcher's request to pass it on.
_SLURM_AFTER_SECONDS, _SLURM_BEFORE_SECONDS = 0.1, 5.0
_REQUESTS = ("start", "stop", "kill_now", "forward")


class Reaper:
    def __init__(self, channel: int, waiting: list[tuple[int, int]]) -> None:
        """`waiting` has the pid and the gate of each child that the forkserver has already forked."""
        self._channel, self._waiting = channel, waiting
        self._unread = b""
        self._signalled_at: dict[int, float] = {}
        self._wakeup = _wake_on_signals(self._signalled_at)
        self._is_under_slurm = False
        # The handles are kept so that their destructors do not reap behind our back.
        self._handles: list[Popen[bytes]] = []
        self._running: dict[int, int] = {}
        self._indexes: dict[int, int] = {}
        self._started = False
        self._abandoned = False
        self._failed = False
        self._temp_dirs: list[str] = []
        self._grace, self._give_up_seconds = 0.0, _GIVE_UP_SECONDS
        self._deadline: float | None = None

    def run(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        try:
            while not self._abandoned and (not self._started or self._busy()):
                self._wait(None if self._deadline is None else _POLL_SECONDS)
            self._end_leftovers()
        finally:
            temp_dirs = self._temp_dirs if self._abandoned else []  # otherwise the launcher removes them
            self._kill_everything()
            for directory in temp_dirs:
                import shutil

                shutil.rmtree(directory, ignore_errors=True)

    def _busy(self) -> bool:
        if self._deadline is None:
            return bool(self._running)
        # A shell wrapper dies at once while its child still saves a checkpoint, so wait for whole groups.
        return time.monotonic() < self._deadline and bool(self._live_groups())

    def _wait(self, timeout: float | None) -> None:
        watched = [self._wakeup] if self._abandoned else [self._wakeup, self._channel]
        ready, _, _ = select.select(watched, [], [], timeout)
        if self._wakeup in ready:
            os.read(self._wakeup, 4096)
        self._reap()
        if self._channel in ready:
            self._read_requests()

    def _read_requests(self) -> None:
        try:
            data = os.read(self._channel, 1 << 20)
        except ConnectionError:
            data = b""
        self._abandoned = not data
        *lines, self._unread = (self._unread + data).split(b"\n")
        handlers: dict[str, Any] = {name: getattr(self, f"_{name}") for name in _REQUESTS}
        for line in lines:
            request = json.loads(line)
            handlers[request.pop("do")](**request)

    def _tell(self, event: str, **fields: object) -> None:
        with contextlib.suppress(OSError):
            os.write(self._channel, json.dumps({"event": event, **fields}).encode() + b"\n")

    def _start(
        self, children: "list[dict[str, Any]]", grace: float, directory: int, temp_dirs: list[str]
    ) -> None:
        self._started, self._grace, self._temp_dirs = True, grace, temp_dirs
        self._is_under_slurm = any("SLURM_JOB_ID" in child["env"] for child in children)
        self._signalled_at.clear()  # no child got these
        os.fchdir(directory)
        for index, child in enumerate(children):
            try:
                pid = self._release_forked() or self._spawn(**child)
            except Exception as error:  # noqa: BLE001  (the launcher reports it)
                code = 127 if isinstance(error, FileNotFoundError) else 126
                self._tell("unstartable", index=index, returncode=code, text=str(error))
            else:
                self._running[pid] = self._indexes[pid] = index
                self._tell("started", index=index, pid=pid)
            for descriptor in set(child["stdio"]) - {None}:
                os.close(descriptor)

    def _release_forked(self) -> int | None:
        """Opens the next gate, and returns the pid of the child that waited there, unless it has died."""
        if not self._waiting:
            return None
        pid, gate = self._waiting.pop(0)
        try:
            os.write(gate, b".")
        except OSError:
            return None
        finally:
            os.close(gate)
        return pid

    def _spawn(
        self,
        argv: list[str],
        env: dict[str, str],
        stdio: list[int | None],
        cpus: list[int],
        inherits: list[int],
    ) -> int:
        from subprocess import Popen

        def prepare() -> None:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if cpus:
                os.sched_setaffinity(0, cpus)

        stdin, out, err = stdio
        self._handles.append(
            Popen(
                argv,
                env=env,
                stdin=stdin,
                stdout=out,
                stderr=err,
                start_new_session=True,
                preexec_fn=prepare,
                pass_fds=inherits,
            )
        )
        return self._handles[-1].pid

    def _stop(self, signum: int, extra_grace: float) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._grace + extra_grace
            is_sent = self._slurm_has_sent(signum)
            for group in self._live_groups():
                if not is_sent:
                    _signal_group(group, signum)
                _signal_group(group, signal.SIGCONT)

    def _kill_now(self, indexes: list[int]) -> None:
        pids = {pid for pid, index in self._indexes.items() if index in indexes}
        for group in pids.intersection(self._live_groups()):
            _signal_group(group, signal.SIGKILL)
        if self._deadline is not None and pids.issuperset(self._live_groups()):  # none is left to wait for
            self._deadline, self._grace, self._give_up_seconds = time.monotonic(), 0.0, _STUCK_GIVE_UP_SECONDS

    def _forward(self, signum: int) -> None:
        is_sent = self._slurm_has_sent(signum)
        family = _children_by_parent()
        unhandled = []
        for pid, index in self._running.items():
            receivers = _handlers_of(pid, signum, family) if family else [pid]
            for receiver in () if is_sent else receivers:
                with contextlib.suppress(OSError):
                    os.kill(receiver, signum)
            is_dying = is_sent and not int(_status(pid).get("SigIgn", "0"), 16) >> (signum - 1) & 1
            if not receivers and not is_dying:
                unhandled.append(index)
        if unhandled:
            self._tell("not_forwarded", indexes=unhandled, signum=signum)

    def _slurm_has_sent(self, signum: int) -> bool:
        """Whether the children have just had this signal. A second one would interrupt their handlers."""
        if not self._is_under_slurm:
            return False
        time.sleep(_SLURM_AFTER_SECONDS)
        when = self._signalled_at.get(signum)
        return when is not None and time.monotonic() - when < _SLURM_BEFORE_SECONDS

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:
                return
            if pid == 0:
                return
            if pid not in self._running:
                continue
            if os.WIFSTOPPED(status):
                self._tell("suspended", index=self._running[pid], signum=os.WSTOPSIG(status))
            elif os.WIFCONTINUED(status):
                self._tell("resumed", index=self._running[pid])
            else:
                by_us = self._deadline is not None or self._abandoned
                code = os.waitstatus_to_exitcode(status)
                self._failed |= code != 0
                self._tell("exited", index=self._running.pop(pid), returncode=code, by_us=by_us)

    def _live_groups(self) -> list[int]:
        return [group for group in self._indexes if group in self._running or _has_child("P_PGID", group)]

    def _children(self) -> list[int]:
        if not _has_child("P_ALL", 0):
            return list(self._running)
        adopted = [pid for pid in _children_by_parent().get(os.getpid(), []) if _has_child("P_PID", pid)]
        return list({*adopted, *self._running})

    def _end_leftovers(self) -> None:
        if self._abandoned or self._running:  # it is too late for SIGTERM
            return
        settled = time.monotonic() + (_SETTLE_SECONDS if self._deadline is None and not self._failed else 0)
        deadline = settled + min(self._grace, _LEFTOVER_GRACE_SECONDS)
        asked: dict[int, str] = {}
        while not self._abandoned and (children := self._children()):
            if time.monotonic() >= settled:
                for pid in set(children) - set(asked):
                    asked[pid] = _status(pid).get("Name", "?")
                    _signal_child(pid, signal.SIGTERM)
            if time.monotonic() >= deadline:
                break
            self._wait(_POLL_SECONDS)
        if asked and self._deadline is None and not self._failed:
            self._tell("killed_leftovers", text=", ".join(sorted(set(asked.values()))))

    def _kill_everything(self) -> None:
        self._abandoned = True
        began = time.monotonic()
        while children := self._children():
            # A process that has let go of its memory is exiting, which takes a while if it had much.
            are_stuck = all("VmSize" in _status(pid) for pid in children)
            if time.monotonic() - began >= (self._give_up_seconds if are_stuck else _GIVE_UP_SECONDS):
                break
            for pid in children:
                _signal_child(pid, signal.SIGKILL)
            self._wait(_POLL_SECONDS)
        if children:
            self._tell("unkillable", text=", ".join(map(str, children)))


def _wake_on_signals(times: dict[int, float]) -> int:
    """Returns a descriptor that each signal makes readable, and notes in `times` when each last came."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    # A scheduler may signal every process of the job. We use handlers because `exec` resets them, unlike
    # SIG_IGN.
    for name in ("SIGCHLD", "SIGTERM", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGHUP"):
        if name != "SIGHUP" or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda signum, _: times.update({signum: time.monotonic()}))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [getattr(signal, name)])  # the forkserver blocks them
    return reader


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _has_child(kind: str, identifier: int) -> bool:
    try:
        os.waitid(getattr(os, kind), identifier, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (ChildProcessError, AttributeError):  # macOS has no waitid
        return False
    return True


def _signal_group(group: int, signum: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, signum)


def _signal_child(pid: int, signum: int) -> None:
    """Signals a child's process group. It holds only our descendants, since no other session can join it."""
    with contextlib.suppress(OSError):
        os.killpg(os.getpgid(pid), signum)


def _status(pid: int) -> dict[str, str]:
    try:
        with open(f"/proc/{pid}/status", errors="replace") as file:
            return {name: value.strip() for name, _, value in (line.partition(":") for line in file)}
    except OSError:
        return {}


def _children_by_parent() -> dict[int, list[int]]:
    family: dict[int, list[int]] = {}
    for entry in os.listdir("/proc") if sys.platform == "linux" else ():
        if entry.isdecimal() and (parent := _status(int(entry)).get("PPid")):
            family.setdefault(int(parent), []).append(int(entry))
    return family


def _handlers_of(pid: int, signum: int, family: dict[int, list[int]]) -> list[int]:
    """The topmost processes from `pid` down that handle a signal, which would kill the others."""
    status = _status(pid)
    handled = int(status.get("SigCgt", "0"), 16) | int(status.get("SigBlk", "0"), 16)
    handles = handled >> (signum - 1) & 1
    # A shell with an EXIT trap catches every fatal signal, even SIGVTALRM, and then dies of it.
    if handles and not handled >> (signal.SIGVTALRM - 1) & 1:
        return [pid]
    below = [receiver for child in family.get(pid, []) for receiver in _handlers_of(child, signum, family)]
    return below or ([pid] if handles else [])


if __name__ == "__main__":
    _numbers = list(map(int, sys.argv[1:]))
    _low_channel = os.dup(_numbers[0])  # `select` cannot take a high number
    Reaper(_low_channel, list(zip(_numbers[1::2], _numbers[2::2], strict=True))).run()
