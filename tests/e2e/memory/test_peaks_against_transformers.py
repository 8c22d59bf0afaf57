"""The estimate against real training steps on CPU. The benchmark has more of them."""

import pytest

pytest.importorskip("transformers")
pytest.importorskip("peft")

from memory_cpu import compare

pytestmark = [pytest.mark.xdist_group("transformers"), pytest.mark.filterwarnings("ignore::FutureWarning")]

SMALL = {"micro_batch": 2, "seq_len": 64, "num_hidden_layers": 2, "vocab_size": 2000}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"optimizer": "sgd", "attention": "eager"}),
        ("qwen2", {"optimizer_step": "fused", "seq_len": 8}),
        ("qwen3", {"activation_checkpointing": "full", "optimizer": "sgd", "seq_len": 256}),
        ("mistral", {"lora_rank": 8}),
        ("mixtral", {}),
        ("gpt2", {"grad_accum": 2, "optimizer_step": "loop", "seq_len": 128}),
        ("llama", {"precision": "bf16-mixed", "optimizer": "sgd", "seq_len": 16}),
    ],
)
def test_the_peak_of_a_real_step(family, changes):
    estimate, real = compare(family, SMALL | changes)
    assert max(phase.expected for phase in estimate.phases.values()) == pytest.approx(real, rel=0.03)
    assert max(phase.low for phase in estimate.phases.values()) <= real
