"""The signals that the launcher handles: which end the job, and which are forwarded to the ranks."""

import asyncio
import signal
from collections.abc import Callable, Iterable

# Schedulers send these as a warning; the job goes on.
_FORWARDED = {signal.SIGUSR1, signal.SIGUSR2}
_ALWAYS_ENDING = {signal.SIGTERM, signal.SIGINT}


def ignore_sigterm() -> None:
    """Ignores SIGTERM once the outcome is decided.

    srun may terminate all tasks as soon as one exits, and would then report that signal instead of our exit
    code.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def listen(names: Iterable[str], end: Callable[[int], None], forward: Callable[[int], None]) -> None:
    """Calls `end` for the signals in `names`, SIGTERM and SIGINT, and `forward` for SIGUSR1 and SIGUSR2."""
    ending = ({signal.Signals[name] for name in names} | _ALWAYS_ENDING) - _FORWARDED
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        ending.discard(signal.SIGHUP)
    loop = asyncio.get_running_loop()
    for signum in (ending | _FORWARDED) - {signal.SIGTERM}:
        loop.add_signal_handler(signum, end if signum in ending else forward, int(signum))

    def on_sigterm(signum: int, _: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(end, signum)

    # SIGTERM bypasses the event loop, which cannot remove a handler without making the signal fatal for a
    # moment.
    signal.signal(signal.SIGTERM, on_sigterm)
