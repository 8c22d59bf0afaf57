"""Replicas and data in JAX. Each test is a job; one without the `warned` marker is a healthy look-alike."""

import functools

import jax
import numpy
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

pytestmark = pytest.mark.ranks(2)
warned = pytest.mark.warned.with_args


@pytest.fixture
def mesh():
    jax.distributed.initialize()
    yield jax.sharding.Mesh(numpy.array(jax.devices()), "data")
    jax.distributed.shutdown()


def gradient(weights, batch):
    return jax.grad(lambda w: ((batch @ w["kernel"]) ** 2).mean())(weights)


def train(mesh, weight_seed=0, data_seed=None, gradient=gradient):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(weights, batch):
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradient(weights, batch))

    def share(spec, data):
        return jax.make_array_from_process_local_data(NamedSharding(mesh, spec), data.astype("float32"))

    weights = {"kernel": share(P(), numpy.random.default_rng(weight_seed).normal(size=(4, 4)))}
    data = numpy.random.default_rng(jax.process_index() if data_seed is None else data_seed)
    for _ in range(10):
        weights = step(weights, share(P("data"), data.normal(size=(2, 4))))
        jax.block_until_ready(weights)


def by_shard(mesh, function):
    return jax.shard_map(function, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False)


@warned("replicas-differ", r"step\(\)'s result\['kernel'\] is declared replicated, but differs")
def test_each_process_has_its_own_seed(mesh):
    train(mesh, weight_seed=jax.process_index())


@warned("replicas-differ", "average the gradients inside a shard_map")
def test_a_shard_map_does_not_average(mesh):
    train(mesh, gradient=by_shard(mesh, gradient))


@warned("batches-identical", "ranks 0-1 train on identical batches", "process_index")
def test_each_process_gives_the_same_share(mesh):
    train(mesh, data_seed=0)


def test_data_parallel_training_compiles_its_step_once(mesh):
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: compiled.append(event))
    with jax.transfer_guard_device_to_host("disallow"):
        train(mesh)
    assert sum("backend_compile" in event for event in compiled) == 1


def test_each_process_draws_its_own_noise_under_a_mesh(mesh):
    with jax.set_mesh(mesh):
        for step in range(4):
            jax.random.normal(jax.random.key(2 * step + jax.process_index()), (4,)).block_until_ready()


def test_a_shard_map_that_averages(mesh):
    train(mesh, gradient=by_shard(mesh, lambda *inputs: jax.lax.pmean(gradient(*inputs), "data")))


def test_sharded_weights_and_a_replicated_batch(mesh):
    own = numpy.full((2, 4), 1.0 + jax.process_index(), "float32")
    weights = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), own)
    step = jax.jit(lambda weights, batch: weights + batch)
    for index in range(10):
        whole = numpy.full(4, index, "float32")
        weights = step(weights, jax.make_array_from_process_local_data(NamedSharding(mesh, P()), whole))
