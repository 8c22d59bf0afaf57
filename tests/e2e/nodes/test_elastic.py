"""--nnodes MIN:MAX, with launchers on loopback and ranks that import no framework."""

import signal

import psutil
import pytest

from harness import ROOT, eventually
from harness.launching import free_port

LLAMA = ROOT / "tests/unit/preflight/memory/data/llama3_70b.json"
# Each attempt leaves a file named for its count and its size, and runs until it is told to end.
JOB = """
    attempt, size = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["WORLD_SIZE"]
    names = ("GROUP_RANK", "GROUP_WORLD_SIZE", "MASTER_PORT", "RANKRUN_RUN_ID")
    print(json.dumps([int(attempt), rank, int(size), *map(os.environ.get, names)]))
    touch(f"attempt{attempt}-rank{rank}of{size}")
    while not os.path.exists("go"):
        if os.path.exists(f"fail{attempt}-{rank}"):
            sys.exit(7)
        time.sleep(0.02)
"""


class Job:
    def __init__(self, lab, nnodes, options="", last_call=0):
        self.lab = lab
        lab.script(JOB)
        lab.write("odd/job.py", "print('another script')")
        rendezvous = f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --nnodes {nnodes}"
        self.words = f"{rendezvous} --skip scan {options} --rdzv-conf last_call_timeout={last_call},is_host="

    def coordinator(self, words="job.py"):
        return self.lab.start(f"{self.words}1 {words}")

    def node(self, words="job.py"):
        return self.lab.start(f"{self.words}0 {words}")

    def runs(self, attempt, size):
        self.lab.wait_for(*(f"attempt{attempt}-rank{rank}of{size}" for rank in range(size)))

    def finish(self, *launchers):
        self.lab.write("go", "")
        for launcher in launchers:
            launcher.ends()


def codes(launcher):
    return [finding["code"] for finding in launcher.report["findings"]]


def test_nodes_join_and_leave_and_only_failures_count_against_max_restarts(lab):
    job = Job(lab, "1:3", "--max-restarts 1")
    coordinator = job.coordinator()
    job.runs(0, 1)
    second = job.node("--nproc-per-node 2 job.py")
    job.runs(1, 3)
    lab.write("fail1-0", "")
    job.runs(2, 3)
    second.signal(signal.SIGTERM)
    job.runs(3, 1)
    assert second.ends(143).report["outcome"] == "interrupted"
    lab.write("fail3-0", "")
    assert codes(coordinator.ends(7)) == ["rank-exited", "rank-exited", "host-left"]
    assert (coordinator.report["run"]["restarts"], coordinator.report["run"]["world_size"]) == (3, 1)
    assert [line[:5] for line in second.printed] == [[a, r, 3, "1", "2"] for a in (1, 2) for r in (1, 2)]
    assert len({line[-1] for line in coordinator.printed + second.printed}) == 1


def test_new_nodes_that_fail_their_checks_are_rejected_without_a_restart(lab):
    job = Job(lab, "1:2")
    coordinator = job.coordinator()
    job.runs(0, 1)
    assert job.node("odd/job.py").ends(78).cause["code"] == "script-differs"
    assert job.node("--flag fast job.py").ends(78).cause["code"] == "flags-differ"
    assert job.node("--nnodes 2 job.py").ends(78).cause["code"] == "launchers-differ"
    job.finish(coordinator)
    assert (codes(coordinator), coordinator.report["run"]["restarts"]) == (["host-left-out"] * 3, 0)
    assert len(coordinator.printed) == 1


def test_a_node_joins_a_job_whose_shared_script_was_edited_and_gives_it_its_seed(lab):
    job = Job(lab, "1:2")
    coordinator = job.coordinator()
    job.runs(0, 1)
    lab.script(JOB + "    print(json.dumps([9, os.environ['PYTHONHASHSEED']]))")
    second = job.node("--env PYTHONHASHSEED=5 job.py")
    job.runs(1, 2)
    job.finish(coordinator, second)
    assert (coordinator.printed[-1], second.printed[-1], codes(coordinator)) == ([9, "5"], [9, "5"], [])


def test_a_new_node_that_is_refused_at_the_restart_leaves_no_empty_place(lab):
    job = Job(lab, "1:3", last_call=8)
    lab.script(JOB, "copy/job.py")
    coordinator = job.coordinator()
    job.runs(0, 1)
    late = job.node("copy/job.py").says("checked before it joins")
    job.node("odd/job.py").ends(78)  # new nodes are checked in turn, so the first has passed by now
    lab.script(JOB + "    # edited", "copy/job.py")
    assert late.ends(78).cause["code"] == "script-differs"
    job.runs(1, 1)
    job.finish(coordinator)


def test_a_rank_that_exits_just_ahead_of_its_host_is_no_failure(lab):
    job = Job(lab, "1:2")
    coordinator = job.coordinator()
    job.runs(0, 1)
    second = job.node()
    job.runs(1, 2)
    (rank,) = (each for each in lab.processes() if each.environ().get("RANK") == "1")
    lab.write("fail1-1", "")
    eventually(lambda: not rank.is_running())
    second.signal(signal.SIGTERM)
    job.runs(2, 1)
    job.finish(coordinator)


def test_copies_that_have_diverged_get_a_warning_at_a_restart(lab):
    job = Job(lab, "2:3", last_call=2)
    lab.script(JOB, "copy/job.py")
    others = [job.node(words).says("waiting for the coordinator") for words in ("copy/job.py", "job.py")]
    coordinator = job.coordinator()
    job.runs(0, 3)
    lab.script(JOB + "    # edited", "copy/job.py")
    others[1].signal(signal.SIGKILL)
    job.runs(1, 2)
    job.finish(coordinator, others[0])
    assert codes(coordinator) == ["host-left", "script-differs"]


def test_a_full_job_starts_at_once_and_a_spare_takes_a_lost_nodes_place(lab):
    job = Job(lab, "1:2", last_call=600)
    coordinator, victim = job.coordinator(), job.node()
    job.runs(0, 2)
    spare = job.node().says("stands by")
    victim.signal(signal.SIGKILL)
    job.runs(1, 2)
    idle = job.node().says("stands by")
    job.finish(coordinator, spare, idle)
    assert (codes(coordinator), idle.out) == (["host-left"], "")
    assert "ended before this node could join" in idle.err


@pytest.mark.parametrize("odd", [0, 2], ids=["the coordinator", "another"])
def test_a_node_that_fails_preflight_is_left_out(lab, odd):
    job = Job(lab, "2:3", last_call=600)
    nodes = [(job.node if n else job.coordinator)("odd/job.py" if n == odd else "job.py") for n in range(3)]
    job.runs(0, 2)
    job.finish(*nodes[:2])
    assert nodes[2].code == (78 if odd else 0)
    assert (codes(nodes[1]), nodes[odd].out) == (["host-left-out"], "")
    assert "the script differs" in nodes[1].err


@pytest.mark.parametrize(
    ("nnodes", "words", "code"),
    [
        ("2:3", ["job.py", "odd/job.py"], "script-differs"),
        ("1:2", [f"--model {LLAMA} --device cpu job.py"] * 2, "memory-exceeded"),
    ],
    ids=["too few would remain", "memory"],
)
def test_a_refusal_is_final_if_leaving_nodes_out_cannot_help(lab, nnodes, words, code):
    job = Job(lab, nnodes, "--max-restarts 3", last_call=0 if nnodes == "2:3" else 600)
    for launcher in job.coordinator(words[0]), job.node(words[1]):
        assert launcher.ends(78).cause["code"] == code


def test_a_host_that_is_frozen_or_whose_rank_exits_first_is_dropped(lab):
    job = Job(lab, "1:2", "--no-preflight --hang-timeout 8")
    lab.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        attempt, size = os.environ["TORCHELASTIC_RESTART_COUNT"], dist.get_world_size()
        while not os.path.exists("go") and not (rank and os.path.exists(f"preempted{attempt}")):
            dist.all_reduce(torch.ones(1))
            touch(f"attempt{attempt}-rank{rank}of{size}")
            time.sleep(0.05)
        pathlib.Path(f"left{attempt}").write_text(str(os.getpid()))
    """)
    coordinator = job.coordinator()
    job.runs(0, 1)
    frozen = job.node()
    job.runs(1, 2)
    launcher = psutil.Process(frozen.process.pid)
    for process in (launcher, *launcher.children(recursive=True)):
        process.suspend()
    job.runs(2, 1)
    preempted = job.node()
    job.runs(3, 2)
    lab.write("preempted3", "")
    lab.wait_for("left3")
    eventually(lambda: not psutil.pid_exists(int((lab.folder / "left3").read_text() or 1)))
    preempted.signal(signal.SIGTERM)
    job.runs(4, 1)
    job.finish(coordinator)
    assert codes(coordinator) == ["host-left", "host-left"]


def test_a_job_that_no_longer_fits_its_nodes_is_not_started_again(lab):
    lab.write("tiny/config.json", '{"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2}')
    job = Job(lab, "1:2", "--model tiny --device cpu --tp 2", last_call=2)
    other = job.node().says("waiting for the coordinator")  # so that it does not miss the last call
    coordinator = job.coordinator()
    job.runs(0, 2)
    other.signal(signal.SIGKILL)
    assert "layout-impossible" in coordinator.ends(75).cause["message"]
    assert len(coordinator.printed) == 1


def test_below_the_minimum_the_job_waits_and_then_gives_up(lab):
    job = Job(lab, "2:3")
    first = job.node()
    coordinator = job.coordinator("--join-timeout 12 job.py")
    job.runs(0, 2)
    first.signal(signal.SIGKILL)
    coordinator.says("[host-left]")
    second = job.node()
    job.runs(1, 2)
    second.signal(signal.SIGKILL)
    job.node("odd/job.py").ends(78)
    assert coordinator.ends(75).cause["code"] == "host-lost"
    eventually(lambda: not lab.processes())


@pytest.mark.parametrize(("signum", "code"), [(signal.SIGKILL, 75), (signal.SIGTERM, 143)])
def test_the_job_ends_with_its_coordinator(lab, signum, code):
    job = Job(lab, "1:2", last_call=600)
    coordinator, other = job.coordinator(), job.node()
    job.runs(0, 2)
    coordinator.signal(signum)
    other.ends(code)


@pytest.mark.parametrize("platform", ["--platform ray", "--tpu pod --zone z"])
def test_a_platform_that_cannot_be_elastic_says_so(lab, platform):
    assert "cannot be elastic" in lab.run(f"--nnodes 1:2 {platform} --dry-run job.py", exits=2).err
