"""Replicas in torch. Each test is a job; one without the `warned` marker is a healthy look-alike."""

import contextlib
import copy
import functools
import inspect
import io

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

pytestmark = [pytest.mark.ranks(2), pytest.mark.usefixtures("dist")]
differ = pytest.mark.warned.with_args


@pytest.fixture
def net(rank):
    """Its weights are the same on all ranks, and the data that follows is not."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 4))
    torch.manual_seed(1 + rank)
    return net


def train(model, optimizer=None, steps=12, after_step=lambda step: None, dtype=torch.float32):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05)
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4, dtype=dtype)).square().mean().backward()
        optimizer.step()
        after_step(step)


def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[: len(shape)])


@differ("replicas-differ", r"0\.weight must be equal .* ranks 0-1 since step 1", r"called at \S+ net\(")
def test_the_model_is_called_in_place_of_its_wrapper(net):
    wrapper = DDP(net)
    optimizer = torch.optim.SGD(wrapper.parameters(), 0.05)
    for _ in range(3):
        net(torch.randn(8, 4)).sum().backward()
        optimizer.step()


@differ("replicas-differ", "converted to another dtype")
def test_the_model_is_converted_after_it_is_wrapped(net):
    train(DDP(net).to(torch.float64), dtype=torch.float64)


@differ("replicas-differ", r"2\.bias must be equal", "frozen when DDP wrapped")
def test_a_parameter_is_unfrozen_after_the_wrapping(net):
    net[2].bias.requires_grad_(False)
    train(DDP(net), after_step=lambda step: net[2].bias.requires_grad_(step >= 4))


@differ("replicas-differ", "replaced after DDP")
def test_a_parameter_is_replaced_after_the_wrapping():
    wrapper = DDP(torch.nn.Linear(4, 4, bias=False))
    wrapper.module.weight = torch.nn.Parameter(torch.ones(4, 4))
    train(wrapper)


@differ("replicas-differ", r"0\.(weight|bias) must be equal", "SequenceParallel")
def test_sequence_parallelism_leaves_a_norm_out(net):
    net = torch.nn.Sequential(torch.nn.LayerNorm(4), net[0], net[2])
    plan = {"1": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
    net[2].bias = None
    train(parallelize_module(net, mesh(2), plan))


@differ("replicas-differ", "from the start", "made or loaded differently")
def test_only_rank_0_loads_the_checkpoint(net, rank):
    wrapper = DDP(net)
    if rank == 0:
        net.load_state_dict({name: value + 1 for name, value in net.state_dict().items()})
    train(wrapper)


@differ("replicas-differ", "since a step between 6 and 7", "rank 0: learning rate 0 rank 1: learning rate 1")
def test_the_learning_rates_part(net, rank):
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    train(
        DDP(net), optimizer, after_step=lambda step: step == 4 and optimizer.param_groups[0].update(lr=rank)
    )


@pytest.mark.ranks(3)
@differ("replica-departed", r"2\.weight differs on rank 2 \(\S+\) since a step between 8 and 10", "device")
def test_one_bit_flips_on_one_rank(net, rank):
    def flip(step):
        if (rank, step) == (2, 8):
            net[2].weight.data.view(torch.int32)[0, 0] ^= 1 << 12

    train(DDP(net), after_step=flip)


@differ("replicas-differ", "weight must be equal .* from the start", "different seeds", r"seed is set at")
def test_hybrid_sharding_does_not_broadcast(rank):
    torch.manual_seed(rank + 1)
    train(fully_shard(torch.nn.Linear(4, 4), mesh=mesh(2, 1)))


@differ("replicas-differ", r"2\.bias must be equal")
def test_tensor_parallel_ranks_get_different_batches(net):
    net[1] = torch.nn.ReLU()
    train(parallelize_module(net, mesh(2), {"0": ColwiseParallel(), "2": RowwiseParallel()}))


def test_buffers_and_the_parameters_that_a_rank_keeps(net):
    DDP._set_params_and_buffers_to_ignore_for_model(net, ["2.weight", "2.bias"])
    wrapper, head = DDP(net, broadcast_buffers=False), torch.nn.Linear(4, 2)
    net.append(torch.nn.Linear(4, 4))
    train(torch.nn.Sequential(wrapper, head))


def test_gradients_are_accumulated(net):
    wrapper, optimizer = DDP(net), torch.optim.AdamW(net.parameters())
    for step in range(12):
        with wrapper.no_sync() if step % 3 < 2 else contextlib.nullcontext():
            wrapper(torch.randn(8, 4)).sum().backward()
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()


@differ("replicas-differ", "different learning rates")
def test_steps_with_a_closure_are_compared_after_validation_and_accumulation(net, rank):
    """This is how Lightning trains."""
    wrapper, optimizer = DDP(net), torch.optim.SGD(net.parameters(), 0.05 * (1 + rank))
    for _ in range(4):
        with torch.no_grad():
            wrapper(torch.randn(8, 4))
        with wrapper.no_sync():
            wrapper(torch.randn(8, 4)).square().sum().backward()
        optimizer.step(lambda: wrapper(torch.randn(8, 4)).square().sum().backward())
        optimizer.zero_grad()


def test_local_sgd_within_no_sync(net):
    wrapper = DDP(net)
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    train(wrapper, optimizer, steps=2)
    with wrapper.no_sync():
        train(wrapper, optimizer)
    train(wrapper, optimizer)


def test_local_sgd_through_a_communication_hook(net):
    wrapper, state = (
        DDP(net),
        post_localSGD_hook.PostLocalSGDState(None, None, 2, post_local_gradient_allreduce=False),
    )
    wrapper.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    train(wrapper)


@differ("replicas-differ", "never goes through the DDP wrapper")
def test_a_hook_that_averages_is_no_excuse(net):
    wrapper = DDP(net)
    wrapper.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(wrapper.module)


def test_the_script_averages_the_gradients_itself(net, dist):
    wrapper = DDP(net)
    for parameter in net.parameters():
        parameter.register_post_accumulate_grad_hook(lambda each: dist.all_reduce(each.grad))
    train(wrapper.module)


def test_a_sharded_optimizer(net):
    train(DDP(net), ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam))


def test_two_models_of_one_shape_and_an_independent_copy(net):
    critic, own = copy.deepcopy(net), copy.deepcopy(net)
    torch.nn.init.normal_(critic[0].weight)
    models = [DDP(net), DDP(critic), own]
    optimizers = [torch.optim.SGD(each.parameters(), 0.05) for each in models]
    for _ in range(6):
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, optimizer, steps=1)


def test_ranks_take_different_numbers_of_steps(net, rank):
    net[1] = torch.nn.ReLU()
    wrapper, optimizer = DDP(net), torch.optim.SGD(net.parameters(), 0.05)
    for _ in range(3):
        with wrapper.join():
            train(wrapper, optimizer, steps=3 + 2 * rank)


@pytest.mark.ranks(3)
def test_unlike_hardware_rounds_differently(net, rank):
    def round_differently(step):
        if rank == 2:
            net[0].weight.data = torch.nextafter(net[0].weight.data, torch.tensor(9.0))

    train(DDP(net), after_step=round_differently)


def test_each_group_trains_a_model_of_its_own(net, rank, dist):
    train(DDP(net, process_group=[dist.new_group([each]) for each in range(2)][rank]))


@pytest.mark.ranks(4)
def test_hybrid_sharding_with_one_seed(net):
    train(fully_shard(net, mesh=mesh(2, 2)))


def test_tensor_parallelism_block_by_block_with_one_batch():
    torch.manual_seed(0)
    layers = (functools.partial(torch.nn.LayerNorm, 4), *[functools.partial(torch.nn.Linear, 4, 4)] * 2)
    blocks, ranks = [torch.nn.Sequential(*(make() for make in layers)) for _ in range(2)], mesh(2)
    for block in blocks:
        parallelize_module(block, ranks, {"1": ColwiseParallel(), "2": RowwiseParallel()})
    train(torch.nn.Sequential(*blocks))


def test_a_replicated_dtensor_that_is_not_finite_on_any_rank():
    weight = torch.nn.Parameter(distribute_tensor(torch.full((4,), torch.nan), mesh(2), [Replicate()]))
    torch.optim.SGD([weight], 0.1).step()


def test_the_script_sees_nothing_of_it(net):
    class Counter(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    wrapper, optimizer, seen = DDP(net), torch.optim.SGD(net.parameters(), 0.05), []
    state = torch.get_rng_state()
    with Counter():
        optimizer.step()
    assert [name for name in seen if "record_function" not in name] == []
    assert torch.equal(torch.get_rng_state(), state)
    torch.save((wrapper, optimizer), saved := io.BytesIO())
    assert b"_rankrun" not in saved.getvalue()
    assert "static_graph" in DDP.__init__.__code__.co_varnames
    assert "prefetch_factor" in torch.utils.data.DataLoader.__init__.__code__.co_varnames
    assert "seed" in inspect.getfullargspec(torch.utils.data.DistributedSampler).args


@pytest.mark.parametrize("reducer", ["ddp_optimizer", "python_reducer"])
def test_a_compiled_model_and_step_get_no_graph_of_ours(net, reducer):
    torch._dynamo.config.optimize_ddp = reducer
    model, optimizer = torch.compile(DDP(net), backend="eager"), torch.optim.SGD(net.parameters(), 0.05)
    step = torch.compile(optimizer.step, backend="eager")
    for _ in range(3):
        model(torch.ones(8, 4)).sum().backward()
        step()
    assert "rankrun" not in str(torch._dynamo.utils.counters["graph_break"])
    compiled = {code.co_filename for code in torch._dynamo.utils.guard_failures}
    compiled |= {each.co_filename for each in torch._dynamo.utils.get_compilation_metrics()}
    assert [file for file in compiled if "/inrank/" in str(file)] == []
