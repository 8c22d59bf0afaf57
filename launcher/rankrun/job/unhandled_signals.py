"""Gathers the ranks that have no handler for a forwarded signal, so that one warning names them all."""

import asyncio
from collections.abc import Callable

from rankrun.core.rank_state import RankState
from rankrun.core.report import signal_name
from rankrun.diagnose.spawned import COMMAND
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_ranks

SIGNAL_UNHANDLED = "signal-unhandled"
# A scheduler's signal reaches all nodes within this time.
_GATHER_SECONDS = 0.5


class UnhandledSignals:
    """The sender may have signalled the ranks too. So a rank that exits meanwhile is left out, and nothing
    is said of a signal that has killed one.
    """

    def __init__(self, warn: Callable[[Finding], None]) -> None:
        self._warn = warn
        self._seen: set[tuple[int, int]] = set()
        self._fatal: set[int] = set()
        self._is_command = False
        self._pending: dict[int, set[int]] = {}  # the ranks, by signal

    def note(self, state: RankState) -> None:
        if state.returncode is not None:
            self._fatal.add(-state.returncode if state.returncode < 0 else state.returncode - 128)
            for ranks in self._pending.values():
                ranks.discard(state.rank)
        elif state.unhandled_signal and (key := (state.unhandled_signal, state.rank)) not in self._seen:
            self._seen.add(key)
            self._is_command = state.is_command
            if not self._pending:
                asyncio.get_running_loop().call_later(_GATHER_SECONDS, self.flush)
            self._pending.setdefault(state.unhandled_signal, set()).add(state.rank)

    def flush(self) -> None:
        for signum, ranks in self._pending.items():
            if not ranks or signum in self._fatal:
                continue
            who, numbers = (COMMAND, ()) if self._is_command else (name_ranks(ranks), tuple(sorted(ranks)))
            message = (
                f"did not forward {signal_name(signum)} to {who}: "
                "with no handler set, the signal would be fatal"
            )
            self._warn(Finding(SIGNAL_UNHANDLED, "warning", message, ranks=numbers))
        self._pending.clear()
