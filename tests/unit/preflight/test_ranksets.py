import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun_preflight.ranksets import format_ranks, name_hosts, name_ranks, parse_ranks

RANKS = st.frozensets(st.integers(0, 300), min_size=1)


@given(RANKS)
def test_the_short_form_reads_back(ranks):
    assert parse_ranks(format_ranks(ranks)) == ranks


@given(RANKS, RANKS)
def test_a_list_is_the_union_of_its_parts(some, others):
    assert parse_ranks(f" {format_ranks(some)} , {format_ranks(others)}") == some | others


@pytest.mark.parametrize("text", ["", "a", "-1", "3-1", "1,,2", "1-2-3", "0-99999999", "٣"])
def test_what_is_no_set_of_ranks(text):
    with pytest.raises(ValueError, match=r"rank|range"):
        parse_ranks(text)


def test_names_fit_a_line_at_any_scale():
    assert name_ranks([2]) == "rank 2"
    assert name_ranks([0, 1, 2, 3, 7]) == "ranks 0-3,7"
    assert name_ranks(range(3, 16384, 8)) == "ranks 3,11,...,16379"
    assert name_ranks([*range(0, 16384, 2), 16385]).endswith("14,... (8193 in all)")
    assert name_hosts(["gpu02", "gpu01", "gpu04", "head"]) == "gpu[01-02,04],head"
