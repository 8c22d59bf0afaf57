"""Launchers started by hand become one job."""

import os
import signal
import socket

import pytest

from harness import CASES, eventually
from harness.launching import free_port

TRAIN = CASES / "healthy/train_ddp.py"
WHO = """
    names = ("RANK", "WORLD_SIZE", "GROUP_RANK", "LOCAL_WORLD_SIZE")
    print(json.dumps([int(os.environ[name]) for name in names]))
"""


def rendezvous(backend, port, node, nodes=2):
    if backend == "static":
        return f"--nnodes {nodes} --master-addr 127.0.0.1 --master-port {port} --node-rank {node}"
    return f"--nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-id job"


def test_unequal_nodes_train_together(lab):
    port = free_port()
    nodes = [lab.start(f"{rendezvous('static', port, node)} --nproc {node + 1} {TRAIN}") for node in (1, 0)]
    for node in nodes:
        assert node.ends().report["checks"]["symmetry"] == node.report["checks"]["reachability"] == "pass"
        assert node.report["run"]["world_size"] == 3
    assert sum("loss" in node.out for node in nodes) == 1


def test_ranks_follow_node_ranks(lab):
    lab.script(WHO)
    nodes = lab.nodes("--nproc 2 job.py", "job.py", "--nproc 2 job.py")
    assert [node.ends().printed for node in nodes] == [
        [[0, 5, 0, 2], [1, 5, 0, 2]],
        [[2, 5, 1, 1]],
        [[3, 5, 2, 2], [4, 5, 2, 2]],
    ]


def test_roles_may_run_different_scripts(lab):
    for name in ("train", "judge"):
        lab.script(f"print('{name}', os.environ['ROLE_RANK'], os.environ['ROLE_WORLD_SIZE'])", f"{name}.py")
    nodes = lab.nodes("--role a train.py", "--role b judge.py --other")
    assert [node.ends().out for node in nodes] == ["train 0 1\n", "judge 0 1\n"]


def test_a_missing_node_is_named(lab):
    port = free_port()
    nodes = [lab.start(f"{rendezvous('static', port, 0, 4)} --no-python true").says("waiting for nodes 1-3")]
    nodes.append(lab.start(f"{rendezvous('static', port, 2, 4)} --join-timeout 2 --no-python true"))
    for node in nodes:
        assert node.ends(75).cause["code"] == "host-missing"
        assert "nodes 1,3 did not join" in node.cause["message"]


def test_no_coordinator_at_the_endpoint(lab):
    job = lab.run(f"{rendezvous('static', free_port(), 1)} --join-timeout 1 --no-python true", exits=75)
    assert "node 0" in job.cause["message"]


@pytest.mark.parametrize("node_rank", [0, 1])
def test_a_duplicate_node_rank_is_refused(lab, node_rank):
    port = free_port()
    for node in [lab.start(f"{rendezvous('static', port, node_rank)} --no-python true") for _ in range(2)]:
        assert node.ends(78).cause["code"] == "duplicate-node-rank"
        assert f"node rank {node_rank}" in node.cause["message"]


def test_launchers_that_disagree_on_the_size(lab):
    port = free_port()
    for node in [
        lab.start(f"{rendezvous('static', port, node, 2 + node)} --no-python true") for node in range(2)
    ]:
        assert node.ends(78).cause["code"] == "launchers-differ"


def test_a_wrong_token_is_rejected_and_the_job_goes_on(lab):
    port = free_port()
    first, other = (f"{rendezvous('static', port, node)} --no-python true" for node in range(2))
    coordinator = lab.start(first, env={"RANKRUN_TOKEN": "right"}).says("waiting for")
    assert lab.run(other, exits=78, env={"RANKRUN_TOKEN": "wrong"}).cause["code"] == "wrong-token"
    lab.run(other, env={"RANKRUN_TOKEN": "right"})
    coordinator.ends()


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_taken_port_names_its_holder(lab, nodes):
    with socket.create_server(("", port := free_port())):
        job = lab.run(f"{rendezvous('static', port, 0, nodes)} --no-python true", exits=78)
    assert job.cause["code"] == "port-in-use"
    assert f"process {os.getpid()}" in job.cause["message"]


def test_a_launcher_that_left_before_the_start_may_join_again(lab):
    port = free_port()
    line = [f"{rendezvous('static', port, node, 3)} --no-python true" for node in range(3)]
    coordinator = lab.start(line[0]).says("waiting for")
    quitter = lab.start(line[1])
    eventually(lambda: any(c.status == "ESTABLISHED" for p in lab.processes() for c in p.net_connections()))
    quitter.signal(signal.SIGINT)
    quitter.ends(130)
    for node in [lab.start(line[1]), lab.start(line[2]), coordinator]:
        node.ends()


def test_a_missing_script_outranks_a_missing_node(lab):
    job = lab.run(f"{rendezvous('static', free_port(), 0)} --join-timeout 1 gone.py", exits=78)
    assert job.cause["code"] == "script-missing"
