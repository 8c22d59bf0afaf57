import signal

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

from harness.hardware import Hardware, xla_python  # noqa: E402
from harness.hosts import Hosts  # noqa: E402
from harness.launching import Lab  # noqa: E402
from harness.stacks import SimulatedGpus, use_stack  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
# A shell ignores SIGINT for what it starts in the background, and our launches would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The quick tests come last, so that no worker is left alone with a slow one."""
    items.sort(key=lambda item: item.nodeid.startswith("tests/unit/"))


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def gpu(lab):
    """A lab with the CUDA build of torch, on simulated GPUs."""
    use_stack(lab, "cuda")
    with SimulatedGpus() as machine:
        lab.environ.update(machine.variables)
        yield lab
        lab.close()


@pytest.fixture
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts


@pytest.fixture
def ssh(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts"), "ssh") as hosts:
        hosts.all = f"--hosts '{hosts.names[0][:-1]}[1-3]'"
        yield hosts


@pytest.fixture
def hardware(lab):
    return Hardware(lab)


@pytest.fixture
def xla():
    return xla_python()
