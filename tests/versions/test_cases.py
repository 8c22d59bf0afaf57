"""The jobs in tests/cases, on other releases of Python, torch and JAX."""

import pytest

from harness import CASES
from harness.cases import cases_in
from harness.stacks import STACKS, use_stack
from rankrun.inrank.compat import TESTED, release_of

# Only the main environment has these libraries.
LIBRARIES = ("accelerate", "lightning", "orbax", "transformers")
# They spend their time waiting, on code that is the same for every release.
SLOW = ("slow_checkpoint", "recovers_after_a_minute")
# These lie next to a release that runs every case, so they run every third, and those that depend on dynamo.
SAMPLED = {"torch2.6": 0, "cuda": 1}


def on_every_stack(kind):
    return [
        pytest.param(name, case, id=f"{name}-{case}")
        for name, stack in STACKS.items()
        for index, case in enumerate(cases_in(CASES / kind))
        if (SAMPLED.get(name, index % 3) == index % 3 or "torch.compile" in case.text)
        and not case.imports(*LIBRARIES)
        and case.name not in SLOW
        and (stack.jax or not case.imports("jax"))
        and release_of(case.header.get("torch", "0")) <= release_of(stack.torch)
    ]


@pytest.mark.parametrize(("stack", "case"), on_every_stack("healthy"))
def test_a_healthy_job_is_untouched(lab, stack, case):
    case.run_unharmed(use_stack(lab, stack))


@pytest.mark.parametrize(("stack", "case"), on_every_stack("faulty"))
def test_a_faulty_job_is_explained(lab, stack, case):
    case.run_explained(use_stack(lab, stack), "--no-preflight")


@pytest.mark.parametrize("name", STACKS)
def test_a_stack_has_its_releases_and_the_watch_knows_all_their_operators(lab, name):
    lab.script("""
        import importlib.metadata, platform, torch, torch.distributed
        from rankrun.inrank.compat.torch.calls import OPERATORS
        from rankrun.inrank.compat.torch.recorder import unknown_operators
        versions = {each.name: each.version for each in importlib.metadata.distributions()}
        known = sum(hasattr(torch.ops.c10d, name) for name in OPERATORS)
        releases = [platform.python_version(), torch.__version__, versions.get("jax", "")]
        print(json.dumps([*releases, known, unknown_operators(torch)]))
    """)
    ((python, torch, jax, known, unknown),) = (
        use_stack(lab, name).run("job.py", command=(lab.python,)).printed
    )
    stack = STACKS[name]
    assert (release_of(torch), release_of(jax)) == (release_of(stack.torch), release_of(stack.jax))
    assert not stack.python or release_of(python) == release_of(stack.python)
    assert known >= 20
    assert unknown == []


def test_the_table_of_tested_releases_spans_the_stacks():
    for package in ("python", "torch", "jax"):
        releases = sorted(filter(None, (release_of(getattr(stack, package)) for stack in STACKS.values())))
        assert TESTED[package] == (releases[0], releases[-1])
