"""What happens on one node reaches the others."""

import signal

import pytest

from harness import eventually
from harness.launching import free_port


def test_every_launcher_exits_with_the_code_of_the_rank_at_fault(lab):
    lab.script("""
        if rank == 2:
            wait_for("idle0", "idle1")
            sys.exit(42)
        idle()
    """)
    for node in lab.nodes("--nproc 2 job.py", "job.py"):
        assert node.ends(42).cause["ranks"] == [2]
    assert not lab.processes()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_launcher_that_dies_is_named(lab, victim):
    lab.script("idle()")
    nodes = lab.nodes("job.py", "job.py")
    lab.wait_until_idle(2)
    nodes[victim].signal(signal.SIGKILL)
    survivor = nodes[1 - victim].ends(75)
    assert (survivor.report["outcome"], survivor.cause["code"]) == ("host-lost", "host-lost")
    eventually(lambda: not lab.processes())


@pytest.mark.parametrize(("error", "shown"), [("gloo: Connection closed by peer", 0), ("bad batch", 1)])
def test_after_a_lost_host_secondary_errors_are_hidden(lab, error, shown):
    lab.script(f"""
        def fail(*_): raise RuntimeError({error!r})
        signal.signal(signal.SIGTERM, fail)
        idle()
    """)
    nodes = lab.nodes("job.py", "job.py")
    lab.wait_until_idle(2)
    nodes[1].signal(signal.SIGKILL)
    assert nodes[0].ends(75).err.count("Traceback") == shown


@pytest.mark.parametrize("target", [0, 1])
def test_a_signal_to_one_launcher_ends_all(lab, target):
    lab.script("idle()")
    nodes = lab.nodes("job.py", "job.py")
    lab.wait_until_idle(2)
    nodes[target].signal(signal.SIGTERM)
    assert [node.ends(143).report["outcome"] for node in nodes] == ["interrupted"] * 2


def test_losing_a_node_that_has_finished_does_no_harm(lab):
    lab.script("rank or (touch('working'), wait_for('go'))")
    rendezvous = f"--nnodes 2 --master-port {free_port()}"
    working = lab.start(f"{rendezvous} job.py").says("waiting for")  # so that it is the one to coordinate
    finished = lab.start(f"{rendezvous} --node-rank 1 --event-log-handler console job.py")
    finished.says("SUCCEEDED").signal(signal.SIGKILL)
    finished.ends(-signal.SIGKILL)
    lab.write("go", "")
    working.ends()


def test_a_suspended_launcher_is_named_and_its_job_is_left_alone(lab):
    lab.script("touch(f'idle{rank}'); wait_for('go')")
    # On one host, whichever comes first would coordinate.
    nodes = lab.nodes("job.py", "--rdzv-conf is_host=false job.py", env=[{"RANKRUN_HOST_TIMEOUT": "4"}] * 2)
    lab.wait_until_idle(2)
    nodes[1].signal(signal.SIGSTOP)
    lab.write("go", "")
    nodes[0].says(f"kill -CONT {nodes[1].process.pid}")
    nodes[1].signal(signal.SIGCONT)
    assert [node.ends().report["findings"] for node in nodes] == [[], []]
