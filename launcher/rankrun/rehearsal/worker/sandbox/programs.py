"""What a rehearsed script may do with other programs, which see the real files and not the shadow."""

import errno
import os
import re
import shlex
from contextlib import suppress
from functools import wraps
from typing import Any

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.imports import after_import
from rankrun.rehearsal.worker.sandbox import overlay, reading

_JOB_COMMANDS = "sbatch scancel scontrol srun salloc qsub qdel bsub bkill kubectl docker ssh".split()
_REFUSAL = '#!/bin/sh\necho "A rehearsal does not run ${0##*/}" >&2\nexit 1\n'

# Libraries ask these about the machine and the checkout.
_ONLY_LOOKS = re.compile(
    r"(uname|hostname|nproc|lscpu|free|df|which|whoami|id|echo|true|ls|cat|getconf|file -b|ldconfig -p"
    r"|nvidia-smi( -L| -q| --query\S+| --format\S+)*$|git (rev-parse|describe)|\S+ --version$)( |$)"
)
_SHELL_SYNTAX = re.compile(r"[;&|<>`$*?(){}~#\n]")


def mask_job_commands(folder: str) -> None:
    """Only those that are installed, since libraries take their presence to mean a cluster."""
    path = os.get_exec_path()
    for name in _JOB_COMMANDS:
        if any(os.access(f"{place}/{name}", os.X_OK) for place in path):
            os.makedirs(folder, exist_ok=True)
            with open(f"{folder}/{name}", "w") as mask:
                mask.write(_REFUSAL)
            os.chmod(mask.name, 0o700)
    if os.path.isdir(folder):
        os.environ["PATH"] = os.pathsep.join([folder, *path])


def install(refuses_unknown: bool) -> None:
    def vet(command: Any, is_for_shell: bool, cwd: Any = None) -> Any:
        """Returns the command to run in its place."""
        words = _words(command, is_for_shell)
        if _made_folders(words, os.fsdecode(cwd or "")):
            return "true"
        if words and words[0] in _JOB_COMMANDS:
            journal.note(f"{words[0]} was not run")
            return "false"
        if refuses_unknown:
            _require_harmless(words, command)
        return command

    def adapt_subprocess(subprocess: Any) -> None:
        execute = subprocess.Popen._execute_child
        parameters = execute.__code__.co_varnames[1:]

        def execute_vetted(self: Any, *arguments: Any) -> None:
            call = dict(zip(parameters, arguments, strict=False))
            is_one_word = isinstance(call["args"], str | bytes | os.PathLike)
            call["args"] = vet(
                call["args"] if is_one_word else list(call["args"]), call["shell"], call["cwd"]
            )
            if call["cwd"] is not None:
                call["cwd"] = reading.enterable(overlay.find(call["cwd"]))
            execute(self, *call.values())

        subprocess.Popen._execute_child = execute_vetted
        if refuses_unknown:  # or the shell of a vetted line would be vetted in turn
            subprocess._USE_POSIX_SPAWN = False

    system = os.system
    vars(os)["system"] = wraps(system)(lambda command: system(vet(command, True)))
    after_import("subprocess", adapt_subprocess)
    if refuses_unknown:
        for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
            setattr(os, name, _only_if_harmless(getattr(os, name)))


def _only_if_harmless(start: Any) -> Any:
    @wraps(start)
    def vetted(program: Any, arguments: Any, *rest: Any, **options: Any) -> Any:
        _require_harmless(_words([program, *arguments[1:]], False), program)
        return start(program, arguments, *rest, **options)

    return vetted


def _require_harmless(words: list[str], command: Any) -> None:
    if not _ONLY_LOOKS.match(" ".join(words)):
        reason = "Without Landlock, a rehearsal starts no program that could write to a real file"
        raise OSError(errno.EACCES, reason, words[0] if words else command)


def _words(command: Any, is_for_shell: bool) -> list[str]:
    """No words, for a line that takes a shell to understand."""
    words = [os.fsdecode(word) for word in (command if isinstance(command, list) else [command])]
    if is_for_shell and words:
        line, words = words[0], []
        with suppress(ValueError):
            words = [] if _SHELL_SYNTAX.search(line) else shlex.split(line)
    return [os.path.basename(words[0]), *words[1:]] if words else []


def _made_folders(words: list[str], cwd: str) -> bool:
    """Many scripts make their output folder with a shell, and would fail at their first write to it."""
    folders = [word for word in words[1:] if word not in ("-p", "--parents")]
    if words[:1] != ["mkdir"] or any(word.startswith("-") for word in folders):
        return False
    for folder in folders:
        os.makedirs(os.path.join(cwd, folder), exist_ok=True)
    return True
