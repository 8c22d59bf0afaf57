"""--nnodes MIN:MAX on real hosts."""

import signal
import subprocess

from harness import eventually

TRAINING = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    size, attempt = dist.get_world_size(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    weight, step = torch.load("checkpoint.pt") if os.path.exists("checkpoint.pt") else (torch.zeros(1), 0)
    first, over = step, torch.zeros(1)
    while not over:
        dist.all_reduce(gradient := torch.ones(1))
        weight, step = weight + gradient / size, step + 1
        if rank == 0:
            torch.save((weight, step), "next.pt")
            os.replace("next.pt", "checkpoint.pt")
            if step == first + 3:
                print(json.dumps({"attempt": attempt, "size": size, "first": first, "weight": weight.item()}))
                touch(f"trains{attempt}")
        over += os.path.exists("go")
        dist.all_reduce(over)
        time.sleep(0.1)
    dist.destroy_process_group()
"""
WAITING = """
    touch(f"attempt{os.environ['TORCHELASTIC_RESTART_COUNT']}-rank{rank}of{os.environ['WORLD_SIZE']}")
    wait_for("go")
"""


def kill_everything(hosts, number):
    pids = [str(pid) for pid, command in hosts.commands(number).items() if "python" in command]
    subprocess.run(hosts.on(number, "sh", "-c", f"kill -KILL {' '.join(pids)}"), check=False)


def test_training_goes_on_without_a_killed_host_and_takes_it_back(lab, hosts):
    lab.script(TRAINING)
    words = (
        f"--nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint {hosts.names[1]} --rdzv-conf last_call_timeout=3"
    )
    nodes = {number: hosts.start(lab, number, f"{words} job.py") for number in (2, 3)}
    for node in nodes.values():  # so that neither misses the last call
        node.says("waiting for the coordinator")
    nodes[1] = hosts.start(lab, 1, f"{words} job.py")
    lab.wait_for("trains0")
    kill_everything(hosts, 3)
    lab.wait_for("trains1")
    nodes[3] = hosts.start(lab, 3, f"{words} job.py")
    lab.wait_for("trains2")
    lab.write("go", "")
    for node in nodes.values():
        left = [(finding["code"], finding["hosts"]) for finding in node.ends().report["findings"]]
        assert ("host-left", [hosts.names[3]]) in left
    attempts = nodes[1].printed
    assert [attempt["size"] for attempt in attempts] == [3, 2, 3]
    assert attempts[2]["first"] >= attempts[1]["first"] + 3 >= 6
    assert all(attempt["weight"] == attempt["first"] + 3 for attempt in attempts)
    eventually(lambda: not hosts.leftovers())


def test_through_ssh_the_job_continues_without_hosts_that_never_joined_or_were_lost(lab, ssh):
    lab.script(WAITING)
    ssh.signal(3, "sshd", signal.SIGKILL)
    job = ssh.start(lab, 0, f"{ssh.all} --nnodes 1:3 --skip scan job.py")
    lab.wait_for("attempt0-rank0of2", "attempt0-rank1of2")
    ssh.signal(2, "remote_node", signal.SIGKILL)
    lab.wait_for("attempt1-rank0of1")
    lab.write("go", "")
    found = [(finding["code"], finding["hosts"]) for finding in job.ends().report["findings"]]
    assert found == [("host-left-out", [ssh.names[3]]), ("host-left", [ssh.names[2]])]
