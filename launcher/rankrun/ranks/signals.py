"""Which signals the launcher takes, and what each means."""

import asyncio
import signal
from collections.abc import Callable, Iterable

# Schedulers send these as a warning; the job goes on.
_FORWARDED = {signal.SIGUSR1, signal.SIGUSR2}
_ALWAYS_ENDING = {signal.SIGTERM, signal.SIGINT}


def outlast_termination() -> None:
    """For when the verdict stands: srun may end all tasks once one exits, and would report that instead."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def listen(names: Iterable[str], end: Callable[[int], None], forward: Callable[[int], None]) -> None:
    ending = ({signal.Signals[name] for name in names} | _ALWAYS_ENDING) - _FORWARDED
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        ending.discard(signal.SIGHUP)
    loop = asyncio.get_running_loop()
    for signum in (ending | _FORWARDED) - {signal.SIGTERM}:
        loop.add_signal_handler(signum, end if signum in ending else forward, int(signum))

    def on_sigterm(signum: int, _: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(end, signum)

    # Not through the loop, which cannot let go of a signal without making it fatal for a moment.
    signal.signal(signal.SIGTERM, on_sigterm)
