import sys

import pytest

# Runs the real command with one of its functions replaced. The fault quotes a secret, as a real one might.
BREAKER = """
import os, pkgutil, sys
def fail(*_, **__): raise ZeroDivisionError(f"planted {os.environ['API_TOKEN']}")
owner, _, name = sys.argv.pop(1).rpartition(".")
assert hasattr(pkgutil.resolve_name(owner), name)
setattr(pkgutil.resolve_name(owner), name, fail)
from rankrun.cli.main import main
main()
"""


@pytest.fixture
def secret(lab):
    lab.environ["API_TOKEN"] = "opensesame"
    return lab.environ["API_TOKEN"]


@pytest.fixture
def breaking(secret):
    """Returns the command for a rankrun in which the named function raises."""
    return lambda function: (sys.executable, "-c", BREAKER, f"rankrun.{function}")


@pytest.fixture
def quick_torch(lab):
    """An installed torch that is imported at once and cannot be probed. It runs the given text."""

    def install(text=""):
        lab.write("site-packages/torch/__init__.py", text)
        lab.environ["PYTHONPATH"] = str(lab.folder / "site-packages")

    install()
    return install
