"""Explains the plain logs of jobs that never used rankrun."""

from collections.abc import Sequence

from rankrun_preflight.findings import Finding

__all__ = ["LogError", "explain_logs"]


class LogError(ValueError):
    """The message names the file and the cause."""


def explain_logs(paths: Sequence[str]) -> tuple[Finding, ...]:
    """The cause first, then its echoes and other matters. Nothing, if nothing is recognised."""
    return ()
