"""`rankrun wrap`, which goes in front of another launcher. core/wrapping.py explains its parts."""

import os
import tempfile
from collections.abc import Sequence

from rankrun.cli.run import carry_out
from rankrun.config.options import RawOptions
from rankrun.config.wrapping import make_wrap_plan, wrap_settings
from rankrun.core.sockets import socket_parent


def wrap(raw: RawOptions, words: Sequence[str]) -> int:
    settings = wrap_settings(raw, os.environ)
    with tempfile.TemporaryDirectory(
        "", "rankrun-", socket_parent(), ignore_cleanup_errors=True
    ) as directory:
        return carry_out(settings, make_wrap_plan(settings, raw, words, os.path.join(directory, "wrap")))
