"""The HTML page is self-contained, escapes what users wrote, and lines up the collectives."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.core.report import Incident, write_json
from rankrun.core.status_view import Frame, Lane, StatusView, Step
from rankrun.runs.page import align, write_page
from rankrun.runs.status import explain_report
from rankrun.runs.text import exact_duration
from rankrun.runs.text import lanes as list_lanes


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


def with_tasks(status_view):
    """Adds nine idle threads and a stuck worker to the rank at fault."""
    stacks = {f"thread {n}": Frame("threading.py", 320, "wait") for n in range(9)}
    stacks["a DataLoader worker"] = Frame("data.py", 7, "__getitem__", "file.read()", own=True)
    tasks = [Lane("0", "gpu-01", f"in {name}", True, (frame,), task=name) for name, frame in stacks.items()]
    return replace(status_view, lanes=(*status_view.lanes, *tasks))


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


@pytest.mark.parametrize("number", [2, 300])
def test_every_incident_is_on_the_page_and_many_are_summed_up_first(runs, page, number):
    report, text = runs.report(cause=None), "<script>\x00"
    cause = replace(runs.cause, message=f"{text}\n{text}", hosts=(text,))
    start = report.run.start_time
    incidents = [Incident(n, cause, start + 60 * n, start + 60 * n + 6, text) for n in range(number)]
    card = page(None, replace(report, incidents=tuple(incidents))).find(".//section[@class='incidents']")
    assert words(card.find("h2")).startswith(f"{number} incidents; time lost: {exact_duration(6 * number)}")
    assert len(card.findall("div[@class='uptime']/i")) == number
    first, *others = (len(body) for body in card.iter("tbody"))
    assert (first, others) == ((2, []) if number == 2 else (1, [300]))
    assert [words(cell) for cell in list(card.iter("tr"))[-1]][1:3] == ["6.0 s", "<script>?"]
    assert card.find(".//script") is None


def test_threads_and_workers_have_stacks_but_no_row_in_the_timeline(runs, page):
    root = page(with_tasks(runs.status_view))
    assert [row[0] for row in grid(root)] == ["rank 0", "ranks 1-15"]
    assert [words(h2) for h2 in root.iter("h2")][-2:] == ["Stacks", "Threads and workers"]
    workers = root.findall(".//div[@class='stacks']")[1]
    assert len(workers) == 10
    assert "rank 0 gpu-01 in a DataLoader worker" in words(workers[0])


def test_idle_threads_crowd_out_neither_a_rank_nor_a_worker_from_the_text(runs):
    ranks, tasks = list_lanes(with_tasks(runs.status_view)).split("Their threads and workers:\n")
    assert "ranks 1-15" in ranks
    assert tasks.startswith("  rank 0 (gpu-01) in a DataLoader worker\n      data.py:7 in __getitem__")
    assert "threads or workers in 6 more places" in tasks


def test_hosts_to_avoid_are_named(runs, tmp_path):
    document = {**runs.report().to_json(), "bad_hosts": ["gpu-01", "gpu-02"]}
    write_json(document, "report.json")
    write_page(tmp_path / "page.html", document, None, "")
    for shown in (explain_report("report.json").paragraphs[-2], (tmp_path / "page.html").read_text()):
        assert "osts to avoid: gpu-[01-02]" in shown
