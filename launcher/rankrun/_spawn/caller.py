"""The part of `spawn` that runs in the calling process."""

import codecs
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from rankrun._spawn import pickling, rank_main
from rankrun._spawn.options import UNSUPPORTED_OPTIONS, as_words, check_timeout, environment
from rankrun.core.interpreter import argv_for
from rankrun_preflight.findings import Finding
from rankrun_preflight.guard import Guard
from rankrun_preflight.hardware import accelerators_present

_T = TypeVar("_T")
# In a finding's message, the traceback runs from the second line up to the paragraph about other ranks.
_TRACEBACK = re.compile(r"(?<=\n).*?(?=\n\nranks? \d|\Z)", re.DOTALL)
_START_METHODS = ("spawn", "fork", "forkserver")
_has_launched = threading.Event()


class SpawnError(RuntimeError):
    """Raised when the job is refused, or fails without an exception that could be raised instead.

    `report` is the job's report, as `--report` writes it.
    """

    def __init__(self, message: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = report or {}


def spawn(
    fn: Callable[..., _T],
    args: Iterable[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
    *,
    timeout: float | None = None,
    **options: Any,
) -> list[_T]:
    """Calls `fn(index, *args)` in `nprocs` new, checked and supervised ranks, and returns their results.

    `nprocs` defaults to the number of accelerators in this host, or 1. `options` are those of the `rankrun`
    command, such as `model="config.json"` or `flag={"fast": True}`. As with `xmp.spawn`, the call always
    waits for the ranks; `join`, `daemon` and `start_method` are accepted but have no effect.

    Ranks that still run `timeout` seconds after their start are stopped, and a `SpawnError` says where each
    of them was.

    If a rank fails with an exception, that exception is raised here. Its `__cause__` is a `SpawnError` with
    the rank's traceback. Inside a rank that rankrun has started, `fn` runs in the same process, and the list
    holds only that rank's result.
    """
    if nprocs is not None and (isinstance(nprocs, bool) or not isinstance(nprocs, int) or nprocs < 1):
        raise ValueError(f"nprocs must be None or a whole number from 1, not {nprocs!r}")
    if start_method not in _START_METHODS:
        raise ValueError(f"start_method must be one of {', '.join(_START_METHODS)}, not {start_method!r}")
    if misplaced := options.keys() & UNSUPPORTED_OPTIONS:
        raise ValueError(f"spawn does not take {min(misplaced)}: it runs fn on this host, in nprocs ranks")
    if not isinstance(options.get("on_event") or "", str | os.PathLike):
        raise ValueError("on_event must be a shell command, as one string; it gets each event as its input")
    check_timeout(timeout)
    if _runs_in_place(nprocs):
        if timeout and os.environ["RANK"] == "0":
            sys.stderr.write(
                f"rankrun: timeout={timeout} has no effect: spawn runs in this job's own ranks\n"
            )
        return _in_order([rank_main.call(fn, tuple(args))])
    with tempfile.TemporaryDirectory(prefix="rankrun-") as name:
        directory = Path(name)
        pickling.pack(fn, tuple(args), directory)
        # An option may hold a secret, so it must stay off the launcher's command line.
        words = list(as_words({**options, "nproc_per_node": nprocs}))
        (directory / "options").write_text(json.dumps([words, timeout]))
        _has_launched.set()
        return _results(directory, _launch(directory))


def _runs_in_place(nprocs: int | None) -> bool:
    """Whether this process is already a rank that should call the function itself."""
    if "RANKRUN_RUN_ID" not in os.environ or "RANK" not in os.environ:
        return False
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    if world_size == 1:
        # The only rank of a job may launch jobs of its own. It must then leave the devices free for them.
        return nprocs in (None, 1) and not _has_launched.is_set() and not (nprocs and accelerators_present())
    on_host = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if nprocs not in (None, world_size, on_host) and os.environ["RANK"] == "0":
        sys.stderr.write(
            f"rankrun: nprocs={nprocs} has no effect: spawn runs in this job's {world_size} ranks\n"
        )
    return True


def _launch(directory: Path) -> int:
    """Runs the launcher process, and returns its exit code."""
    argv = argv_for(sys.executable, "rankrun._spawn.launcher_main", str(os.getpid()), str(directory))
    # A notebook shows only what is written to `sys.stdout`, so a replaced stream is fed through a pipe.
    streams = ((sys.stdout, sys.__stdout__), (sys.stderr, sys.__stderr__))
    stdout, stderr = (subprocess.PIPE if ours and ours is not real else None for ours, real in streams)
    for ours, _ in streams:
        if ours:
            ours.flush()
    with subprocess.Popen(argv, env=environment(), stdout=stdout, stderr=stderr) as launcher:
        pipes = ((launcher.stdout, sys.stdout), (launcher.stderr, sys.stderr))
        copiers = [threading.Thread(target=_copy, args=pair, daemon=True) for pair in pipes if pair[0]]
        for copier in copiers:
            copier.start()
        try:
            return launcher.wait()
        except BaseException:
            launcher.terminate()
            launcher.wait()
            raise
        finally:
            launcher.kill()  # matters after a second interrupt; its reaper then kills the ranks
            for copier in copiers:
                copier.join()


def _copy(pipe: IO[bytes], stream: IO[str]) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while data := os.read(pipe.fileno(), 1 << 16):
        stream.write(decoder.decode(data))
        stream.flush()


def _results(directory: Path, exit_code: int) -> list[Any]:
    if (directory / "usage").exists():
        raise ValueError((directory / "usage").read_text())
    if not (directory / "report").exists():
        raise SpawnError(f"the launcher ended with status {exit_code}")
    report = json.loads((directory / "report").read_text())
    if report["outcome"] != "ok":
        raise _failure(directory, report)
    # A rank that ended with `sys.exit(0)` has no result.
    files = {rank: directory / f"result{rank}" for rank in range(report["run"]["world_size"])}
    return _in_order(
        pickle.loads(file.read_bytes()) if file.exists() else {rank: None} for rank, file in files.items()
    )


def _failure(directory: Path, report: dict[str, Any]) -> Exception:
    """Returns the exception of the rank that caused the failure if possible, or else a `SpawnError`."""
    cause, *others = (Finding(f["code"], f["severity"], f["message"], f["fix"]) for f in report["findings"])
    rank = _first_to_raise(directory, report["findings"][0]["ranks"]) if cause.code == "rank-raised" else None
    if rank is not None:
        # The traceback that the rank saved shows a notebook's source lines, and none of rankrun's frames.
        own = (directory / f"traceback{rank}").read_text("utf-8").rstrip()
        cause = replace(cause, message=_TRACEBACK.sub(lambda _: own, cause.message, 1))
    texts = (finding.render().removeprefix("rankrun: ") for finding in (cause, *others))
    error = SpawnError("\n\n".join(texts), report)
    if rank is None:
        return error
    with Guard("the rebuilding of the rank's exception"):  # its constructor may reject its own `args`
        raised, arguments = pickle.loads((directory / f"error{rank}").read_bytes())
        raised.args = arguments  # unpickling calls the constructor, which may format the message twice
        raised.__cause__ = error
        return cast(Exception, raised)
    return error


def _first_to_raise(directory: Path, ranks: Iterable[int]) -> int | None:
    files = {rank: file for rank in ranks if (file := directory / f"traceback{rank}").exists()}
    return min(files, key=lambda rank: files[rank].stat().st_mtime_ns, default=None)


def _in_order(results: Iterable[dict[int, _T]]) -> list[_T]:
    """Merges the ranks' results, each a dictionary by index, into one list."""
    by_index = {index: result for of_rank in results for index, result in of_rank.items()}
    return [by_index[index] for index in sorted(by_index)]
