"""Jobs started through a real sshd, from a login host that is not one of their nodes."""

import signal
import sys
import time

import pytest

from harness import eventually
from harness.launching import RANKRUN

DRIVER, LAUNCHER = "-m rankrun", "remote_node"
SHORT_HOST_TIMEOUT = "RANKRUN_HOST_TIMEOUT=8"


def test_a_job_trains(lab, ssh, training):
    job = ssh.start(lab, 0, f"{ssh.all} job.py")
    training(job)
    assert len(job.messages) == 1


def test_order_slots_arguments_and_variables(lab, ssh):
    one, two, three = ssh.names[1:]
    lab.write("hostfile", f"{three} slots=2\n{one}  # the spare\nroot@{two}:1\n")
    lab.script("""
        names = ("NCCL_DEBUG", "MINE", "NAMED", "UNNAMED")
        print(json.dumps([rank, os.uname().nodename, os.getcwd(), sys.argv[1:], *map(os.environ.get, names)]))
    """)
    arguments = r"""'a b' '' '$(touch x);"' "it's" '*' --hosts"""
    variables = ("NCCL_DEBUG=WARN", "NAMED=1", "UNNAMED=1")
    job = ssh.start(
        lab, 0, f"--hostfile hostfile --env MINE='x y' --env NAMED job.py {arguments}", *variables
    )
    typed = ["a b", "", '$(touch x);"', "it's", "*", "--hosts"]
    assert job.ends().printed == [
        [rank, host, str(lab.folder), typed, "WARN", "x y", "1", None]
        for rank, host in enumerate([three, three, one, two])
    ]


def test_a_failure_is_reported_once_and_without_secrets(lab, ssh):
    lab.script("""
        if rank != 2: idle()
        wait_for("go")
        raise KeyError(os.environ["HF_TOKEN"])
    """)
    lab.write("start", f'HF_TOKEN=hunter22 exec {" ".join(RANKRUN)} --report r.json --env HF_TOKEN "$@"')
    job = lab.start(f"{ssh.all} job.py", command=ssh.on(0, "sh", "start"))
    lab.wait_until_idle(2)
    processes = str([ssh.commands(number) for number in range(4)])
    lab.write("go", "")
    assert job.ends(1).err.count("Traceback") == 1
    assert f"rank 2 ({ssh.names[3]}) raised KeyError" in job.err
    assert "hunter22" not in processes + job.err + (lab.folder / "r.json").read_text()
    assert not ssh.leftovers()


def test_signals_reach_every_rank(lab, ssh):
    lab.script("""
        signal.signal(signal.SIGUSR1, lambda *_: touch(f"warned{rank}"))
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print("saved"), os._exit(0)))
        idle()
    """)
    job = ssh.start(lab, 0, f"{ssh.all} job.py")
    lab.wait_until_idle(3)
    ssh.signal(0, DRIVER, signal.SIGUSR1)
    lab.wait_for("warned0", "warned1", "warned2")
    ssh.signal(0, DRIVER, signal.SIGTERM)
    assert job.ends(143).out == "saved\n" * 3


def test_nothing_outlives_the_driver(lab, ssh):
    lab.script(
        "subprocess.Popen([sys.executable, '-c', 'input()'], stdin=-1, start_new_session=True); idle()"
    )
    ssh.start(lab, 0, f"{ssh.all} job.py")
    lab.wait_until_idle(3)
    ssh.signal(0, DRIVER, signal.SIGKILL)
    eventually(lambda: not ssh.leftovers(), ssh.leftovers)


@pytest.mark.parametrize("victim", [1, 3], ids=["node 0", "another"])
@pytest.mark.parametrize("fault", ["killed", "cut off"])
def test_a_lost_host_ends_the_job_everywhere(lab, ssh, fault, victim):
    lab.script("idle()")
    job = ssh.start(lab, 0, f"{ssh.all} job.py", SHORT_HOST_TIMEOUT)
    lab.wait_until_idle(3)
    ssh.signal(victim, LAUNCHER, signal.SIGKILL) if fault == "killed" else ssh.drop(victim, "iifname eth0")
    assert (job.ends(75).cause["code"], job.cause["hosts"]) == ("host-lost", [ssh.names[victim]])
    eventually(lambda: not ssh.leftovers(), ssh.leftovers)


def test_a_driver_that_is_cut_off_leaves_nothing_running(lab, ssh):
    lab.script("idle()")
    job = ssh.start(lab, 0, f"{ssh.all} job.py", "RANKRUN_HOST_TIMEOUT=4")
    lab.wait_until_idle(3)
    ssh.drop(0, "iifname eth0")
    assert job.ends(75).cause["code"] == "host-lost"
    eventually(lambda: not ssh.leftovers(), ssh.leftovers)


def test_a_login_that_stalls_on_large_packets(lab, ssh):
    ssh.drop(3, "iifname eth0 meta length > 1400")
    cause = ssh.start(lab, 0, f"{ssh.all} --no-python true", SHORT_HOST_TIMEOUT).ends(75).cause
    assert (cause["hosts"], "MTU" in cause["fix"]) == ([ssh.names[3]], True)


def test_a_short_interruption_ends_nothing(lab, ssh):
    lab.script("touch(f'idle{rank}'); wait_for('go'); print('done')")
    job = ssh.start(lab, 0, f"{ssh.all} job.py")
    lab.wait_until_idle(3)
    ssh.drop(2, "iifname eth0")
    time.sleep(5)
    ssh.mend(2)
    lab.write("go", "")
    assert job.ends().out == "done\n" * 3


def test_hosts_that_cannot_take_part_are_named(lab, ssh):
    job = ssh.start(lab, 0, f"--hosts {ssh.names[1]},nowhere --no-python true").ends(75)
    assert (job.cause["hosts"], "resolve" in job.cause["message"]) == (["nowhere"], True)

    job = ssh.start(lab, 0, f"{ssh.all} --remote-python /nowhere/python3 --no-python true").ends(78)
    assert (job.cause["code"], job.cause["hosts"]) == ("rankrun-missing", ssh.names[1:])
    assert "pip install" in job.cause["fix"]

    python = f"""
        #!/bin/sh
        [ $(hostname) = {ssh.names[2]} ] && older="import rankrun; rankrun._version.__version__ = '0.0.1';"
        code=$2; shift 2
        exec {sys.executable} -c "$older$code" "$@"
    """
    job = ssh.start(
        lab, 0, f"{ssh.all} --remote-python {lab.write('python', python, True)} --no-python true"
    ).ends(78)
    assert (job.cause["code"], job.cause["hosts"]) == ("rankrun-differs", [ssh.names[2]])

    ssh.drop(1, f"ip saddr {ssh.address(3)}")
    job = ssh.start(lab, 0, f"{ssh.all} --no-python true").ends(78)
    assert (job.cause["code"], job.cause["hosts"]) == ("host-unreachable", [ssh.names[1], ssh.names[3]])
    eventually(lambda: not ssh.leftovers(), ssh.leftovers)


def test_names_that_only_the_login_host_knows(lab, ssh):
    for name in ssh.names[1:]:
        (ssh.folder / name / "etc/hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
    job = ssh.start(lab, 0, f"{ssh.all} --no-preflight --no-python sh -c 'echo $RANK $MASTER_ADDR'").ends()
    assert sorted(job.out.splitlines())[1:] == [f"{rank} {ssh.address(1)}" for rank in (1, 2)]


def test_a_working_directory_that_a_host_lacks(lab, ssh):
    command = ssh.on(0, "sh", "-c", 'mkdir /run/mine && cd /run/mine && exec "$@"', "-", *RANKRUN)
    assert "folder-missing" in lab.run(f"{ssh.all} --no-python true", command=command, exits=78).err
