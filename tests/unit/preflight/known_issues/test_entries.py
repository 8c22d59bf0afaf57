"""Every packaged entry fires on its case, and stays silent on healthy jobs that look like it."""

import pytest

from harness.known_issues import CASES, having
from rankrun.runtimes import RUNTIMES
from rankrun_preflight.known_issues.catalogue import load_catalogue
from rankrun_preflight.known_issues.check import check_known_issues
from rankrun_preflight.known_issues.facts import Job
from rankrun_preflight.script.packages import installed_packages

CATALOGUE = load_catalogue(runtimes=tuple(RUNTIMES))
REFUSING = {
    "jaxlib-newer-than-jax": "jax",
    "jaxlib-too-old": "jax",
    "torch-neuronx-placeholder": "torch_neuronx",
}


@pytest.fixture
def findings(tmp_path):
    def check(case):
        fields = dict(case)
        script = tmp_path / fields.pop("name", "train.py")
        script.write_text(fields.pop("script", ""))
        return check_known_issues(Job(sources=(str(script),), **fields), CATALOGUE).findings

    return check


def test_every_entry_has_a_case_and_a_source():
    assert [entry.id for entry in CATALOGUE.entries] == list(CASES)
    assert all(entry.source.startswith("https://") for entry in CATALOGUE.entries)
    assert {entry.id for entry in CATALOGUE.entries if entry.refuse is not None} == set(REFUSING)


@pytest.mark.parametrize("entry", CATALOGUE.entries, ids=lambda entry: entry.id)
def test_an_entry_warns_on_its_case_only(findings, entry):
    case, *env_overrides = CASES[entry.id]
    (finding,) = findings(case)
    assert (finding.code, finding.severity) == (entry.id, "warning")
    assert entry.source in finding.render()
    assert env_overrides
    assert [cure for cure in env_overrides if findings(case | cure)] == []


@pytest.mark.parametrize(
    ("script", "severity"),
    [
        ('"""Trains."""\nimport os\nimport {0}.core as core\n', "error"),
        ("from {0} import core\n", "error"),
        ("try:\n    import {0}\nexcept Exception:\n    pass\n", "warning"),
        ("def main():\n    import {0}\n", "warning"),
        ("import sys\nsys.path.insert(0, 'vendor')\nimport {0}\n", "warning"),
        ("from .{0} import core\nimport {0}typing\n", "warning"),
        ("import {0}\ndef (", "warning"),
    ],
)
@pytest.mark.parametrize("code", REFUSING)
def test_only_an_import_that_is_sure_to_run_refuses(findings, code, script, severity):
    (finding,) = findings(CASES[code][0] | {"script": script.format(REFUSING[code])})
    assert finding.severity == severity


def test_a_copy_of_the_package_or_a_development_build_is_not_refused(findings):
    case = CASES["jaxlib-newer-than-jax"][0] | {"script": "import jax"}
    for change in ({"name": "jax.py"}, having(jax="0.9.2.dev1", jaxlib="0.10.0")):
        assert [finding.severity for finding in findings(case | change)] == ["warning"]


@pytest.mark.parametrize("runtime", ["torch", "jax", "none"])
def test_an_ordinary_job_in_this_environment_has_no_finding(findings, runtime):
    job = {
        "packages": installed_packages(),
        "environ": {"XLA_FLAGS": "--xla_force_host_platform_device_count=8"},
        "imports": ("torch", "jax", "transformers"),
        "script": "import jax\njax.distributed.initialize()\nModel.from_pretrained(name, device_map='auto')",
    }
    assert findings(job | {"runtime": runtime, "nnodes": 2, "nproc": 2}) == ()
