"""Explains the plain logs of jobs that never used rankrun.

Files give lines, the `signs` in them give clues, and the roster says whose those are. Clues that the job did
not survive make up `accounts`, among which the verdict tells cause from echo.
"""

from collections.abc import Sequence

from rankrun.logs.clues import Clue
from rankrun.logs.files import LogError, LogFile, find_logs
from rankrun.logs.reader import read_clues
from rankrun.logs.roster import Roster
from rankrun.logs.speakers import speaker_of_file
from rankrun.logs.verdict import verdict
from rankrun_preflight.findings import Finding

__all__ = ["LogError", "explain_logs"]


def explain_logs(paths: Sequence[str]) -> tuple[Finding, ...]:
    """The cause first, with its echoes, then other failures. Nothing, if nothing is recognised."""
    files = [LogFile(path) for path in find_logs(paths)]
    roster = Roster(several_files=len(files) > 1)
    clues: list[Clue] = []
    for file in files:
        clues += read_clues(file, speaker_of_file(file.name, len(files) > 1), roster)
    if not clues and all(file.is_binary for file in files) and files:
        raise LogError(f"{files[0].name} is not text; unpack it, or name a log")
    roster.identify(clues)
    return verdict(clues, roster)
