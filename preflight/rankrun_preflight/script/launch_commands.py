"""Advice for a command line that names another launcher, or Python, where the script belongs."""

import os
import re
import shlex
from collections.abc import Sequence

# These start their own ranks, so they go behind `rankrun wrap`.
_WRAPPED = (
    "accelerate",
    "axolotl",
    "composer",
    "deepspeed",
    "fabric",
    "llamafactory-cli",
    "swift",
    "trl",
    "tune",
)
# These start a rankrun for each task, so they go in front of it.
_IN_FRONT = ("mpiexec", "mpirun", "srun")


def advice_on_command(words: Sequence[str], options: Sequence[str] = ()) -> str:
    """The fix if the first word is such a command, or else an empty string. `options` came before it."""
    program, *rest = words
    name = os.path.basename(program)
    wrapped = f"put wrap right after rankrun, as in: {shlex.join(['rankrun', 'wrap', *words])}"
    if any(word.startswith("-") for word in options):
        wrapped += "\nGive the ranks and hosts in that launcher's options, and put other options after wrap."
    if program == "wrap" and rest:
        return f"put the options after wrap, as in: {shlex.join(['rankrun', 'wrap', *options, *rest])}"
    if name in _WRAPPED:
        return f"{name} starts the ranks itself, so {wrapped}"
    if name in _IN_FRONT:
        return f"put {name} and its options in front, as in: {name} rankrun train.py"
    if name == "torchrun":
        return f"rankrun takes the place of torchrun, as in: {shlex.join(['rankrun', *options, *rest])}"
    if not re.fullmatch(r"python[0-9.]*", name):
        return ""
    match rest[1:] if rest[:1] == ["-u"] else rest:
        case ["-m", "torch.distributed.run", *arguments]:
            return advice_on_command(["torchrun", *arguments], options)
        case ["-m", "torch.distributed.launch" | "accelerate.commands.launch" as module, *_]:
            return f"{module} starts the ranks itself, so {wrapped}"
        case [first, *_] as arguments if first == "-m" or not first.startswith("-"):
            right = shlex.join(["rankrun", *options, *arguments])
            return f"leave out {program} and keep the rest, as in: {right}"
    return f"add --no-python, as in: {shlex.join(['rankrun', *options, '--no-python', *words])}"
