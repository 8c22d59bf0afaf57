"""ranks=2: accelerate splits a stream that was already split by rank, so half of the samples are lost and the job exits 0. Reported at https://github.com/huggingface/accelerate/pull/4276."""

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import gather_object
from torch.utils.data import DataLoader, IterableDataset

accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))


class Stream(IterableDataset):
    def __iter__(self):
        return (
            torch.tensor([n / 256]) for n in range(accelerator.process_index, 256, accelerator.num_processes)
        )


net = torch.nn.Linear(1, 1)
sgd = torch.optim.SGD(net.parameters(), lr=0.05)
net, sgd, loader = accelerator.prepare(net, sgd, DataLoader(Stream(), batch_size=4))  # cause
seen = []
for batch in loader:
    sgd.zero_grad()
    accelerator.backward((net(batch) - batch).square().mean())
    sgd.step()
    seen += batch.flatten().tolist()
print("samples never read:", 256 - len(set(gather_object(seen))), "(must be 0)")
accelerator.end_training()
