"""It times a step with an alarm, signals its own group, and relies on torch's state after import."""

import os
import signal
import time

import torch

heard = []
for signum in (signal.SIGALRM, signal.SIGUSR1):
    signal.signal(signum, lambda number, _: heard.append(number))
signal.setitimer(signal.ITIMER_REAL, 0.05)
os.killpg(0, signal.SIGUSR1)
while len(heard) < 2:
    time.sleep(0.01)
os.closerange(3, 256)
print("OK!", sorted(heard), torch.get_num_threads(), torch.is_grad_enabled(), os.environ["OMP_NUM_THREADS"])
