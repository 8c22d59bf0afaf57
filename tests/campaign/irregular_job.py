"""A healthy job whose quick steps are interrupted by long phases: irregular_job.py KIND:SECONDS:WHO...

WHO is `all`, or the rank that has the phase while the others wait for it.
"""

import hashlib
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist


def until(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield


def compile_in_python(seconds):
    for _ in until(seconds):
        sum(range(10_000))


def compile_in_native_code(seconds):
    for _ in until(seconds):
        hashlib.pbkdf2_hmac("sha256", b"", b"", 1_000_000)


def compile_in_a_child(seconds):
    code = f"import time\nend = time.time() + {seconds}\nwhile time.time() < end: pass"
    subprocess.run([sys.executable, "-S", "-c", code], check=True)


def compile_in_a_thread(seconds):
    with ThreadPoolExecutor() as pool:
        pool.submit(compile_in_native_code, seconds).result()


def download(seconds):
    ours, theirs = socket.socketpair()

    def serve():
        with theirs:
            for _ in until(seconds):
                theirs.sendall(bytes(1 << 14))
                time.sleep(0.5)

    threading.Thread(target=serve).start()
    while ours.recv(1 << 16):
        pass


class SlowImages(torch.utils.data.IterableDataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __iter__(self):
        for _ in until(self.seconds):
            time.sleep(1)
            yield torch.ones(8)


def evaluate(seconds):
    for batch in torch.utils.data.DataLoader(SlowImages(seconds), num_workers=1):
        with torch.no_grad():
            model(batch)


def checkpoint(seconds):
    with open(f"checkpoint{rank}", "wb") as file:
        for _ in until(seconds):
            file.write(bytes(1 << 16))
            os.fsync(file.fileno())
            time.sleep(2)


def wait(seconds):
    time.sleep(seconds)


def train():
    for _ in range(20):
        model(torch.ones(8)).sum().backward()
        dist.all_reduce(model.weight.grad)
        time.sleep(0.05)


dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.Linear(8, 1)
train()
os.nice(10)  # a phase then gets only scraps of a loaded CPU, and other jobs can still start
for kind, seconds, who in (word.split(":") for word in sys.argv[1:]):
    if who in ("all", str(rank)):
        globals()[kind](float(seconds))
    train()
dist.destroy_process_group()
