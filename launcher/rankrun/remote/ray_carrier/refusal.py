"""A reason why the job cannot start on Ray."""

from collections.abc import Iterable

from rankrun_preflight.findings import Finding


class Refusal(Exception):
    def __init__(self, code: str, message: str, fix: str = "", hosts: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.finding = Finding(code, "error", message, fix, hosts=tuple(hosts))


def last_words(error: BaseException) -> str:
    """Ray wraps a cause in pages of traceback."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return "\n".join(lines[-3:]) or type(error).__name__
