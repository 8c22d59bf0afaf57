"""Loads rankrun's hook into a rank, then steps aside for the user's own `sitecustomize`.

A shell wrapper may start any Python with this on its path, so the syntax here suits them all.
"""

import os
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _here]

# The script and its children see the environment that they would have had without us.
_others = [entry for entry in os.environ.pop("PYTHONPATH", _here).split(os.pathsep) if entry != _here]
if _others:
    os.environ["PYTHONPATH"] = os.pathsep.join(_others)
_agent = os.environ.pop("RANKRUN_HOOK", "")

if _agent and sys.version_info[:2] >= (3, 8):
    try:
        from _frozen_importlib_external import SourceFileLoader

        _hook = type(sys)("_rankrun_hook")
        _path = os.path.join(os.path.dirname(_here), "hook.py")
        SourceFileLoader(_hook.__name__, _path).exec_module(_hook)
        _hook.install(_agent)
    except Exception:  # a fault of ours must not cost the job
        pass

_self = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    sys.modules["sitecustomize"] = _self
    if "sitecustomize" not in str(error):
        raise
