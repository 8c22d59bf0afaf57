"""How signals to the launcher reach the ranks."""

import signal

import pytest

from harness.launching import RANKRUN

SAVES = """
    def save(signum, _):
        time.sleep(1)
        print("saved after", signal.Signals(signum).name)
        os._exit(0)
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"):
        signal.signal(getattr(signal, name), save)
    idle()
"""
IGNORES_SIGNALS = (
    "signal.signal(signal.SIGTERM, signal.SIG_IGN); signal.signal(signal.SIGINT, lambda *_: touch('heard'))\n"
)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_ranks_get_the_signal_and_time_to_save(lab, signum):
    lab.script(SAVES)
    job = lab.start("--nproc 2 job.py")
    lab.wait_until_idle(2)
    job.signal(signum)
    assert job.ends(128 + signum).report["outcome"] == job.cause["code"] == "interrupted"
    assert job.out == f"saved after {signum.name}\n" * 2


def test_a_rank_behind_a_wrapper_gets_its_time_too(lab):
    lab.script(SAVES)
    job = lab.start("--no-python sh -c", f"{RANKRUN[0]} -u job.py; true")
    lab.wait_until_idle(1)
    job.signal(signal.SIGTERM)
    assert job.ends(143).out == "saved after SIGTERM\n"


@pytest.mark.parametrize("signum", [signal.SIGUSR1, signal.SIGUSR2])
@pytest.mark.parametrize(
    "words", ["job.py", f"--no-python sh -c '{RANKRUN[0]} job.py; true'"], ids=["plain", "wrapped"]
)
def test_a_warning_signal_is_forwarded_and_ends_nothing(lab, signum, words):
    lab.script(f"""
        if rank == 0:
            signal.signal({signum.value}, lambda *_: touch("warned"))
        touch(f"idle{{rank}}")
        wait_for("go")
    """)
    job = lab.start(f"--nproc 2 {words}")
    lab.wait_until_idle(2)
    job.signal(signum)
    lab.wait_for("warned")
    job.says(f"did not forward {signum.name} to rank 1")
    lab.write("go", "")
    job.ends()


def test_nohup(lab):
    lab.script("touch('idle0'); wait_for('go'); os.kill(os.getpid(), signal.SIGHUP); time.sleep(0.3)")
    job = lab.start("job.py", command=("nohup", *RANKRUN))
    lab.wait_until_idle(1)
    job.signal(signal.SIGHUP)
    lab.write("go", "")
    job.ends()


@pytest.mark.parametrize("trigger", ["failure", "signal"])
def test_the_grace_period_is_honoured(lab, trigger):
    lab.script(f"""{IGNORES_SIGNALS}
if rank == 1 and sys.argv[1] == "failure":
    wait_for("idle0")
    sys.exit(4)
touch(f"idle{{rank}}")
time.sleep(20)
touch("outlived")
""")
    job = lab.start(f"--nproc 2 --shutdown-timeout 0.5 job.py {trigger}")
    if trigger == "signal":
        lab.wait_until_idle(2)
        job.signal(signal.SIGTERM)
    job.ends(4 if trigger == "failure" else 143)
    assert not (lab.folder / "outlived").exists()


def test_a_second_interrupt_kills(lab):
    lab.script(f"{IGNORES_SIGNALS}idle()")
    job = lab.start("--shutdown-timeout 9999 job.py")
    lab.wait_until_idle(1)
    job.signal(signal.SIGINT)
    lab.wait_for("heard")
    job.signal(signal.SIGINT)
    job.ends(130)
    assert not lab.processes()


def test_an_interrupted_job_is_not_restarted(lab):
    lab.script("print('started'); idle()")
    job = lab.start("--max-restarts 3 job.py")
    lab.wait_until_idle(1)
    job.signal(signal.SIGTERM)
    assert job.ends(143).out == "started\n"
