"""Run under the ranks' interpreter: prints what the job's imports lead to, as the last line of its output."""

import json
from typing import cast

from rankrun_preflight.script.facts import Kind
from rankrun_preflight.script.imports import trace_imports


def main(kind: str, target: str, entry: str) -> None:
    print("\n" + json.dumps(trace_imports(cast(Kind, kind), target, entry)))
