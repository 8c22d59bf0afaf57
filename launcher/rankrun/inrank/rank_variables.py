"""Notes where the user's code reads a scheduler's variable that numbers its tasks, and not this job's ranks.

A task that runs several ranks gives them all one value. The agent decides from the source whether the script
takes that for its rank.
"""

import os
import sys

from . import call_sites, gaps, hook

# Each variable, with the one of rankrun's that a script should read instead.
REPLACEMENTS = {
    "SLURM_PROCID": "RANK",
    "SLURM_LOCALID": "LOCAL_RANK",
    "OMPI_COMM_WORLD_RANK": "RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK": "LOCAL_RANK",
    "PMI_RANK": "RANK",
}
_sites: "set[str]" = set()


def follow() -> None:
    """Starts noting reads, if one of the variables contradicts this rank's own."""
    environ = os.environ
    if "rank-variable-shared" in environ.get("RANKRUN_SKIPPED", "").split(","):
        return
    pairs = ((name, environ.get(name), environ.get(ours)) for name, ours in REPLACEMENTS.items())
    wrong = tuple(name for name, theirs, ours in pairs if theirs and ours and theirs != ours)
    if not wrong:
        return
    encode, values = environ.encodekey, vars(environ)["_data"]  # the script may correct a variable

    def encode_and_note(key: str) -> str:
        if key in wrong and values.get(encode(key)) != values.get(encode(REPLACEMENTS[key])):
            _note(key)
        return encode(key)

    environ.encodekey = encode_and_note


def _note(name: str) -> None:
    with gaps.Guard("reads of a scheduler's rank variables are not seen"):
        frame = sys._getframe(2)
        while frame.f_back and call_sites.is_standard_library(frame.f_code.co_filename):
            frame = frame.f_back
        site = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if site not in _sites and hook.is_the_rank() and call_sites.is_user_file(frame.f_code.co_filename):
            _sites.add(site)
            hook.report_rank_variable(name, site)
