"""The counts here are those of diffusers 0.43 and transformers on the meta device."""

import json

import pytest

from rankrun_preflight.memory.models import ModelError, read_model

INDEX = {
    "_class_name": "FluxPipeline",
    "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
    "image_encoder": [None, None],
    "text_encoder": ["transformers", "CLIPTextModel"],
    "text_encoder_2": ["transformers", "T5EncoderModel"],
    "transformer": ["diffusers", "FluxTransformer2DModel"],
    "vae": ["diffusers", "AutoencoderKL"],
}
CLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
T5 = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
VAE = {"_class_name": "AutoencoderKL", "block_out_channels": [128, 256, 512, 512], "layers_per_block": 2}
FLUX = {
    "text_encoder": ({"model_type": "clip_text_model", **CLIP, "vocab_size": 49408}, 123_060_480),
    "text_encoder_2": ({"model_type": "t5", **T5, "vocab_size": 32128}, 4_762_310_656),
    "transformer": ({"_class_name": "FluxTransformer2DModel", "guidance_embeds": True}, 11_901_408_320),
    "vae": (
        {**VAE, "latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False},
        83_819_683,
    ),
}
SD35_MEDIUM = {
    "_class_name": "SD3Transformer2DModel",
    "num_layers": 24,
    "num_attention_heads": 24,
    "qk_norm": "rms_norm",
    "dual_attention_layers": list(range(13)),
}
SDXL = {
    "_class_name": "UNet2DConditionModel",
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2, 10],
    "cross_attention_dim": 2048,
    "addition_embed_type": "text_time",
    "projection_class_embeddings_input_dim": 2816,
}


@pytest.fixture
def flux(tmp_path):
    (tmp_path / "model_index.json").write_text(json.dumps(INDEX))
    for name, (config, _) in FLUX.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize("file", ["", "model_index.json"])
def test_flux_by_its_configs(file, flux):
    model = read_model(str(flux / file))
    assert {part.name: part.parameters for part in model.components} == {name: FLUX[name][1] for name in FLUX}
    assert (model.parameters, model.exact, model.is_pipeline, model.shape) == (
        16_870_599_139,
        True,
        True,
        None,
    )


def test_an_unknown_component_is_counted_by_its_weights(flux, save_weights):
    (flux / "transformer/config.json").write_text('{"_class_name": "NovelTransformer"}')
    bound = read_model(str(flux))
    assert not bound.exact
    assert "NovelTransformer" in bound.caveat
    tensors = {"proj.weight": ("BF16", 8, 8), "pos_embed.pos_embed": ("F32", 1, 9, 8)}
    save_weights("transformer/diffusion_pytorch_model.safetensors", tensors)
    model = read_model(str(flux))
    assert (model.parameters, model.exact, model.stored_bytes) == (bound.parameters + 64, True, 0)


def test_a_missing_component_leaves_a_bound(flux):
    (flux / "vae/config.json").unlink()
    model = read_model(str(flux))
    assert (model.exact, model.caveat) == (False, "no config.json was found for vae")


@pytest.mark.parametrize(("count", "cause"), [(0, "no component"), (33, "limit of 32")])
def test_unusable_indexes(count, cause, read):
    with pytest.raises(ModelError, match=cause):
        read({"_class_name": "FluxPipeline", **{f"part{n}": ["diffusers", "Net"] for n in range(count)}})


@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        (VAE, 83_653_863),
        (SD35_MEDIUM, 2_243_171_520),
        (SDXL, 2_567_463_684),
        ({**SDXL, "class_embed_type": "x"}, 0),
    ],
)
def test_a_component_alone(config, parameters, read):
    model = read(config)
    assert (model.parameters, model.exact, model.shape) == (parameters, parameters > 0, None)
