"""The process behind `StoreOnDemand`. Its standard input is the listening socket."""

import os
import signal

from rankrun.probes.sidecar_main import ignore_job_signals


def main(port: str) -> None:
    ignore_job_signals()
    from torch.distributed import TCPStore

    listener = os.dup(0)
    _store = TCPStore(
        "localhost", int(port), is_master=True, wait_for_workers=False, master_listen_fd=listener
    )
    while True:
        signal.pause()
