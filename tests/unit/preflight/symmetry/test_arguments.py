import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun_preflight.ranksets import Node
from rankrun_preflight.symmetry.compare import compare_arguments


def severities(*lines):
    arguments = {Node(f"gpu{n}", n, n, 1): line.split() for n, line in enumerate(lines)}
    return [finding.severity for finding in compare_arguments(arguments)]


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ("--lr 1 --fast", "--fast --lr=1", []),
        ("--node_rank 0", "--node_rank 1", []),
        ("--lr 0.1", "--lr 0.2", ["error"]),
        ("--fast", "", ["error"]),
        ("steps=10", "steps=20", ["error"]),
        ("--lora_rank 8", "--lora_rank 16", ["error"]),
        ("--model /a/llama-7b", "--model /a/llama-13b", ["error"]),
        ("--model /a/llama", "--model /b/llama", ["warning"]),
        ("--data /scratch/gpu0/x", "--data /scratch/gpu1/x", ["warning"]),
        ("--model_dir /a/llama", "--model_dir /a/llama/", []),
        ("--deepspeed_config /tmp/tmpab12.json", "--deepspeed_config /tmp/tmpzz99.json", ["warning"]),
        ("--start 2026-12-25_04-20-01", "--start 2026-12-25_04-20-03", ["warning"]),
        ("--is-master --report_to wandb", "--report_to none", ["warning", "warning"]),
        ("--data data/part_a --rank_offset 0", "--data data/part_b --rank_offset 8", ["warning", "warning"]),
        ("--ifname eth0", "--ifname ens5", []),
        ("--save_model --job_pid 71", "--job_pid 93", ["warning", "warning"]),
        ("--seed 0", "--seed 1", ["warning"]),
        ("--tag 20260101-120001", "--tag 20260101-120002", ["warning"]),
    ],
)
def test_only_a_difference_that_cannot_be_intended_refuses(one, other, expected):
    assert severities(one, other) == expected


@given(st.lists(st.text("-=a1/ ", max_size=5), max_size=6))
def test_equal_arguments_never_differ(words):
    assert severities(*[" ".join(words)] * 3) == []


@given(st.integers(3, 200), st.data())
def test_the_outlier_is_found_among_any_number(count, data):
    odd = data.draw(st.integers(0, count - 1))
    arguments = {Node(f"h{n}", n, 2 * n, 2): ["--lr", "x" if n == odd else "y"] for n in range(count)}
    (finding,) = compare_arguments(arguments)
    assert (finding.ranks, finding.hosts) == ((2 * odd, 2 * odd + 1), (f"h{odd}",))


@pytest.mark.parametrize(
    ("values", "severity"),
    [(("swordfish", "goldfish"), "error"), (("swordfish", "<secret 12ab>"), "warning")],
)
def test_values_that_are_not_listed_are_compared_but_not_shown(spread, values, severity):
    (finding,) = compare_arguments(spread(*(("--login", value) for value in values)))
    assert finding.severity == severity
    assert "fish" not in finding.message
