from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from rankrun_preflight.memory import ACTIVATION_CHECKPOINTING, OPTIMIZERS, PRECISIONS, Training, device_named
from rankrun_preflight.memory.advice import smallest_change
from rankrun_preflight.memory.fit import Fit
from rankrun_preflight.memory.shape import Shape


@st.composite
def fits(draw):
    heads, head_dim = draw(st.sampled_from([4, 12, 64])), draw(st.sampled_from([16, 128]))
    experts = draw(st.sampled_from([0, 8]))
    shape = Shape(
        layers=draw(st.integers(4, 80)),
        hidden=heads * head_dim,
        heads=heads,
        kv_heads=heads // draw(st.sampled_from([1, 4])),
        head_dim=head_dim,
        intermediate=draw(st.integers(64, 30_000)),
        vocabulary=draw(st.integers(100, 260_000)),
        tied=draw(st.booleans()),
        gated=draw(st.booleans()),
        experts=experts,
        active_experts=min(experts, 2),
        expert_intermediate=512,
    )
    tp, pp, cp, dp = (draw(st.integers(1, most)) for most in (32, 4, 4, 16))
    training = Training(
        tp * pp * cp * dp,
        tp,
        pp,
        cp,
        micro_batch=draw(st.integers(1, 64)),
        seq_len=draw(st.integers(1, 32_768)),
        zero=draw(st.integers(0, 3)),
        precision=draw(st.sampled_from(PRECISIONS)),
        optimizer=draw(st.sampled_from(OPTIMIZERS)),
        activation_checkpointing=draw(st.sampled_from(ACTIVATION_CHECKPOINTING)),
    )
    return Fit(shape, training, device_named(draw(st.sampled_from(["t4", "h100", "v6e", "trn1"]))))


@given(fits())
def test_the_bound_is_below_the_expectation(fit):
    assert 0 < fit.least.peak <= fit.expected.peak


@given(fits())
def test_leaving_an_option_out_never_raises_the_bound(fit):
    for field in ("micro_batch", "seq_len", "precision", "activation_checkpointing"):
        assert fit.changed(**{field: None}).least.peak <= fit.least.peak


@given(fits())
def test_more_sharding_never_raises_the_bound(fit):
    doubled = fit.changed(world_size=2 * fit.training.world_size)
    for other in (fit.changed(zero=3), doubled, doubled.changed(tp=2 * fit.training.tp)):
        assert other.least.peak <= fit.least.peak


@given(fits())
def test_a_larger_batch_or_model_never_needs_less(fit):
    deeper = replace(fit, shape=replace(fit.shape, layers=fit.shape.layers + 1))
    for other in (fit.changed(micro_batch=fit.training.micro_batch + 1), deeper):
        assert other.least.peak >= fit.least.peak
        assert other.expected.peak >= fit.expected.peak


@given(fits())
def test_advice_is_a_valid_layout_that_fits(fit):
    change = smallest_change(fit)
    assert (change == {}) == fit.comfortable
    if change:
        advised = fit.changed(**change)
        advised.training.validate(fit.shape.layers)
        assert advised.comfortable
