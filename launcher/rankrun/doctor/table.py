"""What the doctor prints: a table for a bug report, or the same as JSON."""

import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rankrun.core.report import SCHEMA
from rankrun.doctor.verdicts import Row

EXIT_FAILED = 1
_WIDTH = 110
_OUTPUT_LINES, _OUTPUT_COLUMNS = 20, 300
_STATUS = {"pass": "pass", "fail": "FAIL", "left-out": "left out"}


@dataclass
class Table:
    """`system` describes the software and the devices. `notes` are worth knowing, and are not failures."""

    system: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return EXIT_FAILED if any(row.status == "fail" for row in self.rows) else 0

    def for_sharing(self, scrub: Callable[[str], str]) -> "Table":
        """Secrets are masked before anything is cut short, since half a secret would not be recognised."""
        rows = [
            replace(row, result=scrub(row.result), advice=scrub(row.advice), output=_tail(scrub(row.output)))
            for row in self.rows
        ]
        system = {name: scrub(value) for name, value in self.system.items()}
        return Table(system, rows, [scrub(note) for note in dict.fromkeys(self.notes)])

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "outcome": "failed" if self.exit_code else "ok",
            "exit_code": self.exit_code,
            "system": self.system,
            "tests": [asdict(row) for row in self.rows],
            "notes": self.notes,
        }

    def text(self) -> str:
        counts = Counter(row.status for row in self.rows)
        total = f"{counts['pass']} passed, {counts['fail']} failed, {counts['left-out']} left out"
        paragraphs = [
            _columns(list(self.system.items())),
            _columns([(row.name, _STATUS[row.status], row.result) for row in self.rows]),
            _columns([("Note:", note) for note in self.notes]),
            *(_failure(row) for row in self.rows if row.status == "fail"),
            f"rankrun doctor: {total}",
        ]
        return "\n\n".join(filter(None, paragraphs))


def _failure(row: Row) -> str:
    parts = {
        "  Expected:": row.expected,
        "  Happened:": f"{row.result.rstrip('.')}.",
        "  Try next:": row.advice,
    }
    text = _columns(list(parts.items()))
    output = f"\n  The end of its output:\n{textwrap.indent(row.output, '    | ')}" if row.output else ""
    return f"FAIL: {row.name}\n{text}{output}"


def _columns(rows: Sequence[Sequence[str]]) -> str:
    """The last column is wrapped."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    lines = []
    for *labels, text in rows:
        start = "".join(label.ljust(width) for label, width in zip(labels, widths, strict=False))
        wrapped = textwrap.wrap(text, _WIDTH - len(start), break_long_words=False, break_on_hyphens=False)
        lines.append(start + f"\n{' ' * len(start)}".join(wrapped))
    return "\n".join(lines)


def _tail(output: str) -> str:
    return "\n".join(line[:_OUTPUT_COLUMNS] for line in output.splitlines()[-_OUTPUT_LINES:])
