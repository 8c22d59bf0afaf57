"""The HTML page is self-contained, escapes what users wrote, and lines up the collectives."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.core.status_view import Frame, Lane, StatusView, Step
from rankrun.runs.page import align, write_page


@pytest.fixture
def page(runs, tmp_path):
    """Writes a page and parses it strictly, as XML, so that any stray markup is an error."""

    def page(status_view, report=None, title="train.py"):
        path = tmp_path / "new/page.html"
        write_page(path, (report or runs.report()).to_json(), status_view, title)
        text = path.read_text()
        return ElementTree.fromstring(
            text[text.index("<html") :].replace("<style>", "</meta>" * 3 + "<style>")
        )

    return page


def lane(ranks, *steps, odd=False):
    """Each step is a group and a position, and perhaps a state."""
    made = [Step(g, p, f"{g}{p}", "", "", len(steps) - n, *state) for n, (g, p, *state) in enumerate(steps)]
    return Lane(ranks, "gpu-01", "running", odd, steps=tuple(made))


def words(element):
    return "".join(element.itertext())


def grid(page):
    return [[next(cell.itertext(), "") for cell in row] for row in page.iterfind(".//tbody/tr")]


def test_the_outcome_the_timeline_and_the_stacks(runs, page):
    root = page(runs.status_view)
    assert "diverged (exit 70)" in words(root.find(".//header"))
    assert [words(h2)[:8] for h2 in root.iter("h2")] == ["deadlock", "Timeline", "Stacks"]
    assert grid(root) == [
        ["rank 0", "all_gather", "reduce_scatter", "broadcast"],
        ["ranks 1-15", "all_gather", "reduce_scatter", "all_reduce"],
    ]
    assert words(root.find(".//th[@class='divergence']")) == "divergence pointworld #42"
    assert len(root.findall(".//tr[@class='odd']")) == 1
    assert "float32[1] train.py:91" in root.find(".//div[@class='step parted']").get("title")
    assert "c10d_logger.py:83" in words(root.find(".//div[@class='frame library']"))


def test_it_needs_nothing_else_and_escapes_everything(runs, page):
    text = '"><script src="x">&</style>\x00\udc80'
    step = Step(text, 1, text, text, text, 1.0, "parted")
    status_view = StatusView(
        1e300, (Lane(text, text, text, True, (Frame(text, 1, text, text),), (step,)),), text
    )
    cause = replace(runs.cause, code=text, message=f"{text}\n{text}", fix=text, hosts=(text,))
    root = page(status_view, runs.report(cause=cause), text)
    assert not {element.tag for element in root.iter()} & {"script", "link", "img", "a"}
    assert not {name for element in root.iter() for name in element.attrib} & {"src", "href"}
    assert "url(" not in words(root.find(".//style"))
    assert words(root.find(".//h1")) == '"><script src="x">&</style>??'


@pytest.mark.parametrize("status_view", [None, StatusView(0, ())])
def test_without_a_status_view(page, status_view):
    root = page(status_view)
    assert "deadlock" in words(root)
    assert root.find(".//table") is None


def test_a_skipped_collective_leaves_a_marked_gap(page):
    lanes = (lane("0", ("w", 1), odd=True), lane("1", ("w", 1), ("w", 2, "waiting")), lane("2", ("x", 1)))
    assert grid(page(StatusView(0, lanes))) == [
        ["rank 0", "w1", "not called"],
        ["rank 1", "w1", "w2"],
        ["rank 2", "", "x1"],
    ]


def test_a_long_timeline_ends_just_after_the_divergence_point(page):
    steps = [("w", n, "parted" if n == 50 else "issued") for n in range(100)]
    (row,) = grid(page(StatusView(0, (lane("0", *steps),))))
    assert row[1:] == [f"w{n}" for n in range(29, 53)]


def test_many_groups_share_columns_and_a_stack(runs, page):
    stack = runs.status_view.lanes[0].stack
    lanes = [replace(lane(str(n), (f"tp{n // 4}", 1), ("w", 1)), stack=stack) for n in range(200)]
    root = page(StatusView(0, tuple(lanes)))
    assert [words(th) for th in root.iterfind(".//thead//th")] == ["ranks", "50 groups", "w #1"]
    assert [words(summary) for summary in root.iter("summary")] == ["ranks 0-199"]


def test_a_page_that_cannot_be_written(runs, scratch):
    with pytest.raises(NotADirectoryError):
        write_page(scratch.write("file", "") / "deep/page.html", runs.report().to_json(), None, "")


@given(st.lists(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 3)), unique=True), max_size=4))
def test_in_whatever_order_each_collective_gets_one_column(histories):
    columns = align([lane("0", *history) for history in histories])
    placed = [
        (row, (s.group, s.position), n) for n, column in enumerate(columns) for row, s in column.items()
    ]
    expected = [(row, key) for row, history in enumerate(histories) for key in history]
    assert sorted(each[:2] for each in placed) == sorted(expected)
    assert len({each[1:] for each in placed}) == len({key for _, key in expected})
