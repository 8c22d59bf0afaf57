"""Captures what NCCL logs in a rank of the probe. The job's own ranks keep the user's settings."""

import os
import socket
from pathlib import Path

from rankrun_preflight.guard import Guard, debug
from rankrun_preflight.hardware import text_of


class NcclLog:
    """Sends NCCL's log to a file in memory. Make it before this process first uses NCCL."""

    def __init__(self) -> None:
        self._path = ""
        if pattern := os.environ.get("NCCL_DEBUG_FILE"):  # the user may want it to explain a failed probe
            if "%p" in pattern:  # any other file may be from an earlier process
                host = socket.gethostname().partition(".")[0]
                self._path = pattern.replace("%p", str(os.getpid())).replace("%h", host)
            return
        with Guard("the capture of NCCL's log"):
            self._path = f"/proc/self/fd/{os.memfd_create('nccl-log')}"
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,ENV", NCCL_DEBUG_FILE=self._path)

    def why_sockets(self) -> str:
        """See `rankrun_preflight.reachability.why_sockets`."""
        with Guard("the reading of NCCL's log"):
            if log := text_of(Path(self._path)):
                from rankrun_preflight.reachability import why_sockets

                debug("\n".join(line for line in log.splitlines() if "NET/" in line or "network" in line))
                return why_sockets(log, os.environ)
        return ""
