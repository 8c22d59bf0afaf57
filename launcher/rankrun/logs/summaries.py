"""Reads the table of failures that torchrun prints as it ends."""

import re

from rankrun.logs.speakers import Speaker

_FIELD = re.compile(
    r" {0,4}(?:host {1,9}: (?P<host>[\w.-]{1,253})$"
    r"|rank {0,9}: (?P<rank>\d{1,6}) \(local_rank: (?P<local>\d{1,4})\)"
    r"|exitcode {0,9}: (?P<code>-?\d{1,3}) \(pid: (?P<pid>\d{1,9})\))"
)
_END = re.compile(r"={20}|-{20}|\[\d{1,4}\]:$")
_LONGEST_ENTRY = 400


class Summary:
    def __init__(self) -> None:
        self.subject: Speaker | None = None  # the rank whose entry is being read
        self._host = ""
        self._lines = 0

    def feed(self, text: str, launcher: Speaker) -> dict[str, str] | None:
        """The subject's exit code and process id, on the line that gives them."""
        self._lines += 1
        # An entry is indented, though a pasted one may not be: then its fields and frames start with these.
        if self.subject and (_END.match(text) or self._lines > _LONGEST_ENTRY or text[0] not in " ertTF"):
            self.subject = None
        if ": " not in text or not (field := _FIELD.match(text)):
            return None
        if field["host"]:
            self._host = field["host"]
        elif field["rank"]:
            rank, local = int(field["rank"]), int(field["local"])
            self.subject = launcher._replace(rank=rank, local=local, host=self._host or launcher.host)
            self._lines = 0
        elif self.subject:
            return {"code": field["code"], "pid": field["pid"]}
        return None
