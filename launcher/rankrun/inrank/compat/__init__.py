"""The adapters for torch, JAX, torch-xla and Lightning, and the table of releases that they are tested with.

Only this package uses a framework's private APIs. Each subpackage's `__init__` holds the patches that let a
script run under rankrun, which always apply. Its modules record collectives for the watch, and a rank does
not import them with `--no-watch`.
"""

# The first and last tested release of each package. The manual has the same table.
TESTED = {
    "python": ((3, 10), (3, 13)),
    "torch": ((2, 4), (2, 14)),
    "jax": ((0, 5), (0, 12)),
    "torch-xla": ((2, 9), (2, 9)),
}


def release_of(version: str) -> "tuple[int, ...]":
    """The first two numbers of a version such as 2.14.1+cu130."""
    return tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())


def untested(package: str, version: str) -> str:
    """A sentence that says that a version is untested, or an empty string for a tested one."""
    first, last = TESTED[package]
    if first <= release_of(version) <= last:
        return ""
    tested = " to ".join(dict.fromkeys("{}.{}".format(*release) for release in (first, last)))
    return f"{package} {version} is outside the releases that rankrun is tested with ({tested})"
