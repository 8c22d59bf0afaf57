"""The known-issues check: versions, settings and compiler flags that are known not to work together."""

from typing import TYPE_CHECKING

from rankrun_preflight.exports import lazy_exports

if TYPE_CHECKING:
    from rankrun_preflight.known_issues.catalogue import Catalogue, CatalogueError, load_catalogue
    from rankrun_preflight.known_issues.check import check_known_issues
    from rankrun_preflight.known_issues.facts import Job, named_arguments
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "catalogue": ("Catalogue", "CatalogueError", "load_catalogue"),
            "check": ("check_known_issues",),
            "facts": ("Job", "named_arguments"),
        },
    )

__all__ = ["Catalogue", "CatalogueError", "Job", "check_known_issues", "load_catalogue", "named_arguments"]
