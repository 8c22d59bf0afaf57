"""The jobs in tests/cases. harness/cases.py says how they are marked."""

import sys

import pytest

from harness import CASES
from harness.cases import Case, cases_in
from harness.launching import free_port

# The tests of the checks, of the runtimes and of stragglers run these.
ELSEWHERE = ("train_ddp", "profile_everywhere_jax", "slow_checkpoint", "raise_then_clean_up")
FAULTY, HEALTHY = (
    [case for case in cases_in(CASES / kind) if case.name not in ELSEWHERE] for kind in ("faulty", "healthy")
)


@pytest.mark.parametrize("case", FAULTY, ids=repr)
def test_a_faulty_job_is_explained(lab, case):
    job = case.run_explained(lab, "--no-preflight")
    assert job.report["outcome"] == ("failed" if "exits" in case.header else "diverged")


@pytest.mark.parametrize("case", HEALTHY, ids=repr)
def test_a_healthy_job_is_untouched(lab, case):
    case.run_unharmed(lab)


def test_a_process_of_another_job_may_join_a_ranks_world(lab):
    words = f"{CASES}/healthy/outsider_joins.py {free_port()}"
    job = lab.start(words).says("joining")
    outsider = lab.start(f"{words} late", command=(sys.executable,))
    assert [f["code"] for f in job.ends().report["findings"] if f["code"] != "ranks-waiting"] == []
    outsider.ends()


def test_local_ranks_that_are_passed_as_ranks(lab):
    case = Case(CASES / "faulty/local_rank_as_rank.py")
    for node in lab.nodes(str(case.path), str(case.path)):
        case.assert_explained(node.ends(70))
        assert "not LOCAL_RANK" in node.cause["fix"]


def test_a_data_loader_worker_that_joins_the_world_again(lab):
    case = Case(CASES / "faulty/spawned_worker_joins_again.py")
    # gloo's random ports decide who connects to whom. Up to half of the time, the job happens to work.
    for _ in range(12):
        if (job := lab.start(f"--hang-timeout 10 {case.words}")).code != 0:
            break
        assert all(finding["severity"] != "error" for finding in job.report["findings"])
    assert job.code != 0
    case.assert_names_the_line(job, job.cause)
    assert "joined the process group again" in job.cause["message"]
    assert "__main__" in job.cause["fix"]


def test_a_limit_on_the_size_of_files_shrinks_the_ring_buffer_or_is_reported(lab):
    case = Case(CASES / "faulty/watch_off_in_silence.py")

    def under(kib):
        return lab.start(case.words, command=("bash", "-c", f'ulimit -f {kib}; exec "$@"', "-", *lab.rankrun))

    case.assert_explained(under(4096).ends(70))
    job = under(32).ends()
    assert [finding["code"] for finding in job.report["findings"]] == ["watch-limited"]
    assert job.err.count("ulimit -f") == 1
