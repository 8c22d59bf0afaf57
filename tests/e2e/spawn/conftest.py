import sys

import pytest


@pytest.fixture
def python(lab):
    """Starts a script that calls `rankrun.spawn`, with no launcher around it."""

    def start(text, **options):
        lab.script(f"    import rankrun\n{text}")
        return lab.start("job.py", command=(sys.executable,), **options)

    return start
