"""The releases that rankrun is tested with. docs/versions.md has the same table."""

# Each package's first and last tested release.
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
    """A sentence that says so, or nothing for a tested release."""
    first, last = TESTED[package]
    if first <= release_of(version) <= last:
        return ""
    tested = " to ".join(dict.fromkeys("{}.{}".format(*release) for release in (first, last)))
    return f"{package} {version} is outside the releases that rankrun is tested with ({tested})"
