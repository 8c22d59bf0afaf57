"""Runs rankrun's own code under the ranks' interpreter, where rankrun need not be installed."""

import os

import rankrun
import rankrun_preflight

# The working folder is kept off the path: a user's `json.py` there must not replace the library's.
# A fork of the template would end without a traceback, so it is printed here.
_BOOTSTRAP = """\
import sys
own = sys.path[:] = [entry for entry in sys.path if entry]
sys.path += {roots!r}
try:
    from {module} import main
    sys.path[:] = own
    main(*sys.argv[1:])
except Exception:
    sys.excepthook(*sys.exc_info())
    sys.exit(1)
"""


def argv_for(python: str, module: str, *arguments: str) -> list[str]:
    """The command that calls `main(*arguments)` of one of our modules."""
    roots = sorted({os.path.dirname(package.__path__[0]) for package in (rankrun, rankrun_preflight)})
    return [python, "-c", _BOOTSTRAP.format(roots=roots, module=module), *arguments]
