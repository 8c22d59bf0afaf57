"""Which differences between replicas count."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.core.observations import Fingerprint, Observation
from rankrun.diagnose.results import Results
from rankrun.inrank.observations import TENSORS_PER_SAMPLE, Schedule, fingerprint

FACTS = {"kind": "sharded", "seed": "0", "rates": "0.1"}


def sample(step, values):
    for rank, value in enumerate(values):
        fields = fingerprint("weight", str(value), [value, 1.0, -value / 2, 0.25], 1.2e-7)
        prints = (Fingerprint(**{**fields, "sketch": tuple(fields["sketch"])}),)
        yield Observation("replicas", "w", "s", f"0-{len(values) - 1}", (rank,), step, 0, "", FACTS, prints)


@pytest.mark.parametrize(
    ("samples", "codes"),
    [
        ({0: [1.0, 1.0], 10: [2.0, 2.001]}, []),
        ({0: [1.0, 1.0], 10: [1.01, 1.02]}, ["replicas-differ"]),
        ({843: [1.0, 1.00002], 1181: [1.0, 1.00003]}, []),
        ({843: [1.0, 1.5]}, ["replicas-differ"]),
        ({0: [1.0, 1.0], 10: [1.0, float("nan")]}, ["replicas-differ"]),
        ({0: [1.0] * 3, 5: [1.1] * 3, 7: [1.2, 1.2, 9.0]}, ["replica-departed"]),
        ({0: [1.0] * 3, 1: [1.2, 1.2, 9.0]}, ["replicas-differ"]),
    ],
)
def test_a_difference_is_weighed(samples, codes):
    observed = [each for step, values in samples.items() for each in sample(step, values)]
    assert [finding.code for finding in Results().judge(observed[::-1], 0.0, is_over=False)] == codes


def test_a_sample_waits_for_its_last_rank_but_not_for_ever():
    results, (*early, _) = Results(), sample(0, [1.0, 2.0, 3.0])
    assert list(results.judge(early, 0.0, is_over=False)) == []
    assert [finding.ranks for finding in results.judge([], 31.0, is_over=False)] == [(0, 1)]


@given(st.integers(1, 12 * TENSORS_PER_SAMPLE))
def test_the_first_hundred_steps_sample_every_tensor_of_a_usual_model(count):
    schedule = Schedule()
    shares = [schedule.share_of(range(count)) for _ in range(100) if schedule.advance()]
    assert set().union(*shares) == set(range(count))
    assert max(map(len, shares)) <= TENSORS_PER_SAMPLE
