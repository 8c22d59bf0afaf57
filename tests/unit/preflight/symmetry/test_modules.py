import sys

import pytest

from rankrun.runtimes import COMMUNICATION_PACKAGES, RUNTIMES
from rankrun_preflight.script import imports
from rankrun_preflight.symmetry import modules


def package(module, name, version, record=True):
    info = f"lib/{name}-{version}.dist-info"
    listing = {f"{info}/RECORD": f"{module}/__init__.py,,\n"} if record else {f"{info}/top_level.txt": module}
    return {f"lib/{module}/__init__.py": f"# {version}", **listing}


@pytest.fixture
def judge(tmp_path, monkeypatch, spread, verdict):
    def judge(script, *trees):
        entries = []
        for node, tree in enumerate(trees):
            home = tmp_path / str(node)
            for name, text in {"job.py": script, **tree}.items():
                (home / name).parent.mkdir(parents=True, exist_ok=True)
                (home / name).write_text(text)
            with monkeypatch.context() as patch:
                patch.setattr(sys, "path", [str(home / "lib")])
                entries.append(imports.trace_imports("script", "job.py", str(home / "job.py")))
        return verdict(modules.compare_imports(spread(*entries), ()))

    return judge


HELPER = {"helper.py": "x = 1\n"}
NESTED = {"app/__init__.py": "from . import a", "app/a.py": "from .b import *", "app/b.py": ""}
FAST = package("fast", "fast", "1.0")


@pytest.mark.parametrize(
    ("script", "usual", "odd", "expected"),
    [
        ("import helper", HELPER, {"helper.py": "x = 2\n"}, "error h1"),
        ("import helper", HELPER, {"helper.py": "\ufeffx = 1\r\n"}, ""),
        ("import helper", HELPER, {"lib/helper.py": "x = 1\n"}, ""),
        ("import helper", HELPER, {**HELPER, "unused.py": ""}, ""),
        ("import helper", HELPER, {}, "error h1"),
        ("import helper", {}, HELPER, "error h0 h2"),
        ("import helper", {}, {}, ""),
        ("def main():\n import helper", HELPER, {}, "error h1"),
        ("try:\n import helper\nexcept ImportError:\n pass", HELPER, {}, "warning h1"),
        ("import sys\nsys.path.append('x')\nimport helper", HELPER, {}, "warning h1"),
        ("import helper", HELPER, package("helper", "helper", "1.0"), ""),
        ("import app", NESTED, {**NESTED, "app/b.py": "1"}, "error h1"),
        ("from app.a import x", {"app/a.py": ""}, {}, "error h1"),
        ("import local_settings", {"local_settings.py": "1"}, {"local_settings.py": "2"}, "warning h1"),
        ("import fast.inner", FAST, package("fast", "fast", "1.1"), "error h1"),
        ("import fast", FAST, package("fast", "fast", "1.0+cpu"), "warning h1"),
        ("import os", FAST, package("fast", "fast", "1.1"), ""),
        ("import fast", FAST, {}, "error h1"),
        ("if 1:\n import fast", FAST, {}, "warning h1"),
        ("if 1:\n import wandb", package("wandb", "wandb", "1"), {}, ""),
        ("import tqdm", package("tqdm", "tqdm", "1"), package("tqdm", "tqdm", "2"), "warning h1"),
        ("import cv", package("cv", "vision", "1"), package("cv", "vision", "2"), "error h1"),
        ("import cv", package("cv", "vision", "1", False), package("cv", "vision", "2"), "error h1"),
        ("import cv", package("cv", "vision", "1"), package("cv", "vision_simd", "2"), "warning h1"),
    ],
)
def test_severities(judge, script, usual, odd, expected):
    assert judge(script, usual, odd, usual) == expected


@pytest.mark.parametrize(
    ("runtime", "name", "odd", "expected"),
    [
        ("torch", "nvidia-nccl-cu12", "2", "error h1"),
        ("torch", "nvidia-nccl-cu12", None, "warning h1"),
        ("torch", "nvidia-nccl-cu12", "", ""),
        ("jax", "libtpu", "2", "error h1"),
        ("jax", "jax-cuda12-pjrt", "2", "error h1"),
        ("neuron", "libneuronxla", "2", "error h1"),
        ("torch", "libtpu", "2", "warning h1"),
        ("torch", "numpy", "2", "warning h1"),
        ("torch", "numpy", None, ""),
        ("torch", "pip", "2", ""),
    ],
)
def test_packages_that_the_job_does_not_name(spread, verdict, runtime, name, odd, expected):
    hosts = [{name: "1"}, {} if odd is None else {name: odd}]
    libraries = [
        modules.read_libraries(packages, RUNTIMES[runtime].communication_packages) for packages in hosts
    ]
    rest = map(modules.read_indirect_packages, hosts, libraries, [COMMUNICATION_PACKAGES] * 2)
    found = modules.compare_libraries(spread(*libraries)) + modules.compare_indirect_packages(spread(*rest))
    assert verdict(found) == expected
