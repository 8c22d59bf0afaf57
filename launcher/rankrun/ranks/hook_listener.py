"""The agent's end of the hook that runs inside each Python rank (see inside/hook.py)."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import struct
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from rankrun.inrank.hook import GLIMPSE
from rankrun.watch.process import WatchedProcess
from rankrun_preflight.guard import Guard

_LONGEST_SOCKET_FOLDER = 70
_MAX_NEWS_BYTES = 4 << 20
# A rank that holds the GIL in native code cannot answer at all.
_INQUIRY_SECONDS = 1.0


@dataclass(frozen=True)
class News:
    """From one Python process, which is the rank itself or was started by its wrapper."""

    local_rank: int
    pid: int
    kind: Literal["began", "raised", "glimpse", "ended", "ledger", "gap"]
    type: str = ""
    traceback: str = ""
    whole: bool = True
    exit_code: int = 1
    caused_at: str = ""
    about_to_print: bool = False
    stack: str = ""
    descriptor: int = -1
    code: str = "watch-limited"
    text: str = ""
    spoils_ledger: bool = False


class HookListener:
    """`subject` finds or makes the watch's record of a process, from its local rank and its id.

    Raises OSError if there is nowhere to put its socket.
    """

    def __init__(
        self, on_news: Callable[[News], None], subject: Callable[[int, int], WatchedProcess]
    ) -> None:
        self._on_news, self._subject = on_news, subject
        self._watchers: dict[int, asyncio.StreamWriter] = {}
        self._awaited: set[int] = set()
        self._all_answered = asyncio.Event()
        self._connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
        short_enough = len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER
        self.folder = tempfile.mkdtemp(prefix="rankrun-", dir=None if short_enough else "/tmp")
        self._path = os.path.join(self.folder, "hook")
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self._path)
        listener.listen(socket.SOMAXCONN)
        self._server = asyncio.create_task(
            asyncio.start_unix_server(
                self._accept, sock=listener, limit=_MAX_NEWS_BYTES, backlog=socket.SOMAXCONN
            )
        )

    def variables(self, local_rank: int) -> dict[str, str]:
        return {"RANKRUN_HOOK": f"{local_rank}::{self._path}"}

    async def inquire(self) -> None:
        """Asks each living rank for a glimpse, and waits briefly for the answers."""
        self._awaited = set(self._watchers)
        self._all_answered.clear()
        for watcher in self._watchers.values():
            watcher.write(GLIMPSE)
        if self._awaited:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._all_answered.wait(), _INQUIRY_SECONDS)

    async def close(self) -> None:
        (await self._server).close()
        for writer in self._connections.values():
            writer.close()
        await asyncio.gather(*self._connections)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve(reader, writer))
        self._connections[task] = writer
        task.add_done_callback(self._connections.pop)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), Guard("reading from a rank's hook"):
            if not (greeting := (await reader.readline()).split()):  # it ended as it connected
                return
            local_rank, own_pid, purpose, *details = greeting
            pid = _pid_of(writer) or int(own_pid)
            if purpose == b"watch":
                primary, thread, main_thread, stacks = map(int, details)
                subject = self._subject(int(local_rank), pid)
                # In another pid namespace, its thread's number means nothing here.
                subject.connected(writer, thread * (pid == int(own_pid)), main_thread, stacks)
                with self._watching(int(local_rank), pid, writer) if primary else contextlib.nullcontext():
                    await subject.listen(reader)
                return
            news = News(int(local_rank), pid, **json.loads(await reader.readline()))
            if news.kind == "ledger":
                self._open_ledger(news)
                return
            if news.spoils_ledger and (book := self._subject(news.local_rank, pid).book):
                book.spoil()
            self._on_news(news)
            if news.kind != "gap":
                self._stop_awaiting(news.local_rank)

    def _open_ledger(self, news: News) -> None:
        try:
            self._subject(news.local_rank, news.pid).open_ledger(news.descriptor)
        except OSError as error:  # such as a process of another user, or one that may not be inspected
            text = f"collectives are not watched, since the ledger cannot be opened: {error.strerror}"
            self._on_news(News(news.local_rank, news.pid, "gap", text=text))

    @contextlib.contextmanager
    def _watching(self, local_rank: int, pid: int, writer: asyncio.StreamWriter) -> Iterator[None]:
        self._on_news(News(local_rank, pid, "began"))
        self._watchers[local_rank] = writer
        try:
            yield
        finally:
            self._on_news(News(local_rank, pid, "ended"))
            if self._watchers.get(local_rank) is writer:
                del self._watchers[local_rank]
                self._stop_awaiting(local_rank)

    def _stop_awaiting(self, local_rank: int) -> None:
        self._awaited.discard(local_rank)
        if not self._awaited:
            self._all_answered.set()


def _pid_of(writer: asyncio.StreamWriter) -> int:
    """As this host numbers it, also for a process in a container."""
    if not hasattr(socket, "SO_PEERCRED"):
        return 0
    credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])
