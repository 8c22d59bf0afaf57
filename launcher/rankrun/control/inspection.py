"""Run under the ranks' interpreter: prints what it sees of the script, as the last line of its output."""

import dataclasses
import json
from typing import cast

from rankrun_preflight.symmetry.script import Kind, inspect_python


def main(kind: str, target: str | None = None) -> None:
    print("\n" + json.dumps(dataclasses.asdict(inspect_python(cast(Kind, kind), target))))
