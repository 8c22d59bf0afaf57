import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankrun_preflight.symmetry.directories import (
    DirectoryFacts,
    Markers,
    check_shared,
    check_writable,
    choose_peers,
    match_directories,
)

TOKEN = "0123456789abcdef"


def sights(storage):
    by_rank = list(storage.values())
    return {
        node: [peer for peer in peers if by_rank[peer] == storage[node]]
        for node, peers in choose_peers(storage).items()
    }


@settings(max_examples=15)
@given(st.integers(0, 1023), st.integers(0, 100))
def test_a_rack_without_the_mount_is_found_among_a_thousand_hosts(spread, first, count):
    odd = {(first + step) % 1024 for step in range(count)}
    seen = sights(spread(*(rank if rank in odd else "nfs" for rank in range(1024))))
    assert max(map(len, seen.values())) <= 14
    findings = check_shared("/data", seen)
    assert {rank for finding in findings for rank in finding.ranks} == odd
    assert all(len(finding.render().splitlines()) < 12 for finding in findings)


@pytest.mark.parametrize(
    ("storage", "expected"), [("ab", "error h1"), ("abb", "error h0"), ("abab", "error h1 h3")]
)
def test_the_smaller_side_is_named(spread, verdict, storage, expected):
    assert verdict(check_shared("/data", sights(spread(*storage)))) == expected


def test_a_marker_seen_one_way_only_warns(spread, verdict):
    assert verdict(check_shared("/data", spread([1], []))) == "warning h1"


@pytest.mark.parametrize(
    ("given", "expected"),
    [(("ab", "ba"), [[0, 1], [1, 0]]), (("ab", "xy"), [[0, 0], [1, 1]]), (("ab", "b"), [[0], [1, 0]])],
)
def test_directories_are_matched_by_path_or_else_by_position(spread, given, expected):
    directories = spread(*([DirectoryFacts(path, "writable") for path in paths] for paths in given))
    assert [list(positions.values()) for positions in match_directories(directories)] == expected


@pytest.mark.parametrize(("free", "expected"), [(1 << 20, "warning h0"), (1 << 30, ""), (None, "")])
def test_free_space(spread, verdict, free, expected):
    assert (
        verdict(check_writable("--output-dir", spread(DirectoryFacts("a", "writable", "", free)), True))
        == expected
    )


def test_a_write_that_ends_after_the_check_leaves_nothing(tmp_path):
    markers = Markers(TOKEN, 0)
    markers.remove()
    markers.write(str(tmp_path))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("token", ["", "../" + TOKEN, TOKEN + "/", TOKEN + "\n"])
def test_a_marker_cannot_name_a_path(token):
    with pytest.raises(ValueError, match="malformed"):
        Markers(token, 0)
