"""What a shape says of its layers besides their sizes, since activations are estimated from it."""

import pytest


@pytest.mark.parametrize(
    ("changes", "layers_by_window"),
    [
        ({"model_type": "llama", "sliding_window": 64}, {0: 80}),
        ({"model_type": "mistral"}, {4096: 80}),
        ({"model_type": "mistral", "sliding_window": None}, {0: 80}),
        ({"model_type": "qwen2", "sliding_window": 64}, {0: 80}),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 70}, {0: 70, 4096: 10}),
        ({"model_type": "gemma3_text", "sliding_window": 512}, {512: 67, 0: 13}),
        (
            {"model_type": "gemma2", "layer_types": ["full_attention"] * 79 + ["sliding_attention"]},
            {0: 79, 4096: 1},
        ),
    ],
)
def test_windows(changes, layers_by_window, read, llama):
    layer_groups = read({**llama, **changes}).shape.layer_groups
    assert {layer.attention.window: length for layer, length in layer_groups} == layers_by_window


def test_deepseek_v3(read):
    sizes = {"hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61, "vocab_size": 129280}
    experts = {"n_routed_experts": 256, "moe_intermediate_size": 2048}
    shape = read({"model_type": "deepseek_v3", "num_attention_heads": 128, **sizes, **experts}).shape
    assert shape.parameters == 671_026_404_352
    assert [(layer.mlp.width, length) for layer, length in shape.layer_groups] == [(18432, 3), (2048, 58)]
    assert (shape.experts.active, shape.attention.cached_width) == (8, 576)


@pytest.mark.parametrize("rate", [0, 0.1])
def test_gpt2(rate, read):
    sizes = {"n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}
    shape = read({"model_type": "gpt2", **sizes, "attn_pdrop": rate, "resid_pdrop": rate}).shape
    layer = shape.layer_groups[0].layer
    assert (shape.parameters, shape.learned_positions) == (124_439_808, 1024)
    assert shape.dropout == layer.attention.dropout == bool(rate)
    assert (shape.norm, layer.mlp.activation) == ("layer", "unfused")
    assert (layer.attention.one_projection, layer.attention.rotary) == (True, False)


def test_an_encoder_comes_before_its_decoder(read):
    sizes = {"d_model": 512, "d_ff": 2048, "num_layers": 6, "num_heads": 8, "vocab_size": 32128}
    shape = read({"model_type": "t5", **sizes}).shape
    assert shape.parameters == 60_506_624
    assert [(bool(layer.cross_attention), layer.norms) for layer, _ in shape.layer_groups] == [
        (False, 2),
        (True, 3),
    ]
