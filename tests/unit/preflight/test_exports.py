"""What each package of rankrun_preflight exports through its `__init__`."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

import rankrun_preflight

PACKAGES = [
    module.name
    for module in pkgutil.walk_packages(rankrun_preflight.__path__, "rankrun_preflight.")
    if module.ispkg
]


@pytest.mark.parametrize("name", PACKAGES)
def test_every_export_resolves_and_none_is_named_like_a_submodule(name):
    package = importlib.import_module(name)
    submodules = {module.name for module in pkgutil.iter_modules(package.__path__)}
    for export in getattr(package, "__all__", ()):
        assert hasattr(package, export)
        assert export not in submodules
    assert not hasattr(package, "no_such_name")


def test_a_lazy_export_loads_only_its_own_module():
    program = "import sys; from rankrun_preflight.scan import Knowledge; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert [name for name in loaded if ".scan." in name] == ["rankrun_preflight.scan.knowledge"]
