"""Runs rankrun's own modules under the ranks' Python, where rankrun may not be installed."""

import os

import rankrun_preflight

# The working directory is kept off the path, so that a user's `json.py` cannot shadow the standard one. An
# exception is printed here, because a child of the forkserver would exit without a traceback.
_BOOTSTRAP = """\
import sys
own = sys.path[:] = [entry for entry in sys.path if entry]
sys.path += {roots!r}
try:
    import rankrun_preflight
    from {module} import main
    sys.path[:] = own
    main(*sys.argv[1:])
except Exception:
    sys.excepthook(*sys.exc_info())
    sys.exit(1)
"""


def argv_for(python: str, module: str, *arguments: str) -> list[str]:
    """The command that calls `main(*arguments)` of one of our modules."""
    packages = (os.path.dirname(os.path.dirname(__file__)), rankrun_preflight.__path__[0])
    roots = sorted({os.path.dirname(package) for package in packages})
    return [python, "-c", _BOOTSTRAP.format(roots=roots, module=module), *arguments]
