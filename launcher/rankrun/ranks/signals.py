"""The signals that the launcher handles: which end the job, and which are forwarded to the ranks."""

import asyncio
import signal
from collections.abc import Callable, Iterable

# Schedulers send these as a warning; the job goes on.
FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)
_ALWAYS_ENDING = {signal.SIGTERM, signal.SIGINT}

# Signal handlers belong to the process, and so do these.
_observers: list[Callable[[int], None]] = []
_observed: set[int] = set()


def observe(observer: Callable[[int], None]) -> None:
    """Has a later `listen` also tell `observer` of each signal, and of SIGCONT."""
    _observers.append(observer)


def observed() -> list[int]:
    """The signals of which an observer is told."""
    return sorted(_observed)


def ignore_sigterm() -> None:
    """Ignores SIGTERM once the outcome is decided.

    srun may terminate all tasks as soon as one exits, and would then report that signal instead of our exit
    code.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def listen(names: Iterable[str], end: Callable[[int], None], forward: Callable[[int], None]) -> None:
    """Calls `end` for the signals in `names`, SIGTERM and SIGINT, and `forward` for SIGUSR1 and SIGUSR2."""
    ending = ({signal.Signals[name] for name in names} | _ALWAYS_ENDING).difference(FORWARDED)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        ending.discard(signal.SIGHUP)
    loop = asyncio.get_running_loop()

    def handle(signum: int) -> None:
        for observer in _observers:
            observer(signum)
        if signum in ending:
            end(signum)
        elif signum in FORWARDED:
            forward(signum)

    handled = {*ending, *FORWARDED, *([signal.SIGCONT] if _observers else [])}
    _observed.update(map(int, handled))
    for signum in handled - {signal.SIGTERM}:
        loop.add_signal_handler(signum, handle, int(signum))

    def on_sigterm(signum: int, _: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(handle, signum)

    # SIGTERM bypasses the event loop, which cannot remove a handler without making the signal fatal for a
    # moment.
    signal.signal(signal.SIGTERM, on_sigterm)
