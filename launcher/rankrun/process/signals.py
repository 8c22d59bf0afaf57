"""Which signals the launcher takes, and what each means."""

import asyncio
import signal
from collections.abc import Callable, Iterable

# Schedulers send these as a warning; the job goes on.
_FORWARDED = {signal.SIGUSR1, signal.SIGUSR2}
_ALWAYS_ENDING = {signal.SIGTERM, signal.SIGINT}


def outlast_termination() -> None:
    """For when the verdict stands: srun may end all tasks once one exits, and would report that instead."""
    asyncio.get_running_loop().remove_signal_handler(signal.SIGTERM)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def listen(names: Iterable[str], end: Callable[[int], None], forward: Callable[[int], None]) -> None:
    ending = ({signal.Signals[name] for name in names} | _ALWAYS_ENDING) - _FORWARDED
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        ending.discard(signal.SIGHUP)
    loop = asyncio.get_running_loop()
    for signum in ending | _FORWARDED:
        loop.add_signal_handler(signum, end if signum in ending else forward, int(signum))
