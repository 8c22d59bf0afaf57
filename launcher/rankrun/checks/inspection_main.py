"""Run under the ranks' interpreter: prints what it sees of the script, as the last line of its output."""

import json
from dataclasses import asdict, replace
from typing import cast

from rankrun_preflight.script.facts import Kind, inspect_python
from rankrun_preflight.script.packages import installed_packages


def main(kind: str, target: str | None = None) -> None:
    facts = replace(inspect_python(cast(Kind, kind), target), packages=installed_packages())
    print("\n" + json.dumps(asdict(facts)))
