"""Gives each worker of a DataLoader the hook's thread, so that a stall can be traced to its line.

Other child processes get none: a second thread would break calls such as `unshare`, which sandboxes make.
"""

from ... import hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def adapt(signal_handling: "Any") -> None:
    """Every worker first sets its signal handlers, whether it was forked or spawned."""
    set_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers_and_connect(*arguments: object) -> object:
        hook.connect_worker()
        return set_handlers(*arguments)

    signal_handling._set_worker_signal_handlers = set_handlers_and_connect
