"""Hosts that die, go silent, or are briefly unreachable."""

import subprocess
import time

import pytest

from harness import eventually


def idle_job(lab, hosts, *variables, script="idle()"):
    lab.script(script)
    rendezvous = f"--nnodes 3 --master-addr {hosts.names[1]}"
    nodes = [hosts.start(lab, n + 1, f"{rendezvous} --node-rank {n} job.py", *variables) for n in range(3)]
    lab.wait_until_idle(3)
    return nodes


def no_rank_is_left(hosts):
    return not any("job.py" in command for n in (1, 2, 3) for command in hosts.commands(n).values())


@pytest.mark.parametrize("victim", [1, 3], ids=["the coordinator", "another"])
def test_a_host_that_is_cut_off_is_named_everywhere(lab, hosts, victim):
    nodes = idle_job(lab, hosts, "RANKRUN_HOST_TIMEOUT=4")
    hosts.cut(victim)
    for node in nodes:
        assert (node.ends(75).cause["code"], node.cause["hosts"]) == ("host-lost", [hosts.names[victim]])
    eventually(lambda: no_rank_is_left(hosts))


def test_a_killed_agent_is_named(lab, hosts):
    nodes = idle_job(lab, hosts)
    agent = min(pid for pid, command in hosts.commands(3).items() if "-m rankrun" in command)
    subprocess.run(hosts.on(3, "sh", "-c", f"kill -KILL {agent}"), check=True)
    for node in nodes[:2]:
        assert node.ends(75).cause["hosts"] == [hosts.names[3]]
    eventually(lambda: no_rank_is_left(hosts))


def test_hosts_that_are_lost_together_are_named_together(lab, hosts):
    lab.script("idle()")
    rendezvous = f"--nnodes 4 --master-addr {hosts.names[0]}"
    nodes = [
        hosts.start(lab, n, f"{rendezvous} --node-rank {n} job.py", "RANKRUN_HOST_TIMEOUT=6")
        for n in range(4)
    ]
    lab.wait_until_idle(4)
    hosts.cut(2, 3)
    for node in nodes[:2]:
        assert node.ends(75).cause["hosts"] == hosts.names[2:]


def test_an_interruption_of_five_seconds_does_no_harm(lab, hosts):
    nodes = idle_job(lab, hosts, script="touch(f'idle{rank}'); wait_for('go')")
    hosts.cut(3)
    time.sleep(5)
    hosts.mend(3)
    lab.write("go", "")
    for node in nodes:
        assert node.ends().report["findings"] == []
