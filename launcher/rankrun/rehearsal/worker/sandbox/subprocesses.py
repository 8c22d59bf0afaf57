"""Limits the programs that a rehearsed script starts. They see the real files, not the overlay."""

import errno
import os
import re
import shlex
from functools import partial, wraps
from typing import Any

from rankrun.rehearsal.worker import recorder
from rankrun.rehearsal.worker.imports import after_import
from rankrun.rehearsal.worker.sandbox import files, overlay

_JOB_COMMANDS = "sbatch scancel scontrol srun salloc qsub qdel bsub bkill kubectl docker ssh".split()
_STUB_SCRIPT = '#!/bin/sh\necho "A rehearsal does not run ${0##*/}" >&2\nexit 1\n'

# Libraries run these to learn about the machine and the git checkout.
_READ_ONLY_COMMANDS = re.compile(
    r"(uname|hostname|nproc|lscpu|free|df|which|whoami|id|echo|true|ls|cat|getconf|file -b|ldconfig -p"
    r"|nvidia-smi( -L| -q| --query\S+| --format\S+)*$|git (rev-parse|describe)|\S+ --version$)( |$)"
)
_SHELL_SYNTAX = re.compile(r"[;&|<>`$*?(){}~#\n]")


def mask_job_commands(directory: str) -> None:
    """Puts failing stubs for job commands first on PATH.

    Only installed commands get a stub, because libraries take their presence to mean a cluster.
    """
    path = os.get_exec_path()
    for name in _JOB_COMMANDS:
        if any(os.access(f"{path_entry}/{name}", os.X_OK) for path_entry in path):
            os.makedirs(directory, exist_ok=True)
            with open(f"{directory}/{name}", "w") as stub:
                stub.write(_STUB_SCRIPT)
            os.chmod(stub.name, 0o700)
    if os.path.isdir(directory):
        os.environ["PATH"] = os.pathsep.join([directory, *path])


def install(allowlist_only: bool) -> None:
    """Patches the ways to start a program. With `allowlist_only`, only read-only commands may run."""
    system = os.system
    vars(os)["system"] = wraps(system)(lambda command: system(_filter(command, True, None, allowlist_only)))
    after_import("subprocess", partial(_patch_subprocess, allowlist_only))
    if allowlist_only:
        for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
            setattr(os, name, _only_if_read_only(getattr(os, name)))


def _patch_subprocess(allowlist_only: bool, subprocess: Any) -> None:
    execute = subprocess.Popen._execute_child
    parameters = execute.__code__.co_varnames[1:]

    def execute_filtered(self: Any, *arguments: Any) -> None:
        call = dict(zip(parameters, arguments, strict=False))
        is_one_word = isinstance(call["args"], str | bytes | os.PathLike)
        command = call["args"] if is_one_word else list(call["args"])
        call["args"] = _filter(command, call["shell"], call["cwd"], allowlist_only)
        if call["cwd"] is not None:
            call["cwd"] = files.openable_location(overlay.find(call["cwd"]))
        execute(self, *call.values())

    subprocess.Popen._execute_child = execute_filtered
    if allowlist_only:  # otherwise posix_spawn would deny the shell that runs an allowed command
        subprocess._USE_POSIX_SPAWN = False


def _filter(command: Any, uses_shell: bool, cwd: Any, allowlist_only: bool) -> Any:
    """The command to run in place of the script's. Raises OSError if none may run."""
    words = _words(command, uses_shell)
    if _emulate_mkdir(words, os.fsdecode(cwd or "")):
        return "true"
    if words and words[0] in _JOB_COMMANDS:
        recorder.note(f"{words[0]} was not run")
        return "false"
    if allowlist_only:
        _require_read_only(words, command)
    return command


def _only_if_read_only(start: Any) -> Any:
    @wraps(start)
    def checked(program: Any, arguments: Any, *rest: Any, **options: Any) -> Any:
        _require_read_only(_words([program, *arguments[1:]], False), program)
        return start(program, arguments, *rest, **options)

    return checked


def _require_read_only(words: list[str], command: Any) -> None:
    if not _READ_ONLY_COMMANDS.match(" ".join(words)):
        reason = "Without Landlock, a rehearsal starts no program that could write to a real file"
        raise OSError(errno.EACCES, reason, words[0] if words else command)


def _words(command: Any, uses_shell: bool) -> list[str]:
    """The program's name and arguments, or nothing for a command line that only a shell could parse."""
    words = [os.fsdecode(word) for word in (command if isinstance(command, list) else [command])]
    if uses_shell and words:
        if _SHELL_SYNTAX.search(words[0]):
            return []
        try:
            words = shlex.split(words[0])
        except ValueError:  # unbalanced quotes
            return []
    return [os.path.basename(words[0]), *words[1:]] if words else []


def _emulate_mkdir(words: list[str], cwd: str) -> bool:
    """Carries out a plain `mkdir` in the overlay, and returns whether the command was one.

    Many scripts create their output directory through a shell, and would otherwise fail on their first write.
    """
    directories = [word for word in words[1:] if word not in ("-p", "--parents")]
    if words[:1] != ["mkdir"] or any(word.startswith("-") for word in directories):
        return False
    for directory in directories:
        os.makedirs(os.path.join(cwd, directory), exist_ok=True)
    return True
