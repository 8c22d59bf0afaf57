import pytest

from rankrun_preflight.ranksets import Node


@pytest.fixture(scope="session")
def spread():
    """Gives each value a node of its own, on the hosts h0, h1 and so on."""
    return lambda *values: {Node(f"h{n}", n, n, 1): value for n, value in enumerate(values)}


@pytest.fixture(scope="session")
def verdict():
    """Findings as "severity host host", or "" for none."""
    return lambda findings: "; ".join(" ".join((f.severity, *f.hosts)) for f in findings)
