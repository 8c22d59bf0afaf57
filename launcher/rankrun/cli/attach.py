"""`rankrun attach`."""

import re
from collections.abc import Sequence

from rankrun.attach.answer import attach_to
from rankrun.cli.status import respond
from rankrun.config.options import AttachOptions, RawOptions
from rankrun.core.report import UsageError


def attach(raw: RawOptions, words: Sequence[str]) -> int:
    options = AttachOptions(raw)
    if len(words) > 1:
        raise UsageError(f"attach takes one process id, not {len(words)}; any process of the job will do")
    if words and not re.fullmatch(r"[0-9]{1,10}", words[0].strip()):
        raise UsageError(
            f"{words[0]!r} is not a process id; without one, rankrun attach looks for jobs itself"
        )
    return respond(lambda _: attach_to(int(words[0]) if words else None, options.seconds), options, words)
