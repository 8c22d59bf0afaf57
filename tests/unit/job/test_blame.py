import random

from rankrun.checks.devices import hosts_with_bad_devices, new_faults
from rankrun.job.blame import BlameRecord
from rankrun_preflight.findings import Finding, Location


def failure(rank, line=1):
    return Finding("rank-raised", "error", "", ranks=(rank,), locations=(Location("train.py", line),))


def test_a_node_is_a_suspect_after_two_of_three_failures():
    record = BlameRecord()
    blamed = ["a", "b", None, "a", "b", "a"]
    assert [record.add(node, failure(0)) for node in blamed] == [False] * 5 + [True]


def test_a_different_failure_on_the_replacement_clears_nobody():
    record = BlameRecord()
    for _ in range(2):
        record.add("a", failure(0))
    assert record.acquit("spare", failure(0, line=2)) == record.acquit("b", failure(1)) == []
    assert record.acquit("spare", failure(0)) == ["a"]


def test_a_bug_on_any_one_rank_costs_one_replacement():
    for seed in range(50):
        rng = random.Random(seed)
        record, holder, bug = BlameRecord(), 0, failure(rng.randrange(64), rng.randrange(500))
        for _ in range(rng.randrange(3, 40)):
            record.acquit(holder, bug)
            if record.add(holder, bug):
                holder += 1
        assert (holder, record.suspects) == (1, {})


def device(code, message="", severity="warning", hosts=()):
    return Finding(code, severity, message, hosts=hosts)


def test_what_stopped_ranks_leave_behind_is_no_fault():
    leftovers = [
        device("device-held", severity="error"),
        device("device-memory-low"),
        device("tpu-lock-held"),
    ]
    assert new_faults(leftovers, []) == []


def test_only_faults_that_have_appeared_or_grown_are_new():
    at_start = [device("gpu-ecc-errors", "1 error"), device("gpu-throttled", "heat")]
    assert new_faults([at_start[0], device("gpu-throttled", "power")], at_start) == []
    worse = [device("gpu-ecc-errors", "2 errors"), device("gpu-lost")]
    assert new_faults(worse, at_start) == worse


def test_a_refusal_blames_hardware_and_not_what_all_hosts_share():
    def bad(code, *hosts):
        return hosts_with_bad_devices([device(code, severity="error", hosts=hosts)], 2)

    assert bad("gpu-lost", "a", "b") == {"a", "b"}
    assert bad("too-many-ranks", "a") == {"a"}
    assert bad("too-many-ranks", "a", "b") == bad("script-differs", "a") == bad("shm-small", "a") == set()
