"""A few seeds of the fuzzing campaign."""

import pytest

from campaign import fuzzing


@pytest.mark.parametrize("parser", fuzzing.PARSERS)
def test_damaged_input_is_read_or_refused(parser):
    assert [failure for seed in (*range(150), 5670) if (failure := fuzzing.failure(parser, seed))] == []
