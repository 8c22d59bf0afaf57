from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from rankrun_preflight.symmetry.grouping import condense, differences, disagreement


@given(st.lists(st.sampled_from("abcdefghi"), min_size=1, max_size=40), st.randoms())
def test_all_but_the_largest_group_are_blamed_in_whatever_order_they_answer(spread, values, random):
    items = list(spread(*values).items())
    random.shuffle(items)
    usual = Counter(values).most_common(1)[0][0]  # between equals, the first to occur
    findings = disagreement(dict(items), "it", "it-differs", "error", "")
    assert [rank for f in findings for rank in f.ranks] == [n for n, v in enumerate(values) if v != usual]


@given(st.lists(st.dictionaries(st.sampled_from("pqrstuvw"), st.sampled_from("abcdefgh")), max_size=30))
def test_any_number_of_differences_fit_a_screen_and_lose_no_culprit(spread, entries):
    parts = [
        finding
        for name, values in differences(spread(*entries), "unset")
        for finding in disagreement(values, name, "it-differs", "error", "")
    ]
    whole = condense(parts)
    assert len(whole) == any(of_node != entries[0] for of_node in entries)
    assert {host for f in whole for host in f.hosts} == {host for f in parts for host in f.hosts}
    assert all(len(f.render().splitlines()) <= 16 for f in whole)
