"""Marker files, which show that a folder can be written and which hosts share it."""

import errno
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

TOKEN = re.compile(r"[0-9a-f]{16}")
# An empty file would still fit on a full disk.
_MARKER_BYTES = 64 << 10
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class FolderFacts:
    """`reason` explains any state but "writable"."""

    path: str
    state: Literal["writable", "unwritable", "full", "unknown"]
    reason: str = ""
    free_bytes: int | None = None


class Markers:
    """One node's markers. A folder that is still to be made is stood in for by its nearest parent."""

    def __init__(self, token: str, node_rank: int) -> None:
        if not TOKEN.fullmatch(token):
            raise ValueError("malformed marker")
        self._token, self._node_rank = token, node_rank
        self._written: set[str] = set()
        self._removed = False

    def write(self, folder: str) -> FolderFacts:
        if "://" in folder:
            return FolderFacts(folder, "unknown", "it is no folder of the file system")
        home = _nearest_existing(folder)
        marker = self._marker(home, self._node_rank)
        try:
            # Two of the folders may be one.
            with suppress(FileExistsError), open(marker, "xb") as file:
                self._written.add(marker)
                file.write(bytes(_MARKER_BYTES))
        except OSError as error:
            reason = error.strerror or "it cannot be written"
            if not os.path.lexists(os.path.expanduser(folder)):
                reason = f"it cannot be made in {home}: {reason}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return FolderFacts(folder, "full", reason)
            # The job may outlast a passing fault of ours or of the server.
            passing = error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ETIMEDOUT)
            return FolderFacts(folder, "unknown" if passing else "unwritable", reason)
        finally:
            if self._removed:  # the check went on without waiting for this slow disk
                self.remove()
        return FolderFacts(folder, "writable", free_bytes=_free_bytes(home))

    def seek(self, folder: str, peers: Sequence[int], seconds: float) -> tuple[int, ...]:
        """The peers whose markers show within `seconds`, which allow for a client's cache."""
        deadline, unseen = time.monotonic() + seconds, set(peers)
        while True:
            home = _nearest_existing(folder)
            with suppress(OSError):
                os.scandir(home).close()  # opening a folder makes NFS ask the server again
            unseen = {peer for peer in unseen if not os.path.lexists(self._marker(home, peer))}
            if not unseen or time.monotonic() >= deadline:
                return tuple(peer for peer in peers if peer not in unseen)
            time.sleep(_POLL_SECONDS)

    def remove(self) -> None:
        self._removed = True
        for marker in list(self._written):
            with suppress(OSError):
                os.unlink(marker)

    def _marker(self, home: str, node_rank: int) -> str:
        return os.path.join(home, f".rankrun-{self._token}-{node_rank:d}")


def _nearest_existing(folder: str) -> str:
    path = os.path.join(os.getcwd(), os.path.expanduser(folder)).rstrip("/") or "/"
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _free_bytes(folder: str) -> int | None:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return None
    blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    return blocks * disk.f_frsize if disk.f_blocks else None  # a mounted bucket may report no size
