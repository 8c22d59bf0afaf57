"""Warns of what DeepSpeed's launcher or torch.distributed.launch would give a job, and rankrun does not."""

import os
import re
import shlex
from collections.abc import Iterator

from rankrun_preflight.findings import Finding
from rankrun_preflight.known_issues.facts import Facts, Job, named_arguments, setting_name
from rankrun_preflight.redaction import Redactor
from rankrun_preflight.script import find_local_rank_option
from rankrun_preflight.userfiles import UnreadableFileError, read_text

_DEEPSPEED_ARGUMENTS = {"deepspeed", "deepspeed_config"}
# A value may be in quotes, and a comment may follow it.
_ASSIGNMENT = re.compile(r"""(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(["']?)(.*?)\2(?:\s*(?<=\s)#.*)?""")
_MAX_VARIABLES = 12


def missing_from_launch(job: Job, facts: Facts) -> Iterator[Finding]:
    """A program has no sources. It may be such a launcher itself, or a wrapper that does the same."""
    if not job.sources or job.nnodes * job.nproc == 1:
        return
    given = {setting_name(name) for name, _ in named_arguments(job.arguments)}
    uses_deepspeed = "deepspeed" in job.imports or not given.isdisjoint(_DEEPSPEED_ARGUMENTS)
    if "local_rank" not in given:
        yield from _local_rank(job, facts, uses_deepspeed)
    if uses_deepspeed:
        yield from _deepspeed_env(job, facts.redactor)


def _local_rank(job: Job, facts: Facts, uses_deepspeed: bool) -> Iterator[Finding]:
    option = find_local_rank_option(facts.sources.texts)
    if option is None or (option.default == "0" and job.nproc == 1):
        return
    launcher = "DeepSpeed's launcher" if uses_deepspeed else "torch.distributed.launch"
    message = (
        f"the script's {option.spelling} will be {option.default} on every rank\n"
        f"{option.declared} takes that option, and {option.used} uses its value.\n"
        f"{launcher} passes it to each rank. Like torchrun, rankrun sets only the variable LOCAL_RANK."
    )
    fix = f"add '{option.spelling}=${{local_rank}}' to the script's arguments, with the quotes"
    fix += ", or launch with rankrun wrap deepspeed." if uses_deepspeed else "."
    yield Finding("local-rank-not-passed", "warning", message, fix, locations=(option.used, option.declared))


def _deepspeed_env(job: Job, redactor: Redactor) -> Iterator[Finding]:
    name = job.environ.get("DS_ENV_FILE", ".deepspeed_env")
    variables: dict[str, tuple[str, str]] = {}
    # As in DeepSpeed, the working directory's file overrides the home directory's.
    for path in (os.path.join(job.environ.get("HOME", ""), name), name):
        variables |= {variable: (value, path) for variable, value in _read_variables(path).items()}
    missing = {name: value for name, (value, _) in variables.items() if not _is_set(job, name, value)}
    if not missing:
        return
    paths = " and ".join(dict.fromkeys(variables[name][1] for name in missing))
    listed = list(missing)[:_MAX_VARIABLES]
    more = f" and {len(missing) - len(listed)} more" if len(missing) > len(listed) else ""
    message = (
        f"rankrun does not read {paths}, so the ranks will not get its {', '.join(listed)}{more}\n"
        "DeepSpeed's launcher sets these variables in a job on several hosts."
    )
    hidden = [name for name in listed if redactor.shown("variable", name, missing[name]) != missing[name]]
    words = (f"--env {name}={'...' if name in hidden else shlex.quote(missing[name])}" for name in listed)
    fix = f"add {' '.join(words)}{more} before the script"
    fix += ", with the file's values in place of the dots." if hidden else "."
    yield Finding("deepspeed-env-ignored", "warning", message, fix)


def _read_variables(path: str) -> dict[str, str]:
    try:
        text = read_text(path) if os.path.isfile(path) else ""
    except UnreadableFileError:  # DeepSpeed could not use it either
        return {}
    matches = (_ASSIGNMENT.fullmatch(line.strip()) for line in text.splitlines())
    return {match[1]: match[3] for match in matches if match}


def _is_set(job: Job, name: str, value: str) -> bool:
    """A value that the user chose with --env counts, and so does any in place of one that a shell expands."""
    if name not in job.environ:
        return False
    return job.environ[name] == value or name in job.explicit_variables or "$" in value
