"""Loads rankrun's hook into a rank, and then runs the user's own `sitecustomize`.

The launcher puts this directory first in PYTHONPATH. A shell wrapper may start any version of Python with
that path, so this file uses only syntax that they all accept.
"""

import os
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _here]

# With the watch on, this directory stays in PYTHONPATH so that a rank's child processes load the hook too.
# With it off, they get the environment that they would have had without rankrun, unless one of them may
# be the torchrun that `rankrun wrap` is waiting for.
_agent = os.environ.get("RANKRUN_HOOK", "")
_forkserver = os.environ.get("RANKRUN_FORKSERVER", "").split()
_watched = bool(_agent) or _forkserver[1:2] == ["watched"]
if not _watched and "RANKRUN_WRAP" not in os.environ:
    _others = [entry for entry in os.environ.pop("PYTHONPATH", _here).split(os.pathsep) if entry != _here]
    if _others:
        os.environ["PYTHONPATH"] = os.pathsep.join(_others)

if sys.version_info[:2] >= (3, 8) and "_rankrun" not in sys.modules:
    # The rank's Python may not have rankrun installed, or may have another release of it.
    sys.modules["_rankrun"] = type(sys)("_rankrun")
    sys.modules["_rankrun"].__path__ = [os.path.dirname(_here)]
    try:
        __import__("_rankrun.gaps")
        if _forkserver:
            __import__("_rankrun.forkserver").forkserver.prepare()
        __import__("_rankrun.stream_sync").stream_sync.install()
        __import__("_rankrun.import_hooks").import_hooks.install(watch=_watched and sys.platform == "linux")
        if _watched:
            __import__("_rankrun.hook").hook.install(_agent)
    except Exception as _fault:  # noqa: BLE001  (it must not fail the job, and the guard may not have loaded)
        if _forkserver:  # the launcher then starts the ranks cold
            os._exit(1)
        if "_rankrun.gaps" in sys.modules:
            sys.modules["_rankrun.gaps"].report(
                "rankrun's hook could not be loaded in the rank: " + repr(_fault)
            )

_self = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    sys.modules["sitecustomize"] = _self
    if "sitecustomize" not in str(error):
        raise
finally:
    if _forkserver:
        sys.modules["_rankrun.forkserver"].serve()
