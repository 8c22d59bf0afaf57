"""One self-contained HTML page about a run."""

from rankrun.runs.page.document import write_page

__all__ = ["write_page"]
