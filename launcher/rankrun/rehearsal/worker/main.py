"""A rehearsed rank's entry point: sets the stage, runs the script, and says how it ended."""

import ast
import faulthandler
import json
import os
import runpy
import signal
import sys
import textwrap
import time
import traceback
from types import FrameType, ModuleType

from rankrun.inrank.call_sites import MACHINERY, OWN, kind_of
from rankrun.rehearsal.role import STOP_SIGNAL, Role
from rankrun.rehearsal.worker import jax, journal, rewriting, sandbox, torch
from rankrun.rehearsal.worker.sandbox import kernel

_LONGEST_SLEEP = 0.01
_MAX_REASON = 400


def main(role_text: str, kind: str, target: str, *arguments: str) -> None:
    journal.begin(role := Role(**json.loads(role_text)))
    kernel.die_with_the_parent()
    signal.signal(STOP_SIGNAL, _stop_here)
    faulthandler.register(STOP_SIGNAL, os.open(role.last_stack, os.O_WRONLY | os.O_CREAT), chain=True)
    sandbox.confine(role)
    torch.prepare(role)
    jax.prepare(role)
    rewriting.install()
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(min(float(seconds), _LONGEST_SLEEP))
    sys.argv = [target, *arguments]
    run = _run_module if kind == "module" else _run_script
    try:
        run(target)
    except SystemExit as leaving:
        if leaving.code not in (0, None):
            _end_with(leaving, f"exited with {leaving.code!r}")
    except BaseException as error:
        traceback.print_exception(error)
        if _is_rankruns(error):
            _end_with(error, f"met a fault in rankrun's own rehearsal: {type(error).__name__}: {error}")
        _end_with(error, f"raised {type(error).__name__}: {error}")
    _end("", [])


def _run_script(path: str) -> None:
    path = os.path.abspath(path)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    with open(path, "rb") as file:
        code = rewriting.compiled(ast.parse(file.read(), path), path)
    sys.modules["__main__"] = script = ModuleType("__main__")
    script.__file__ = path
    exec(code, vars(script))


def _run_module(name: str) -> None:
    sys.path.insert(0, os.getcwd())
    rewriting.also_rewrite(name.partition(".")[0])
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _is_rankruns(error: BaseException) -> bool:
    """Whether a stand-in for part of a framework missed something in this release of it."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    is_in_a_stand_in = innermost.f_code.co_filename.startswith((*jax.__path__, *torch.__path__))
    was_asked_by_the_script = innermost.f_code.co_name in ("__getattr__", "__getattribute__")
    return is_in_a_stand_in and isinstance(error, AttributeError) and not was_asked_by_the_script


def _end_with(error: BaseException, reason: str) -> None:
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)][::-1]
    if isinstance(error, SyntaxError) and error.filename:
        frames.insert(0, (error.filename, error.lineno or 1))
    own = [frame for frame in frames if kind_of(frame[0]) == OWN]
    shown = own or [frame for frame in frames if kind_of(frame[0]) != MACHINERY]
    _end(textwrap.shorten(reason, _MAX_REASON).removesuffix(":"), [f"{file}:{line}" for file, line in shown])


def _stop_here(signum: int, frame: FrameType | None) -> None:
    _end("was stopped", journal.site())


def _end(reason: str, site: list[str]) -> None:
    """With no clean-up: what the script has left running waits for peers that are not there."""
    journal.finish(reason, site)
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream and not stream.closed:
            stream.flush()
    os._exit(0)
