"""Trains with DDP and checkpoints, and suffers each of the given faults once.

    checkpointing.py STEPS [STEP:FAULT:RANK]...

It appends a JSON line to `events` for each fault, for each step of rank 0, and for the final weights. With
GROUP_TIMEOUT it sets the process group's timeout, and with HEARTBEATS it sends ft_launcher's heartbeats.
"""

import hashlib
import json
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

STEP_SECONDS, STEPS_PER_CHECKPOINT = 0.1, 20


def record(event, **details):
    with open("events", "a") as events:
        events.write(json.dumps({"event": event, "at": time.time(), "host": host, **details}) + "\n")


def read_from_dead_storage():
    os.mkfifo(path := f"dead{os.urandom(4).hex()}")
    Path(path).read_bytes()


FAULTS = {
    "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "stall-one": read_from_dead_storage,
    "stall-all": read_from_dead_storage,
    "bad-host": lambda: Path(f"bad-{host}").touch(),
}


def suffer_faults(step):
    for at, fault, victim in (word.split(":") for word in sys.argv[2:]):
        is_due = step == int(at) and (rank == int(victim) or fault == "stall-all")
        if is_due and not (marker := Path(f"fault-{at}-{rank}")).exists():
            marker.touch()
            if rank == int(victim):
                record("fault", fault=fault, step=step)
            FAULTS[fault]()
    if Path(f"bad-{host}").exists():
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


timeout = os.environ.get("GROUP_TIMEOUT")
dist.init_process_group("gloo", timeout=timeout and timedelta(seconds=float(timeout)))
rank, host = dist.get_rank(), socket.gethostname()
monitor = None
if "HEARTBEATS" in os.environ:
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    (monitor := RankMonitorClient()).init_workload_monitoring()

torch.set_num_threads(1)
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
momenta, first = [torch.zeros_like(weight) for weight in net.parameters()], 0
if Path("checkpoint").exists():
    weights, momenta, first = torch.load("checkpoint")
    net.load_state_dict(weights)
# Otherwise DDP reorders its buckets after a first step, and a restart would change the order of the sums.
model = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)

for step in range(first, int(sys.argv[1])):
    suffer_faults(step)
    time.sleep(STEP_SECONDS)  # it stands for the accelerator's work
    batch = torch.randn(8, 16, generator=torch.Generator().manual_seed(1000 * step + rank))
    (model(batch) - batch.sum(1, keepdim=True)).pow(2).mean().backward()
    with torch.no_grad():
        for weight, momentum in zip(net.parameters(), momenta, strict=True):
            weight -= 0.001 * momentum.mul_(0.9).add_(weight.grad)
    net.zero_grad()
    if monitor:
        monitor.send_heartbeat()
    if rank == 0:
        record("step", step=step, is_first=step == first)
        if (step + 1) % STEPS_PER_CHECKPOINT == 0:
            torch.save((net.state_dict(), momenta, step + 1), "checkpoint.new")
            os.replace("checkpoint.new", "checkpoint")

if rank == 0:
    weights = b"".join(weight.detach().numpy().tobytes() for weight in net.parameters())
    record("end", weights=hashlib.sha256(weights).hexdigest(), world_size=dist.get_world_size())
if monitor:
    monitor.shutdown_workload_monitoring()
dist.destroy_process_group()
