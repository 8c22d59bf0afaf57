"""The process that hosts torch's store for `StoreOnDemand`. Its standard input is the listening socket."""

import os
import signal

from rankrun.ranks.probes.server_main import ignore_job_signals

# Before this release of torch, only the older store server, which has no queues, accepts an open socket.
_LIBUV_TAKES_A_SOCKET = "2.8"


def main(port: str) -> None:
    ignore_job_signals()
    import torch.distributed

    _store = torch.distributed.TCPStore(
        "localhost",
        int(port),
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=os.dup(0),
        use_libuv=torch.__version__ >= _LIBUV_TAKES_A_SOCKET,
    )
    while True:
        signal.pause()
