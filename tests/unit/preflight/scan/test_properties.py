"""Generated programs are really run for each rank, and the scan's findings are compared with the runs."""

import types

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankrun_preflight.scan import World

TESTS = [
    "rank == 0",
    "rank != 0",
    "rank % 2",
    "rank < 2",
    "not rank",
    "on",
    "on and rank == 0",
    "rank or on",
    "mine",
]
SIMPLE = [
    "dist.barrier()",
    "dist.all_reduce(1)",
    "pass",
    "return",
    "mine = rank == 1",
    "mine = True",
    "helper()",
]


def indented(lines):
    return [f"    {line}" for line in lines]


def compound(blocks):
    branches = st.builds(
        lambda test, one, other: [f"if {test}:", *indented(one), "else:", *indented(other)],
        *(st.sampled_from(TESTS), blocks, blocks),
    )
    loops = st.builds(
        lambda body, test, jump: ["for _ in range(2):", *indented([f"if {test}: {jump}", *body])],
        *(blocks, st.sampled_from(TESTS), st.sampled_from(["pass", "break", "continue"])),
    )
    return branches | loops | st.builds(list.__add__, blocks, blocks)


BLOCKS = st.recursive(st.sampled_from(SIMPLE).map(lambda line: [line]), compound, max_leaves=8)


def trace(text, rank, on):
    calls = []
    dist = types.SimpleNamespace(
        get_rank=lambda: rank,
        barrier=lambda: calls.append("barrier"),
        all_reduce=lambda _: calls.append("reduce"),
    )
    exec(text.partition("\n")[2], {"dist": dist, "sys": types.SimpleNamespace(argv=[0] * on)})
    return calls


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=400)
@given(BLOCKS)
def test_an_error_is_a_divergence_in_every_run(code, block):
    head = [
        "import sys, torch.distributed as dist",
        "def helper():",
        "    if dist.get_rank(): dist.barrier()",
    ]
    main = ["def main(on):", *indented(["rank, mine = dist.get_rank(), False", *block]), "main(sys.argv)"]
    code.write("job.py", text := "\n".join([*head, *main]))
    if any(finding.severity == "error" for finding in code.scan("job.py", world=World.of(4, 2))):
        for on in (False, True):
            assert len({tuple(trace(text, rank, on)) for rank in range(4)}) > 1, text
