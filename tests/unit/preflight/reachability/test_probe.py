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
        (ProbeState(1, "connecting", error="connect: No route to host", host="b"), "collective-failed"),
        (ProbeState(1, "store", host="b"), "collective-timeout"),
    ],
)
def test_the_rank_at_fault_is_named(state, code):
    (finding,) = check_reachability([state, DONE], 20).findings
    assert (finding.code, finding.severity, finding.ranks, finding.hosts) == (code, "error", (1,), ("b",))


def test_only_a_whole_result_passes():
    assert check_reachability([DONE], 1).status == "pass"
    assert check_reachability([DONE, ProbeState(1, error="ours", broken=True)], 1).status == "unchecked"
    assert check_reachability([DONE, ProbeState(1, "store")], 1, doubt="it may differ").status == "warn"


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


def failing_with(*errors):
    states = [ProbeState(rank, "connecting", "nccl", error, host="a") for rank, error in enumerate(errors)]
    return check_reachability(states, 1)


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        ("ifa != nullptr. Unable to find address for: eth9", "network interfaces"),
        ("Gloo connectFullMesh failed with no error", "firewall"),
        ("Gloo connectFullMesh failed with timed out connecting: SO_ERROR: Connection refused", "firewall"),
        ("FAILED_PRECONDITION: Gloo context initialization failed: no error", "firewall"),
        ("ss1.ss_family == ss2.ss_family. 2 vs 10", "IPv4 or IPv6"),
        ("The client socket has timed out after 9s while trying to connect to (a, 29500).", "firewall"),
        ("Bootstrap : no socket interface found", "NCCL_SOCKET_IFNAME"),
        (
            "socketStartConnect: Connect to 10.0.0.2<45763> failed : Software caused connection abort",
            "firewall",
        ),
        (
            "socketPollConnect: connect returned Connection refused, exceeded error retry count (35)",
            "firewall",
        ),
        ("socketPollConnect: connect to 10.0.0.2<5> returned No route to host, exceeded error", "firewall"),
        ("NET/IB : Got completion from peer 10.0.0.2<5> with status=12 opcode=0", "InfiniBand"),
        ("Error while creating shared memory segment /dev/shm/nccl-03v824 (size 4194660)", "/dev/shm"),
        ("Error: network IB not found.", "NCCL_NET"),
        ("Unable to initialize backend 'tpu': INTERNAL: Failed to open libtpu.so", "library"),
    ],
)
def test_an_error_that_is_known_to_be_fatal_refuses_with_its_own_fix(error, fix):
    result = failing_with("Connection closed by peer [10.0.0.2]:5", error)
    assert (result.status, result.findings[0].ranks) == ("fail", (1,))
    assert fix in result.findings[0].fix


@pytest.mark.parametrize(
    "errors",
    [
        ["Words of a later NCCL {0}"],
        ["CUDA error: an illegal memory access was encountered"],
        ["socketProgress: Connection closed by remote peer a<5>"],
        ["Cuda failure 2", "socketPollConnect: connect returned Connection refused"],
    ],
)
def test_any_other_error_is_a_warning_that_does_not_blame_the_network(errors):
    result = failing_with(*errors)
    assert result.status == "warn"
    assert errors[0] in result.findings[0].message
    assert "firewall" not in result.findings[0].render()


def test_a_rank_that_is_slow_to_start_proves_nothing():
    result = check_reachability([ProbeState(0, "store"), ProbeState(1)], 20)
    assert result.status == "warn"
    assert "firewall" not in result.findings[0].render()
