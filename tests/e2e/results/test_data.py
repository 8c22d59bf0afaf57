"""Data and metrics in torch. Each test is a job; one without the `warned` marker is a healthy look-alike."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

pytestmark = [pytest.mark.ranks(2), pytest.mark.usefixtures("dist")]
warned = pytest.mark.warned.with_args
SAMPLES = torch.arange(64.0).view(32, 2) / 64


class Stream(IterableDataset):
    def __init__(self, samples, by_worker=True):
        self.samples, self.by_worker = samples, by_worker

    def __iter__(self):
        worker = self.by_worker and get_worker_info()
        return iter(self.samples[worker.id :: worker.num_workers] if worker else self.samples)


@pytest.fixture
def model():
    return DDP(torch.nn.Linear(2, 1))


def train(model, loader, epochs=1, prepare=lambda batch: batch):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(epochs):
        for batch in loader:
            model(prepare(batch)).sum().backward()
            optimizer.step()


def sharded(dimension):
    return fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,), mesh_dim_names=(dimension,)))


@warned("batches-identical", "ranks 0-1 train on identical batches", "shuffle=True", "give the loader a Dist")
def test_no_sampler_and_one_seed(model):
    torch.manual_seed(0)
    train(model, DataLoader(SAMPLES, 4, shuffle=True))


@warned("batches-identical", r"read at \S+ worker = ", "yield only this rank's share")
def test_a_stream_is_split_by_worker_and_not_by_rank():
    train(sharded("dp"), DataLoader(Stream(SAMPLES), 4, num_workers=2))


@pytest.mark.ranks(4)
@warned("batches-identical", "ranks 0,2 train on", "So do ranks 1,3", "global rank")
def test_the_sampler_gets_the_local_rank(model, rank):
    train(model, DataLoader(SAMPLES, 2, sampler=DistributedSampler(SAMPLES, rank=rank % 2)))


@warned("batches-identical", "may draw at random", r"read at \S+ return torch.rand")
def test_the_dataset_ignores_its_index(model):
    class Clips(list):
        __iter__ = None

        def __getitem__(self, index):
            return torch.rand(2)

    torch.manual_seed(0)
    train(model, DataLoader(clips := Clips(range(32)), 4, sampler=DistributedSampler(clips)))


@warned("batches-repeated", "repeated 2 times", "get_worker_info")
def test_a_stream_is_split_by_rank_and_not_by_worker(model, rank):
    train(model, DataLoader(Stream(SAMPLES[rank::2], by_worker=False), 4, num_workers=2))


@warned("samplers-differ", "rank 0: seed 0 rank 1: seed 1", r"sampler is made at \S+ sampler = ")
def test_the_samplers_seed_is_the_rank(model, rank):
    sampler = DistributedSampler(SAMPLES, seed=rank)
    train(model, DataLoader(SAMPLES, 4, sampler=sampler))


@warned("samplers-differ", "rank 0: length 32 rank 1: length 31")
def test_a_rank_finds_fewer_samples(model, rank):
    train(model, DataLoader(SAMPLES[rank:], 4, sampler=DistributedSampler(SAMPLES[rank:])))


@warned("sampler-epoch-unset")
def test_set_epoch_is_never_called(model):
    train(
        model,
        DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES), num_workers=1, persistent_workers=True),
        2,
    )


@warned("sampler-epoch-unset")
def test_each_epoch_has_a_new_loader_around_one_sampler(model):
    sampler = DistributedSampler(SAMPLES)
    for _ in range(2):
        train(model, DataLoader(SAMPLES, 4, sampler=sampler))


def test_torchs_warnings_do_not_name_our_files():
    with pytest.warns(UserWarning, match="pin_memory") as caught:
        iter(DataLoader(SAMPLES, pin_memory=True))
    assert caught[0].filename.endswith("/dataloader.py")


@warned("data-split-twice", "50% of each epoch", r"sampler is made at \S+ loader = DataLoader")
def test_accelerate_prepares_a_loader_that_has_a_sampler(model, rank):
    from accelerate.data_loader import prepare_data_loader

    loader = DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES))
    train(model, prepare_data_loader(loader, num_processes=2, process_index=rank))


@pytest.mark.parametrize("dataset", [SAMPLES, Stream(SAMPLES)], ids=["map", "stream"])
def test_accelerate_prepares_a_plain_loader(model, rank, dataset):
    from accelerate.data_loader import prepare_data_loader

    train(model, prepare_data_loader(DataLoader(dataset, 2), num_processes=2, process_index=rank), epochs=2)


def test_evaluation_reads_the_same_set_everywhere_and_sets_no_epoch(model):
    sampler, whole = DistributedSampler(SAMPLES), DataLoader(SAMPLES, 4)
    split = DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES))
    for epoch in range(3):
        with torch.no_grad():
            for batch in (*whole, *split):
                model(batch)
        model.eval()
        for loader in (whole, split):
            for batch in loader:
                model(batch)
        sampler.set_epoch(epoch)
        train(model.train(), DataLoader(SAMPLES, 4, sampler=sampler))


def test_a_sampler_that_does_not_shuffle_needs_no_seed_and_no_epoch(model, rank):
    train(
        model, DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES, shuffle=False, seed=rank)), epochs=2
    )


def test_each_rank_takes_its_part_of_one_batch(model, rank):
    train(model, DataLoader(SAMPLES, 4), prepare=lambda batch: batch[rank::2])


def test_each_rank_takes_its_part_of_a_sequence_and_all_share_the_mask(rank):
    class Masked(torch.nn.Linear):
        def forward(self, part, mask):
            return super().forward(part) * mask.sum()

    model = DDP(Masked(1, 1))
    for batch in DataLoader(SAMPLES, 4):
        model(batch.chunk(2, 1)[rank], mask=batch).sum().backward()


def test_rank_0_looks_at_another_loader_of_the_same_helper_first(model, rank):
    def make_loader(samples):
        return DataLoader(samples, 4, sampler=DistributedSampler(samples))

    training, validation = (make_loader(samples) for samples in (SAMPLES, SAMPLES[:8]))
    if rank == 0:
        next(iter(validation))
    train(model, training)


def test_context_parallel_ranks_share_a_batch():
    train(sharded("dp_shard_cp"), DataLoader(SAMPLES, 4))


def test_ranks_that_exchange_activations_share_a_batch(model, dist):
    model.module.register_forward_pre_hook(lambda *_: dist.all_to_all_single(torch.empty(2), torch.ones(2)))
    train(model, DataLoader(SAMPLES, 4))


def test_synthetic_data(model):
    class SyntheticImages(Stream):
        pass

    torch.manual_seed(0)
    train(model, DataLoader(torch.ones(32, 2), 4))
    train(DDP(torch.nn.Linear(2, 1)), DataLoader(SyntheticImages(SAMPLES), 4))
    train(DDP(torch.nn.Linear(2, 1)), (torch.randn(4, 2) for _ in range(8)))


def test_a_stream_that_is_split_by_rank_and_by_worker(model, rank):
    train(model, DataLoader(Stream(SAMPLES[rank::2]), 2, num_workers=2))


@pytest.mark.ranks(4)
def test_two_groups_have_a_seed_each(rank, dist):
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    sampler = DistributedSampler(SAMPLES, num_replicas=2, rank=rank % 2, seed=rank // 2)
    train(DDP(torch.nn.Linear(2, 1), process_group=group), DataLoader(SAMPLES, 4, sampler=sampler))


@warned(
    "metric-names-differ", "the metric 'recall' with the metric 'loss'", r"reported at \S+ reduce\(value\)"
)
def test_metrics_are_reduced_in_different_orders(rank, dist):
    def reduce(value):
        dist.all_reduce(torch.tensor(value))

    metrics = {"recall": 1.0, "loss": 2.0} if rank else {"loss": 2.0, "recall": 1.0}
    for name, value in metrics.items():  # noqa: B007
        reduce(value)


@warned("metric-names-differ", "'masks' with the metric 'boxes'")
def test_metrics_are_gathered_in_different_orders(rank, dist):
    scores = dict.fromkeys(("boxes", "masks")[:: -1 if rank else 1])
    for key in scores:
        dist.all_gather_object([None, None], len(key))


def test_metrics_are_reduced_in_one_order_and_files_are_a_ranks_own(rank, dist):
    metrics = {"recall": 1.0, "loss": 2.0} if rank else {"loss": 2.0, "recall": 1.0}
    for key in sorted(metrics):
        dist.all_reduce(torch.tensor(metrics[key]))
    scenes, norms = ["attic", "cellar"][rank::2], {f"experts.{rank}.scale": 1.0, f"stage{rank}_weight": 1.0}
    for name in scenes:
        dist.all_gather_object([None, None], name)
    for name in norms:
        dist.all_reduce(torch.tensor(norms[name]))
