"""The estimate for JAX, against the TPU compiler's figures that benchmarks/memory_tpu.py recorded."""

import itertools
import json
import statistics
from dataclasses import replace

import pytest

from memory_tpu import RECORD_FILE, estimates, generation, label, shape_of
from rankrun_preflight.memory.estimates import xla
from rankrun_preflight.memory.settings import CHOICES, Settings

RECORD = json.loads(RECORD_FILE.read_text())


def errors(*sets):
    steps = [step for step in RECORD["steps"] if step["set"] in sets]
    return [(generation(step), abs(estimates(RECORD, step)[0] / step["gib"] - 1)) for step in steps]


def test_twenty_held_out_steps_over_three_generations_are_within_a_tenth():
    close = [chip for chip, error in errors("held-out") if error <= 0.1]
    assert len(close) >= 20
    assert len(set(close)) >= 3


@pytest.mark.parametrize(
    ("name", "mean", "worst"), [("tuned", 0.055, 0.3), ("held-out", 0.06, 0.3), ("published", 0.04, 0.1)]
)
def test_errors(name, mean, worst):
    found = [error for _, error in errors(name)]
    assert statistics.mean(found) < mean
    assert max(found) < worst


def test_no_step_came_in_under_the_lower_bound():
    assert not [label(step) for step in RECORD["steps"] if estimates(RECORD, step)[1] > step["gib"]]


def test_the_lower_bound_refuses_a_batch_that_is_far_too_large():
    settings = Settings(world_size=8, zero=3, micro_batch=24, activation_checkpointing="full")
    assert xla.least_peak(shape_of(RECORD["models"]["qwen3-8b"]), settings).total > 32 * 2**30


@pytest.mark.parametrize("model", ["llama3.2-1b", "deepseek2-16b"])
def test_the_lower_bound_is_under_the_estimate_for_any_setting(model):
    shape = shape_of(RECORD["models"][model])
    choices = [{name: value} for name, values in CHOICES.items() for value in values]
    layouts = [{}, {"tp": 4}, {"pp": 4, "grad_accum": 8}, {"cp": 2}, {"ep": 4}, {"lora_rank": 16}]
    for choice, layout in itertools.product(choices, layouts):
        settings = replace(Settings(world_size=16, zero=3, **layout), **choice)
        peak = max(terms.total for terms in xla.training_peaks(shape, settings).values())
        assert 0 < xla.least_peak(shape, settings).total <= peak, settings
