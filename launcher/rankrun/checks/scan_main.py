"""Run under the ranks' interpreter, whose syntax may be newer: prints the scan's result as its last line."""

import json
import os
import sys
from dataclasses import asdict

from rankrun_preflight.scan.knowledge import PACKAGED, Knowledge
from rankrun_preflight.scan.scanning import scan
from rankrun_preflight.scan.world import World
from rankrun_preflight.userfiles import stamp


def main(script: str, size: str, per_host: str, *tables: str) -> None:
    """A `per_host` of 0 is for nodes of unequal sizes."""
    world = World.of(int(size), int(per_host)) if int(per_host) else World(one_hash_seed=True)
    installed = (sys.prefix, sys.base_prefix)
    roots = [os.getcwd(), *(p for p in sys.path if not p.startswith(installed) and "-packages" not in p)]
    stamps = {path: stamp(path) for path in (PACKAGED, *tables)}
    found = scan([script], Knowledge(tables), world, [os.path.abspath(root) for root in roots])
    result = {
        "findings": [asdict(finding) for finding in found.findings],
        "stamps": {**stamps, **found.files},
    }
    print("\n" + json.dumps(result), flush=True)
    os._exit(0)  # freeing the trees would take a tenth as long again
