import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.platforms.hostlist import MAX_HOSTS, MAX_NAME, Host, expand, parse_hosts, read_hostfile
from rankrun.platforms.slurm import task_counts
from rankrun_preflight.ranksets import name_hosts


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[08-10,12],head", "gpu08 gpu09 gpu10 gpu12 head"),
        ("r[1-2]n[9-10].ib", "r1n9.ib r1n10.ib r2n9.ib r2n10.ib"),
        (" b, a ,", "b a"),
    ],
)
def test_ranges(text, names):
    assert expand(text) == names.split()


@given(st.frozensets(st.integers(0, 120), min_size=1, max_size=6))
def test_the_short_form_of_hosts_reads_back(numbers):
    names = sorted(f"gpu{number:03}" for number in numbers)
    assert expand(name_hosts(names)) == names


@given(st.text("ab01-,[]:@ ", max_size=10))
def test_no_text_gives_a_name_that_ssh_would_take_for_an_option(text):
    with contextlib.suppress(ValueError):
        assert not any(host.name.startswith("-") or " " in host.name for host in parse_hosts(text))


@pytest.mark.parametrize(
    "text", ["", "a[1-", "a[3-1]", "a[0-999999999]", "a[0-999][0-999]", "-oProxyCommand=x", "a:0", "a;b"]
)
def test_bad_lists(text):
    with pytest.raises(ValueError, match=r"host|range|unmatched"):
        parse_hosts(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_host_files_in_every_form(tmp_path, encoding):
    text = "# ours\r\n\r\n a slots = 8 max_slots=8\r\nb[1-2]:4 # two\r\nc\r\nc\r\nme@d\r\noff slots=0"
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    expected = [Host("a", 8), Host("b1", 4), Host("b2", 4), Host("c", 2), Host("me@d")]
    assert read_hostfile(str(tmp_path / "hosts")) == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("a\nb slot=2", "hosts:2: expected slots=N"), ("a 8", "slots=8"), ("a,8", "slots=8"), ("#", "no host")],
)
def test_bad_host_files(tmp_path, text, complaint):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        read_hostfile(str(tmp_path / "hosts"))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("g" * 900_000 + "[1-60000]", "325 characters"),
        ("g" + "[1]" * 300_000, "325 characters"),
        ("g" + "[1-60000]" * 100_000, "65536 hosts"),
        ("g[1-60000]\n" * 50_000, "262144 hosts"),
        ("g[1-60000] slots=0\n" * 50_000, "262144 hosts"),
    ],
    ids=["long name", "many brackets", "many ranges in a name", "many lines", "many lines without slots"],
)
def test_a_small_file_that_stands_for_too_much_is_refused(tmp_path, text, limit):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(ValueError, match=f"hosts:[15]: .* limit of {limit}"):
        read_hostfile(str(tmp_path / "hosts"))


@given(st.lists(st.sampled_from(["g", "g" * 200, "[1-40]", "[1-99999]", "[7]", ",", "[", "]"]), max_size=5))
def test_any_list_is_refused_or_within_the_limits(pieces):
    with contextlib.suppress(ValueError):
        names = expand("".join(pieces))
        assert 0 < len(names) <= MAX_HOSTS
        assert max(map(len, names)) <= MAX_NAME


def test_slurms_task_counts():
    assert task_counts("3,1(x2),2") == [3, 1, 1, 2]
