import pytest

from rankrun_preflight.reachability.probe import ProbeState, check_reachability

DONE = ProbeState(0, "done", "gloo", host="a")


@pytest.mark.parametrize(
    ("state", "code"),
    [
        (
            ProbeState(1, "collective", error="the sum is wrong", wrong_result=True, host="b"),
            "collective-wrong",
        ),
        (ProbeState(1, "connecting", error="no route", host="b"), "collective-failed"),
        (ProbeState(1, "store", host="b"), "collective-timeout"),
    ],
)
def test_the_rank_at_fault_is_named(state, code):
    (finding,) = check_reachability([state, DONE], 20).findings
    assert (finding.code, finding.severity, finding.ranks, finding.hosts) == (code, "error", (1,), ("b",))


def test_only_a_whole_result_passes():
    assert check_reachability([DONE], 1).status == "pass"
    assert check_reachability([DONE, ProbeState(1, error="ours", broken=True)], 1).status == "unchecked"
    assert check_reachability([DONE, ProbeState(1)], 1, doubt="it may differ").status == "warn"


def test_many_different_errors_fit_a_screen():
    states = [ProbeState(rank, error=f"error {rank}", host=f"h{rank}") for rank in range(2000)]
    assert len(check_reachability(states, 1).findings[0].render().splitlines()) < 15


@pytest.mark.parametrize(
    ("odd", "code"), [({"world": 1}, "world-split"), ({"world": 2, "fell_back": True}, "cpu-fallback")]
)
def test_a_right_sum_in_the_wrong_world_fails(odd, code):
    result = check_reachability([ProbeState(0, "done", world=2), ProbeState(1, "done", **odd)], 1)
    assert (result.status, result.findings[0].code, result.findings[0].ranks) == ("fail", code, (1,))


@pytest.mark.parametrize(("stage", "words"), [("within", ", within b"), ("connecting", ", across hosts")])
def test_a_failure_says_which_step_broke(stage, words):
    states = [ProbeState(rank, "connecting", host="a", passed_within=True) for rank in (0, 1)]
    states += [ProbeState(rank, stage, host="b", passed_within=stage != "within") for rank in (2, 3)]
    assert words in check_reachability(states, 1).findings[0].message.splitlines()[0]
