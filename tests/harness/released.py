"""Reads the record of what has been released. See tests/data/released/README.md."""

import json

from harness import ROOT

RELEASED = ROOT / "tests/data/released"


def released(name):
    """Returns a JSON file's value, or the lines of a text file."""
    text = (RELEASED / name).read_text()
    return json.loads(text) if name.endswith(".json") else text.splitlines()
