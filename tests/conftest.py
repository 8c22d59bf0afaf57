import functools
import os
import re
import signal

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

from harness.hardware import Hardware, on_a_tpu_host, xla_python  # noqa: E402
from harness.hosts import Hosts  # noqa: E402
from harness.launching import CONTAINED, Lab  # noqa: E402
from harness.scratch import Scratch  # noqa: E402
from harness.stacks import SimulatedGpus, use_stack, use_trainers  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
# A shell ignores SIGINT for what it starts in the background, and our launches would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The ranks of a test with the `ranks` marker inherit this process's environment.
os.environ.update(CONTAINED)

_PROCESS_GROUPS = []
# The fixtures that need root, and the directories whose tests may use them.
NEED_ROOT = {"hosts", "ssh", "slurm", "two_hosts", "tpu"}
MAY_NEED_ROOT = ("tests/cluster/", "tests/gpusim/")


def misplacement(item):
    """Why a test does not belong in its directory, or an empty string if it does."""
    parameters = item.callspec.params if hasattr(item, "callspec") else ()
    fixtures = set(item.fixturenames).difference(parameters)
    if (rooted := fixtures & NEED_ROOT) and not item.nodeid.startswith(MAY_NEED_ROOT):
        return f"the fixture `{min(rooted)}` needs root, so the test belongs in tests/cluster"
    if "lab" in fixtures and item.nodeid.startswith("tests/unit/"):
        return "the fixture `lab` launches jobs, so the test belongs in tests/e2e (or use `scratch`)"
    return ""


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Fails the collection of a file that has a test in the wrong directory."""
    report = yield
    tests = [item for item in report.result if isinstance(item, pytest.Function)]
    if strays := [f"{test.name}: {reason}" for test in tests if (reason := misplacement(test))]:
        return pytest.CollectReport(collector.nodeid, "failed", "\n".join(strays), [])
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Of a test that runs on ranks, the watch must say just what its `warned` marker has."""
    result = yield
    if "RANK" in os.environ:
        return result
    said = "".join(text for _, kind, text in item._report_sections if kind == "findings")
    expected = getattr(item.get_closest_marker("warned"), "args", ())
    # On a busy machine, a rank may take 15 s longer than another to import its framework.
    codes = set(re.findall(r" \[([a-z-]+)\]$", said, re.MULTILINE)) - {"ranks-waiting"}
    assert codes == set(expected[:1]), said
    for pattern in expected[1:]:
        assert re.search(pattern, " ".join(said.split())), said
    return result


def pytest_collection_modifyitems(items):
    """The quick tests come last, so that no worker is left alone with a slow one."""
    items.sort(key=lambda item: item.nodeid.startswith("tests/unit/"))


@pytest.fixture
def scratch(tmp_path):
    return Scratch(tmp_path)


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def rank():
    """For a test with the `ranks` marker."""
    return int(os.environ["RANK"])


@pytest.fixture
def dist():
    """`torch.distributed` with a gloo process group, for a test with the `ranks` marker."""
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    yield torch.distributed
    # If DDP drops the last reference to a gloo group, torch 2.13 may deadlock on the GIL, under any launcher.
    _PROCESS_GROUPS.extend(torch.distributed.distributed_c10d._world.pg_map)
    torch.distributed.destroy_process_group()


@pytest.fixture
def trainers(lab):
    return use_trainers(lab)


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
def tpu(lab):
    """A function that returns the command which starts rankrun on a host with TPU chips."""
    return functools.partial(on_a_tpu_host, lab)


@pytest.fixture
def xla():
    return xla_python()
