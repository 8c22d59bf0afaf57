"""What a log shows, before anything is concluded from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from rankrun.logs.speakers import Speaker
from rankrun_preflight.findings import Location

# fatal: only ever printed as a process dies.      uncaught: a traceback that reaches the top of the program.
# raised: any other traceback.                     logged: a line that tells of trouble.
# hint: a line that healthy jobs print too, and which counts only once the job is known to have failed.
Weight = Literal["fatal", "uncaught", "raised", "logged", "hint"]


@dataclass
class Clue:
    kind: str
    weight: Weight
    speaker: Speaker
    file: str
    line: int
    text: str
    facts: dict[str, str] = field(default_factory=dict)
    exception: str = ""
    locations: tuple[Location, ...] = ()
    more: list[str] = field(default_factory=list)  # the speaker's next lines
    steps_after: int = 0  # lines of training progress later in the file, by anyone
    own_steps_after: int = 0
    rank: int | None = None  # these two are the roster's conclusion
    host: str = ""

    @property
    def whole_text(self) -> str:
        return "\n".join([self.text, *self.more])

    def follows(self, other: "Clue") -> bool:
        return self.file == other.file and self.line > other.line


def of_kind(clues: Iterable[Clue], *kinds: str) -> list[Clue]:
    return [clue for clue in clues if clue.kind in kinds]


def ranks_of(clues: Iterable[Clue]) -> set[int]:
    return {clue.rank for clue in clues if clue.rank is not None}
