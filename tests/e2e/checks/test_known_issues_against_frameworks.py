"""What the known-issues check assumes about the installed frameworks."""

import importlib.metadata
import os
import subprocess
import sys

import pytest

from harness.known_issues import CASES
from rankrun_preflight.script import installed_packages, normalise_name


def test_the_installed_versions_agree_with_importlib():
    packages = installed_packages()
    for name in ("torch", "jax", "typing_extensions", "pytest"):
        assert packages[normalise_name(name)] == importlib.metadata.version(name)


@pytest.mark.parametrize("code", [code for code in CASES if "XLA_FLAGS" in CASES[code][0].get("environ", ())])
def test_the_real_xla_aborts_on_the_flags(code):
    program = (
        "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); import jax; jax.numpy.ones(2) + 1"
    )
    environ = os.environ | CASES[code][0]["environ"] | {"JAX_PLATFORMS": "cpu"}
    ended = subprocess.run([sys.executable, "-c", program], env=environ, capture_output=True, text=True)
    assert ended.returncode != 0
    assert "Unknown flag" in ended.stderr or "disabled_pass_names" in ended.stderr
