"""Relays each rank's output to its log files and, in whole lines, to the console.

Each relay has its own thread, so a slow disk or reader blocks the rank that writes to it, and never the
launcher.
"""

import asyncio
import contextlib
import fcntl
import os
import re
import select
import termios
import threading
import time
import tty
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from string import Template

from rankrun.core.plan import STDERR, STDOUT, Plan
from rankrun.core.tracebacks import strip_decorations
from rankrun.ranks.output.console import Console, Consoles
from rankrun.ranks.output.log_files import LogDirectory, LogFile
from rankrun_preflight.guard import Guard

# How long an unfinished line is held back. Someone may be waiting to see a prompt or a progress bar, but any
# other line is better late than split.
_INTERACTIVE_HOLD_SECONDS = 0.1
_FILE_HOLD_SECONDS = 10.0
_LONGEST_HELD = 64 << 20
_PROMPT = re.compile(rb"(\(Pdb\+*\)|pdb>|>>>|\?|\[[yY]/[nN]\]:?) $")
_QUESTION = re.compile(rb"[?:>\])] ?$")
_REDRAW = re.compile(rb"\r(?=[^\r\n])")
_TAIL_BYTES = 8192
_IDLE_SECONDS = 0.5
# A rank that floods its output is read in batches, because waking for each write would use a whole CPU core.
_FLOOD_READS, _FLOOD_GAP_SECONDS, _BATCH_SECONDS, _BATCH_BYTES = 200, 0.002, 0.002, 1 << 15
_DEFAULT_PREFIX = "[${role_name}${local_rank}]:"


class TracebackFilter:
    """Keeps a rank's traceback off the console, so that the diagnosis can show it once for all ranks.

    The hook announces the text before Python prints it. Only lines that match it, in order, are held back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._expected: deque[str] = deque()
        self._held: list[bytes] = []
        self._unwanted: list[deque[str]] = []

    def drop(self, traceback: str) -> None:
        """Keeps one more traceback off the console for good. A rank's children may print several at once."""
        with self._lock:
            self._unwanted.append(_lines_of(traceback))

    def expect(self, traceback: str) -> None:
        with self._lock:
            self._expected = _lines_of(traceback)

    def filter(self, lines: bytes) -> bytes:
        """Returns those of the complete `lines` that are not part of the traceback."""
        with self._lock:
            if not (self._expected or self._unwanted):
                return lines
            return b"".join(self._filter_line(line + b"\n") for line in lines.split(b"\n")[:-1])

    def release(self) -> bytes:
        with self._lock:
            held, self._held = self._held, []
            self._expected.clear()
            return b"".join(held)

    def _filter_line(self, line: bytes) -> bytes:
        text = strip_decorations(line.decode(errors="replace"))[:-1]
        if self._is_unwanted(text):
            return b""
        if not self._expected:
            return line
        if text == self._expected[0]:
            self._expected.popleft()
        elif text.endswith(self._expected[0]) and not self._held:
            self._expected.popleft()
            return line  # it began on the line of a progress bar
        elif text.strip() or not self._held:
            return line
        self._held.append(line)
        return b""

    def _is_unwanted(self, text: str) -> bool:
        if not (lines := next((each for each in self._unwanted if each[0] == text), None)):
            return False
        lines.popleft()
        self._unwanted = [each for each in self._unwanted if each]
        return True


def _lines_of(traceback: str) -> deque[str]:
    return deque(line for line in traceback.split("\n") if line.strip())


@dataclass(frozen=True)
class Route:
    """Where one stream goes.

    If it is not `shown`, it reaches the console only when its `log` cannot be written.
    """

    console: Console
    shown: bool = True
    log: LogFile | None = None
    prefix: bytes = b""
    filtered_log: LogFile | None = None
    filters: tuple[bytes, ...] = ()


class Relay:
    """Copies one stream from a pipe or a pseudo-terminal, whose other side is `rank_end`, along its route.

    `tail` holds the last bytes that the rank wrote.
    """

    def __init__(self, route: Route) -> None:
        self.route = route
        self.traceback_filter = TracebackFilter()
        self.tail = b""
        self._held = bytearray()
        self._held_since = 0.0
        self._line_is_open = False
        self._last_shown = b"\n"
        self._ending = self._hands_over = False
        # A rank that would have written to a terminal still sees one, for colors and the width of progress
        # bars.
        self._is_terminal = route.console.is_terminal and route.shown and route.log is None
        self._source, self.rank_end = self._open_channel()
        self.copy_window_size()
        self._muted = False
        self._quick_reads, self._last_read = 0, 0.0
        self._threads: list[threading.Thread] = []
        self._in_thread(self._run)

    def copy_window_size(self) -> None:
        if self._is_terminal and not self._ending:
            with contextlib.suppress(OSError):
                size = fcntl.ioctl(self.route.console.descriptor, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self._source, termios.TIOCSWINSZ, size)

    def end_when_drained(self) -> None:
        """Stops once nothing is left to read, without waiting for a writer that could not be killed."""
        self._ending = True

    def hand_over(self) -> None:
        """Leaves the copying to a process that outlives the launcher, so that no writer gets SIGPIPE."""
        self._hands_over = True

    def mute(self) -> None:
        """Keeps what the rank writes from now on off the console, unless earlier output is still unread."""
        with contextlib.suppress(OSError):
            self._muted = not self._ending and not any(fcntl.ioctl(self._source, termios.FIONREAD, bytes(4)))

    @property
    def drained(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def release_traceback(self) -> None:
        if held := self.traceback_filter.release():
            text = _prefix_lines(held, self.route.prefix)
            self._in_thread(lambda: self.route.console.write(self.traceback_filter, text))

    def _in_thread(self, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, daemon=True))
        self._threads[-1].start()

    def _open_channel(self) -> tuple[int, int]:
        if self._is_terminal:
            with contextlib.suppress(OSError, termios.error):
                ours, theirs = os.openpty()
                tty.setraw(theirs)  # the real terminal translates newlines
                return ours, theirs
        return os.pipe()

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._source, select.POLLIN)
        while not self._hands_over:
            due = self._held_since + self._hold_seconds() - time.monotonic() if self._held else _IDLE_SECONDS
            ending = self._ending
            if poller.poll(1000 * max(0, min(due, _IDLE_SECONDS))):
                muted = self._muted
                try:
                    chunk = os.read(self._source, 1 << 16)
                except OSError:  # this is how a pseudo-terminal signals end of file
                    break
                if not chunk:
                    break
                self._take(chunk, muted)
                self._batch_if_flooded(len(chunk))
            elif ending:
                break
            elif due <= 0:
                self._show_held()
        self._ending = True
        self._show_held()
        self.route.console.finish(self)
        if self._hands_over:
            self._start_cat()
        os.close(self._source)
        if self.route.log:
            self.route.log.close()

    def _start_cat(self) -> None:
        streams = [
            (os.POSIX_SPAWN_DUP2, self._source, 0),
            (os.POSIX_SPAWN_DUP2, self.route.console.descriptor, 1),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),  # a pseudo-terminal ends with an error
        ]
        with Guard("the output of the processes that are left running"):
            # Its own process group keeps it from a Ctrl-C that is meant for the next command.
            os.posix_spawnp("cat", ["cat"], {}, file_actions=streams, setpgroup=0)

    def _batch_if_flooded(self, size: int) -> None:
        is_quick = time.monotonic() - self._last_read < _FLOOD_GAP_SECONDS
        self._quick_reads = self._quick_reads + 1 if is_quick else 0
        if self._quick_reads > _FLOOD_READS and size < _BATCH_BYTES and not self._is_terminal:
            time.sleep(_BATCH_SECONDS)
        self._last_read = time.monotonic()

    def _hold_seconds(self) -> float:
        if self.route.console.is_terminal:
            return 0 if self._line_is_open else _INTERACTIVE_HOLD_SECONDS
        end = self._held[-4096:]
        awaited = b"\r" in end or _PROMPT.search(end) or (_QUESTION.search(end) and os.isatty(0))
        return _INTERACTIVE_HOLD_SECONDS if awaited else _FILE_HOLD_SECONDS

    def _take(self, chunk: bytes, muted: bool) -> None:
        self.tail = (self.tail + chunk[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        log_failed = self.route.log is not None and not self.route.log.write(chunk)
        if muted or not (self.route.shown or log_failed):
            self._show_held()
            return
        end = chunk.rfind(b"\n") + 1
        if end:
            lines = bytes(self._held) + chunk[:end]
            self._held.clear()
            self._copy_matches(lines)
            self._show(self.traceback_filter.filter(lines))
        if not self._held:
            self._held_since = time.monotonic()
        self._held += chunk[end:]
        if len(self._held) > _LONGEST_HELD:
            self._show_held()

    def _show_held(self) -> None:
        self._show(bytes(self._held))
        self._held.clear()

    def _show(self, text: bytes) -> None:
        if not text:
            return
        if prefix := self.route.prefix:
            continues = self._line_is_open and (self._last_shown != b"\r" or text[:1] in b"\r\n")
            self._last_shown = text[-1:]
            text = _prefix_lines(text, prefix)
            if continues:
                text = text[len(prefix) :]
        self._line_is_open = not text.endswith(b"\n")
        self.route.console.write(self, text)

    def _copy_matches(self, lines: bytes) -> None:
        route = self.route
        if route.filtered_log and any(needle in lines for needle in route.filters):
            matches = (line for line in lines.split(b"\n")[:-1] if any(n in line for n in route.filters))
            route.filtered_log.write(b"".join(route.prefix + line + b"\n" for line in matches))


def _prefix_lines(text: bytes, prefix: bytes) -> bytes:
    """Adds the prefix to each line, and to each redraw of a progress bar."""
    if b"\r" in text:
        text = _REDRAW.sub(lambda _: b"\r" + prefix, text)
    return prefix + text[:-1].replace(b"\n", b"\n" + prefix) + text[-1:]


@dataclass(frozen=True)
class RankOutput:
    stdout: Relay
    stderr: Relay

    @property
    def relays(self) -> set[Relay]:
        return {self.stdout, self.stderr}


class AttemptOutput:
    """The relays of one attempt's ranks, as `--redirects`, `--tee` and the filters ask for."""

    def __init__(
        self, plan: Plan, first_rank: int, attempt: int, logs: LogDirectory, consoles: Consoles
    ) -> None:
        self._plan, self._attempt, self._logs, self._consoles = plan, attempt, logs, consoles
        self._filtered = {stream: logs.filtered_log(attempt, stream) for stream in plan.output.filters}
        self.ranks = [self._connect(first_rank + local, local) for local in range(plan.nproc)]
        self._relays = [relay for rank in self.ranks for relay in rank.relays]

    def copy_window_size(self) -> None:
        for relay in self._relays:
            relay.copy_window_size()

    async def drained(self) -> None:
        for relay in self._relays:
            relay.end_when_drained()
        while not all(relay.drained for relay in self._relays):
            await asyncio.sleep(0.005)
        for log in filter(None, self._filtered.values()):
            log.close()

    def _connect(self, rank: int, local_rank: int) -> RankOutput:
        stdout, stderr = (self._route(rank, local_rank, stream) for stream in (STDOUT, STDERR))
        if stdout == stderr and stdout.shown:  # one pipe keeps the order of the two streams
            both = Relay(stdout)
            return RankOutput(both, both)
        return RankOutput(Relay(stdout), Relay(stderr))

    def _route(self, rank: int, local_rank: int, stream: int) -> Route:
        output = self._plan.output
        teed = output.tee.includes(local_rank, stream)
        logged = teed or output.redirects.includes(local_rank, stream)
        log = self._logs.rank_log(self._attempt, local_rank, stream) if logged else None
        wanted = output.shown_ranks is None or local_rank in output.shown_ranks
        template = self._plan.environment.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or _DEFAULT_PREFIX
        prefix = Template(template).safe_substitute(
            role_name=self._plan.role, rank=rank, local_rank=local_rank
        )
        return Route(
            console=self._consoles.stdout if stream == STDOUT else self._consoles.stderr,
            shown=wanted and (teed or log is None),
            log=log,
            prefix=os.fsencode(prefix) if logged else b"",
            filtered_log=self._filtered.get(stream),
            filters=tuple(map(os.fsencode, output.filters.get(stream, ()))),
        )
