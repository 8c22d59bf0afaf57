"""A job that stands still is explained, and stopped on request. One that works without collectives is not."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from harness import CASES, eventually, marked_line
from harness.cases import Case, cases_in

STALLS = CASES / "stalls"
LIMITED = "--no-preflight --stall-timeout 2"
HEADLINES = {
    "loader_blocks": "a DataLoader worker of rank 1 is blocked opening shard",
    "dead_file_system": "ranks 0-1 are blocked opening checkpoint0 and other files",
    "tracker_never_closed": "the thread 'uploader' keeps rank 0 from exiting",
    "stale_build_lock": "rank 1 is waiting to lock a file",
    "read_blocks_jax": "rank 1 is blocked reading a pipe",
}
IMPORTS = "import fcntl, multiprocessing, socket, threading\nfrom concurrent import futures\n"
# What each script stalls in, and the words that explain it.
STALLED = {
    "waiting to lock /": """
        fcntl.flock(held := open("cache", "w"), fcntl.LOCK_EX)
        fcntl.flock(open("cache", "w"), fcntl.LOCK_EX)  # cause
    """,
    "waiting to lock a file": """
        touch("cache.lock")
        while os.path.exists("cache.lock"):
            print("still held"); time.sleep(0.2)  # cause
    """,
    "is waiting to lock a": """
        import filelock
        fcntl.flock(held := open("download", "w"), fcntl.LOCK_EX)
        filelock.FileLock("download").acquire()  # cause
    """,
    "polling in a loop": "while not os.path.exists('ready'): pass  # cause",
    "rank 0 is polling in a loop": """
        while True:
            try: open("shard"); break
            except OSError as error: print(error); time.sleep(0.2)  # cause
    """,
    "waiting for input at a prompt": "input('Overwrite? ')  # cause",
    "waiting for the network": """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ours, theirs = socket.socketpair()
        ours.makefile().read()  # cause
    """,
    "the child process 'sleep' of rank 0 is sleeping": """
        subprocess.run(["sleep", "999"], timeout=999)  # cause
    """,
    "of rank 0 is blocked opening source": """
        def convert(): os.mkfifo("source"); open("source")
        if __name__ == "__main__": multiprocessing.get_context("spawn").Pool(1).apply(convert)  # cause
    """,
    "the thread 'saver_0' of rank 0 is blocked opening pipe": """
        def save():
            os.mkfifo("pipe"); open("pipe", "w")  # cause
        def beat():
            while True: print("alive"); time.sleep(0.1)
        threading.Thread(target=beat, daemon=True).start()
        futures.ThreadPoolExecutor(thread_name_prefix="saver").submit(save).result()
    """,
    "rank 0 is stopped by a signal": """
        time.sleep(1); os.kill(os.getpid(), signal.SIGSTOP)  # cause
    """,
}
# Each of these takes 6 s, and its stack is the same in nearly all samples.
WORKING = {
    "a native computation": "import re; signal.alarm(6); signal.signal(14, lambda *_: os._exit(0)); "
    "re.match('(a*)*b', 'a' * 99)",
    "a slow evaluation": "for batch in range(30): time.sleep(0.2)",
    "a counted loop": "step = 0\nwhile step < 30: time.sleep(0.2); step += 1",
    "a compiler's process": "subprocess.run([sys.executable, '-c', 'import time\\nfor _ in range(30): "
    "time.sleep(0.2)'])",
    "an upload in a thread": """
        def upload():
            for part in range(30): time.sleep(0.2)
        threading.Thread(target=upload).start()
    """,
    "a poll for work that advances": """
        def convert():
            for part in range(30): time.sleep(0.2)
        converted = futures.ThreadPoolExecutor().submit(convert)
        while not converted.done(): time.sleep(0.05)
    """,
    "a tracker's last upload": """
        os.makedirs("site-packages", exist_ok=True); sys.path.append(os.path.abspath("site-packages"))
        os.mkdir("site-packages/neptune")
        pathlib.Path("site-packages/neptune/__init__.py").write_text(
            "import time\\ndef upload():\\n for _ in range(30): open('/dev/null', 'w').write('x' * 9999); "
            "time.sleep(0.2)"
        )
        threading.Thread(target=__import__("neptune").upload).start()
    """,
    "a slow download": """
        ours, theirs = socket.socketpair()
        def serve():
            for _ in range(30): theirs.send(b"x"); time.sleep(0.2)
            theirs.close()
        threading.Thread(target=serve).start()
        while ours.recv(1): pass
    """,
}


def write(lab, text, name="job.py"):
    indent = text[1 : len(text) - len(text.lstrip())] if text.startswith("\n") else ""
    return lab.script("".join(indent + line for line in IMPORTS.splitlines(True)) + text, name)


def headline(finding):
    return finding["message"].partition("\n")[0]


@pytest.mark.parametrize("case", [c for c in cases_in(STALLS) if c.name in HEADLINES], ids=repr)
def test_a_stalled_job_is_stopped_and_explained(lab, case):
    seconds = 7 if case.name == "loader_blocks" else 2  # an idle DataLoader wakes up every 5 s
    job = lab.run(f"--no-preflight --stall-timeout {seconds} {case.words}", exits=70)
    assert (job.report["outcome"], job.cause["code"], job.cause["ranks"]) == (
        "diverged",
        "job-stalled",
        case.odd,
    )
    assert headline(job.cause).endswith(HEADLINES[case.name])
    assert job.cause["locations"][0]["line"] == marked_line(case.path)


def test_each_cause_is_named_in_a_job_with_no_collectives(lab):
    scripts = {words: write(lab, text, f"job{n}.py") for n, (words, text) in enumerate(STALLED.items())}
    options = f"{LIMITED} --shutdown-timeout 999"
    jobs = {words: lab.start(options, script, stdin=subprocess.PIPE) for words, script in scripts.items()}
    for words, job in jobs.items():
        assert words in headline(job.ends(70).cause), job
        assert job.cause["locations"][0]["line"] == marked_line(scripts[words]), job
        job.process.stdin.close()
    assert lab.processes() == []


def test_a_program_that_is_not_python_can_stall_too(lab):
    job = lab.run(f"{LIMITED} --no-python sh -c 'mkfifo pipe; cat < pipe; true'", exits=70)
    assert "blocked opening pipe" in headline(job.cause)


def test_ranks_that_were_stopped_for_a_stall_are_not_said_to_have_finished(lab):
    lab.script("""
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0": time.sleep(999)
        for step in range(10): time.sleep(0.2)
    """)
    start = "import rankrun.job.attempt as a; a._IDLE_NOTICE_SECONDS = 1; import rankrun.__main__"
    job = lab.run(f"{LIMITED} --max-restarts 1 job.py", command=(lab.python, "-c", start))
    assert job.report["run"]["restarts"] == 1
    assert "have finished" not in job.err


def test_work_without_collectives_is_no_stall(lab):
    scripts = [write(lab, text, f"job{n}.py") for n, text in enumerate(WORKING.values())]
    for job in [lab.start(LIMITED, script) for script in scripts]:
        assert job.ends().report["findings"] == [], job


def test_sampling_imports_nothing_into_a_script(lab):
    lab.write(
        "job.py",
        "import sys, time\nbefore = set(sys.modules)\nfor _ in range(20): time.sleep(0.1)\n"
        "print(set(sys.modules) - before)",
    )
    assert lab.run(f"{LIMITED} job.py").out == "set()\n"


def test_workers_do_not_use_up_the_launchers_descriptors(lab):
    lab.script("""
        import torch
        loader = iter(torch.utils.data.DataLoader(range(20), num_workers=20))
        started = lambda: sum(name.startswith("started") for name in os.listdir())
        touch(f"started{rank}")
        while started() < 3: time.sleep(0.1)
        time.sleep(1)
    """)
    limited = ("sh", "-c", 'ulimit -n 160; exec "$@"', "sh", lab.python, "-m", "rankrun")
    job = lab.run("--no-preflight --nproc 3 job.py", command=limited)
    assert "Too many open files" not in job.err
    assert job.report["findings"] == []


def test_only_a_loaders_workers_get_a_thread(lab):
    """A sandbox calls `unshare` in a child process, which fails if that has a second thread."""
    lab.script("""
        import multiprocessing, torch
        def threads(*_): return len(os.listdir("/proc/self/task"))
        if __name__ == "__main__":
            with multiprocessing.get_context("fork").Pool(1) as pool: print(pool.apply(threads))
    """)
    assert lab.run("--no-preflight job.py").printed == [1]


def test_a_spawned_worker_is_followed_to_its_line(lab):
    script = lab.script("""
        import torch
        def collate(batch): os.mkfifo("shard"); open("shard")  # cause
        if __name__ == "__main__":
            options = {"num_workers": 1, "collate_fn": collate, "multiprocessing_context": "spawn"}
            next(iter(torch.utils.data.DataLoader([0], **options)))
    """)
    job = lab.run(f"{LIMITED} job.py", exits=70)
    assert "a DataLoader worker" in headline(job.cause)
    assert job.cause["locations"][0]["line"] == marked_line(script)


def test_a_debugger_and_a_suspension_do_not_count(lab):
    lab.script("touch('idle0'); breakpoint()", "debugged.py")
    lab.script("touch('idle1')\nwhile not os.path.exists('resumed'): print('step'); time.sleep(0.1)")
    debugged = lab.start(f"{LIMITED} debugged.py", stdin=subprocess.PIPE)
    suspended = lab.start(f"{LIMITED} job.py")
    lab.wait_until_idle(2)
    launcher = psutil.Process(suspended.process.pid)
    family = [launcher, *launcher.children(recursive=True)]
    for process in family:
        process.suspend()
    lab.script("time.sleep(999)", "stalled.py")
    lab.run("--no-preflight --stall-timeout 4 stalled.py", exits=70)
    for process in family:
        process.resume()
    steps = suspended.out.count("step")
    eventually(lambda: suspended.out.count("step") > steps + 15)
    lab.write("resumed", "")
    debugged.process.communicate(b"continue\n")
    assert debugged.ends().report["findings"] == suspended.ends().report["findings"] == []


def test_a_stall_is_a_warning_by_default_and_its_rhythm_reaches_the_next_run(lab, gloo):
    gloo("""
        dist.barrier()
        wait_for("mounted")
        dist.barrier()
    """)
    start = (
        "import rankrun.watch.progress as p; p.WARNING_SECONDS = p.AUTO_SECONDS = 2; import rankrun.__main__"
    )
    impatient = (lab.python, "-c", start)
    job = lab.start("--nproc 2 --skip reachability,scan job.py", command=impatient).says("[job-stalled]")
    lab.write("mounted", "")
    stalls = [finding for finding in job.ends().report["findings"] if finding["code"] == "job-stalled"]
    assert [(finding["severity"], finding["ranks"]) for finding in stalls] == [("warning", [0, 1])]
    (record,) = (lab.folder / ".state").rglob("last-good/*.json")
    document = json.loads(record.read_text())
    assert document["rhythm"]["longest_pause"] >= 2

    record.write_text(json.dumps({**document, "rhythm": {"longest_pause": 2.0}}))
    os.unlink(lab.folder / "mounted")
    job = lab.run("--nproc 2 --no-preflight --stall-timeout auto job.py", command=impatient, exits=70)
    assert "longest pause before was 2 s. The limit of --stall-timeout auto" in job.cause["message"]


def test_the_hang_timeout_points_at_the_worker(lab):
    case = Case(STALLS / "loader_blocks.py")
    job = lab.run(f"--no-preflight --hang-timeout 3 {case.words}", exits=70)
    assert (job.cause["code"], job.cause["locations"][0]["line"]) == ("hang-timeout", marked_line(case.path))


@pytest.mark.parametrize("ranks_first", [True, False])
def test_explain_says_where_a_job_was_at_its_time_limit(lab, gloo, ranks_first):
    """SLURM signals every process, so the ranks may be dead before their launchers can ask them."""
    gloo("""
        pathlib.Path(f"pid{rank}").write_text(str(os.getpid()))
        def evaluate(): idle()
        if rank == 1: evaluate()
        dist.barrier()
    """)
    nodes = lab.nodes("job.py", "job.py", options="--no-preflight")
    lab.wait_for("idle1")
    eventually(lambda: "in barrier, for" in lab.run("status").out)
    for rank in range(2) if ranks_first else ():
        os.kill(int((lab.folder / f"pid{rank}").read_text()), signal.SIGTERM)
    if not ranks_first:
        nodes[1].signal(signal.SIGTERM)
    assert [node.code for node in nodes] == [143, 143]
    explained = lab.run("explain").out
    assert "in evaluate" in explained
    assert "in barrier" in explained


def test_a_persistent_straggler_is_named_once(lab):
    case = Case(STALLS / "collector_straggler.py")
    job = lab.start(f"--no-preflight {case.words}").says("[rank-slow]")
    lab.write("done", "")
    (finding,) = job.ends().report["findings"]
    assert (finding["code"], finding["severity"], finding["ranks"]) == ("rank-slow", "warning", case.odd)
    assert finding["locations"][0]["line"] == marked_line(case.path)
    assert "of the job's time" in headline(finding)


def test_the_stacks_at_a_signal_reach_the_driver(lab):
    lab.script("""
        def evaluate(): idle()
        evaluate()
    """)
    job = lab.start("--no-preflight --hosts localhost,localhost job.py")
    lab.wait_until_idle(2)
    job.signal(signal.SIGTERM)
    job.ends(143)
    assert "in evaluate" in lab.run("explain").out
