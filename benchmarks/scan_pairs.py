"""Scores the scan on public bugs and their fixes.

    python benchmarks/scan_pairs.py PAIRS.json TREES

TREES holds a checkout of each commit, as 0-bug, 0-fix, 1-bug and so on. A pair counts if a finding at the bug
points at its gate or its collective, and no finding at the fix is in the same function with the same code.
"""

import ast
import json
import os
import sys
from pathlib import Path

from rankrun_preflight.scan import Knowledge, scan


def lines_named(path):
    findings = scan([str(path)], Knowledge()).findings if path.exists() else ()
    return [(f.code, {at.line for at in f.locations if os.path.samefile(at.file, path)}) for f in findings]


def span(path, function):
    nodes = (node for node in ast.walk(ast.parse(path.read_bytes())) if getattr(node, "name", "") == function)
    lines = {line for node in nodes for line in range(node.lineno, getattr(node, "end_lineno", 0) + 1)}
    return range(sys.maxsize) if function == "<module>" else lines


def verdict(pair, bug, fix):
    codes = {code for code, lines in lines_named(bug) if {pair["gate_line"], pair["collective_line"]} & lines}
    if not codes:
        return "missed"
    again = [line for code, lines in lines_named(fix) if code in codes for line in lines]
    return "also at the fix" if again and any(n in span(fix, pair["function"]) for n in again) else "found"


if __name__ == "__main__":
    pairs, trees = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    verdicts = []
    for number, pair in enumerate(pairs):
        verdicts.append(
            verdict(pair, *(trees / f"{number}-{side}" / pair["file"] for side in ("bug", "fix")))
        )
        print(f"{number:2} {pair['repo']:40} {pair['kind']:15} {verdicts[-1]}", flush=True)
    print(f"{verdicts.count('found')} of {len(pairs)}")
