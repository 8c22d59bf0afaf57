"""Its ranks share work through the launcher's store and form no world, so gloo's interface may be wrong."""

import os

import torch.distributed as dist

store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
store.set(f"done{os.environ['RANK']}", "yes")
store.wait(["done0", "done1"])
print("OK!")
