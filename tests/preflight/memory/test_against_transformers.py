"""Counts against transformers' own, and the estimate against real training steps on CPU."""

import weakref

import pytest

from rankrun_preflight.memory import Training, assess, device_named
from rankrun_preflight.memory.families import FAMILIES

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable:FutureWarning")

ENCODERS = ("bert", "roberta", "xlm-roberta")
SIZES = {
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 32,
    "vocab_size": 1000,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
EXTRAS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": {**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 80},
    "qwen3_moe": {**EXPERTS, "num_experts": 4},
}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 48}


def tiny(family, **changes):
    return {"model_type": family, **SIZES, "intermediate_size": 320, **EXTRAS.get(family, {}), **changes}


def build(values):
    config = transformers.AutoConfig.for_model(**values)
    if values["model_type"] in ENCODERS:
        return transformers.AutoModel.from_config(config, add_pooling_layer=False)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        {"tie_word_embeddings": False, "attention_bias": False},
        GROUPED,
    ],
    ids=["defaults", "tied-biased", "untied-unbiased", "grouped"],
)
def test_parameter_count_is_exact(family, changes, model_from):
    values = tiny(family, **changes)
    with torch.device("meta"):
        real = build(values)
    assert model_from(values).shape.parameters == real.num_parameters()
    assert model_from(real.config.to_json_string()).shape.parameters == real.num_parameters()


class PeakTensorBytes(torch.utils._python_dispatch.TorchDispatchMode):
    """The most bytes that tensors made within the block held at once."""

    def __init__(self):
        super().__init__()
        self.live = {}
        self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.hold(tensor)
        self.peak = max(self.peak, sum(self.live.values()))
        return result

    def hold(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self.live:
            self.live[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.live.pop, id(storage))


def train_two_steps(values, training):
    """The peak, and the bytes of weights, gradients and optimizer state after the last step."""
    model = build(values).to(torch.bfloat16 if training.precision == "bf16" else torch.float32).train()
    model.config.use_cache = False
    if training.activation_checkpointing == "full":
        model.gradient_checkpointing_enable()
    weights = list(model.parameters())
    if training.optimizer == "adam":
        optimizer = torch.optim.Adam(weights, foreach=True)
    else:
        optimizer = torch.optim.SGD(weights, momentum=0.9 * (training.optimizer == "sgd-momentum"))
    tokens = torch.randint(1, SIZES["vocab_size"], (training.micro_batch, training.seq_len))
    with PeakTensorBytes() as meter:
        for weight in weights:
            meter.hold(weight)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=training.precision == "bf16-mixed"):
                encoder = values["model_type"] in ENCODERS
                loss = model(tokens)[0].sum() if encoder else model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
    moments = [value for state in optimizer.state.values() for key, value in state.items() if key != "step"]
    held = {"weights": weights, "gradients": [weight.grad for weight in weights], "optimizer": moments}
    return meter.peak, {term: sum(tensor.nbytes for tensor in tensors) for term, tensors in held.items()}


@pytest.mark.parametrize(
    ("family", "precision", "optimizer", "checkpointing", "micro_batch", "seq_len"),
    [
        ("llama", "fp32", "adam", "none", 1, 4),
        ("llama", "fp32", "adam", "none", 8, 128),
        ("llama", "fp32", "adam", "full", 8, 128),
        ("llama", "bf16", "adam", "none", 2, 128),
        ("llama", "bf16-mixed", "adam", "none", 2, 128),
        ("llama", "bf16-mixed", "adam", "full", 1, 4),
        ("qwen3", "fp32", "sgd", "none", 4, 128),
        ("gemma2", "fp32", "sgd-momentum", "full", 4, 128),
        ("mixtral", "fp32", "adam", "none", 4, 128),
        ("gpt2", "fp32", "adam", "none", 4, 128),
        ("gpt_neox", "fp32", "adam", "none", 4, 128),
        ("bert", "fp32", "adam", "none", 4, 128),
    ],
)
def test_real_steps_need_no_less_than_the_bound(
    family, precision, optimizer, checkpointing, micro_batch, seq_len, model_from
):
    torch.manual_seed(0)
    values = tiny(family, **GROUPED)
    training = Training(
        micro_batch=micro_batch,
        seq_len=seq_len,
        precision=precision,
        optimizer=optimizer,
        activation_checkpointing=checkpointing,
    )
    figures = assess(model_from(values), training, device_named("cpu")).to_json()
    least, expected = figures["at_least"]["bytes"], figures["expected"]["bytes"]

    peak, state = train_two_steps(values, training)
    print(f"{family} at least {least['peak'] / peak:.2f}, expected {expected['peak'] / peak:.2f} of real")

    assert least["peak"] <= peak
    assert 0.5 < expected["peak"] / peak < 1.5
    if precision != "bf16-mixed":  # autocast lays the same bytes out differently
        assert state == {term: least[term] for term in state} == {term: expected[term] for term in state}
