"""Parameter counts of diffusers models, by _class_name."""

from collections.abc import Callable, Mapping

from rankrun_preflight.memory.models.config import ModelConfig, UnknownArchitectureError
from rankrun_preflight.memory.models.family import linear

_TIMESTEP_FEATURES = 256
_MAX_BLOCKS = 16


def diffusion_parameters(config: ModelConfig) -> int:
    name = config.text("_class_name")
    if name not in _CLASSES:
        raise UnknownArchitectureError(f"the class {name[:60]} in {config.file} is not known")
    return _CLASSES[name](config)


def _embedder(inputs: int, width: int) -> int:
    return linear(inputs, width) + linear(width, width)


def _stream(width: int, head_norms: int) -> int:
    """The parameters of a joint block for one of its two sequences: modulation, attention and MLP."""
    return (6 + 4 + 4) * linear(width, width) + linear(4 * width, width) + head_norms


def _joint_ends(config: ModelConfig, width: int, inputs: int, outputs: int, pooled: int) -> int:
    pooled = config.size("pooled_projection_dim", pooled)
    conditions = _embedder(_TIMESTEP_FEATURES, width) + _embedder(pooled, width)
    tokens = linear(inputs, width) + linear(config.size("joint_attention_dim", 4096), width)
    return conditions + tokens + linear(width, 2 * width) + linear(width, outputs)


def _flux(config: ModelConfig) -> int:
    head_dim, channels = config.size("attention_head_dim", 128), config.size("in_channels", 64)
    width = head_dim * config.size("num_attention_heads", 24)
    outputs = config.size("patch_size", 1) ** 2 * config.size("out_channels", channels)
    single = (3 + 3 + 4) * linear(width, width) + linear(5 * width, width) + 2 * head_dim
    return (
        _joint_ends(config, width, channels, outputs, pooled=768)
        + (_embedder(_TIMESTEP_FEATURES, width) if config.flag("guidance_embeds") else 0)
        + config.count("num_layers", 19) * 2 * _stream(width, 2 * head_dim)
        + config.count("num_single_layers", 38) * single
    )


def _sd3(config: ModelConfig) -> int:
    _require(config, {"qk_norm": ("rms_norm",)})
    head_dim, channels = config.size("attention_head_dim", 64), config.size("in_channels", 16)
    width, area = head_dim * config.size("num_attention_heads", 18), config.size("patch_size", 2) ** 2
    layers, square = config.depth("num_layers", 18), linear(width, width)
    head_norms = 2 * head_dim if config.text("qk_norm") else 0
    outputs = config.assuming(out_channels=16).size("out_channels", channels)
    dual = sum(index in config.items("dual_attention_layers") for index in range(layers))
    last_text_stream = (2 + 3) * square + head_norms  # it gives keys and values, and has no output
    return (
        _joint_ends(config, width, area * channels, area * outputs, pooled=2048)
        + (2 * layers - 1) * _stream(width, head_norms)
        + last_text_stream
        + dual * ((3 + 4) * square + head_norms)
    )


def _convolution(inputs: int, outputs: int) -> int:
    return linear(3 * 3 * inputs, outputs)


def _residual(inputs: int, outputs: int, time: int = 0) -> int:
    convolutions = _convolution(inputs, outputs) + _convolution(outputs, outputs)
    shortcut = linear(inputs, outputs) if inputs != outputs else 0
    return convolutions + 2 * (inputs + outputs) + shortcut + (linear(time, outputs) if time else 0)


def _widths(config: ModelConfig) -> list[int]:
    widths = config.sizes("block_out_channels")
    if not 0 < len(widths) <= _MAX_BLOCKS:
        raise UnknownArchitectureError(f"{config.file} gives no usable block_out_channels")
    return widths


def _autoencoder(config: ModelConfig) -> int:
    _require(config, {"down_block_types": ("DownEncoderBlock2D",), "up_block_types": ("UpDecoderBlock2D",)})
    widths, latent = _widths(config), config.size("latent_channels", 4)
    layers, deepest = config.depth("layers_per_block", 1), widths[-1]
    has_attention = config.flag("mid_block_add_attention", True)
    attention = 2 * deepest + 4 * linear(deepest, deepest) if has_attention else 0

    def half(inputs: int, widths: list[int], layers: int, outputs: int) -> int:
        steps = zip([widths[0], *widths], widths, strict=False)
        blocks = sum(
            _residual(before, width) + (layers - 1) * _residual(width, width) for before, width in steps
        )
        resamplers = sum(_convolution(width, width) for width in widths[:-1])
        ends = _convolution(inputs, widths[0]) + 2 * widths[-1] + _convolution(widths[-1], outputs)
        return blocks + resamplers + ends + 2 * _residual(deepest, deepest) + attention

    return (
        half(config.size("in_channels", 3), widths, layers, 2 * latent)
        + half(latent, widths[::-1], layers + 1, config.size("out_channels", 3))
        + (linear(2 * latent, 2 * latent) if config.flag("use_quant_conv", True) else 0)
        + (linear(latent, latent) if config.flag("use_post_quant_conv", True) else 0)
    )


# What Stable Diffusion 1, 2 and XL use.
_PLAIN_UNET: Mapping[str, tuple[object, ...]] = {
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "mid_block_type": ("UNetMidBlock2DCrossAttn",),
    "addition_embed_type": ("text_time",),
    "resnet_time_scale_shift": ("default",),
    "time_embedding_type": ("positional",),
    "attention_type": ("default",),
    **dict.fromkeys(("conv_in_kernel", "conv_out_kernel"), (3,)),
    **dict.fromkeys(("only_cross_attention", "dual_cross_attention"), (False,)),
    **dict.fromkeys(("class_embed_type", "num_class_embeds", "encoder_hid_dim", "time_embedding_dim"), ()),
    "reverse_transformer_layers_per_block": (),
}


def _unet(config: ModelConfig) -> int:
    _require(config, _PLAIN_UNET)
    widths, layers = _widths(config), config.depth("layers_per_block", 2)
    down, up = config.items("down_block_types"), config.items("up_block_types")[::-1]
    key = "transformer_layers_per_block"
    depths = config.get(key) if isinstance(config.get(key), list) else [config.size(key, 1)] * len(widths)
    has_middle = config.assuming(mid_block_type=True).get("mid_block_type")
    is_even = len(down) == len(up) == len(depths) == len(widths)
    if not (is_even and has_middle and all(type(depth) is int for depth in depths)):
        raise UnknownArchitectureError(f"the blocks in {config.file} are not those of Stable Diffusion")
    first, time, text = widths[0], 4 * widths[0], config.size("cross_attention_dim", 1280)

    def transformer(level: int) -> int:
        width = widths[level]
        attentions = (4 * width + 2 * text) * width + 2 * linear(width, width)
        block = attentions + linear(width, 8 * width) + linear(4 * width, width) + 3 * 2 * width
        return 2 * width + 2 * linear(width, width) + int(depths[level]) * block

    total = _convolution(config.size("in_channels", 4), first) + _embedder(first, time)
    total += config.count("time_cond_proj_dim") * first
    if config.text("addition_embed_type"):
        total += _embedder(config.size("projection_class_embeddings_input_dim"), time)
    for level, width in enumerate(widths):
        above, below = widths[max(level - 1, 0)], widths[min(level + 1, len(widths) - 1)]
        total += _residual(above, width, time) + (layers - 1) * _residual(width, width, time)
        # On the way up, each block's input is concatenated with a skip connection.
        joined = [below + width, *[2 * width] * (layers - 1), width + above]
        total += sum(_residual(inputs, width, time) for inputs in joined)
        if "Attn" in down[level]:
            total += layers * transformer(level)
        if "Attn" in up[level]:
            total += (layers + 1) * transformer(level)
        if level > 0:  # an upsampler
            total += _convolution(width, width)
        if level < len(widths) - 1:  # a downsampler
            total += _convolution(width, width)
    middle = 2 * _residual(widths[-1], widths[-1], time) + transformer(-1)
    return total + middle + 2 * first + _convolution(first, config.size("out_channels", 4))


def _require(config: ModelConfig, allowed: Mapping[str, tuple[object, ...]]) -> None:
    for key, choices in allowed.items():
        value = config.get(key)
        items = value if isinstance(value, list) else [value]
        if value is not None and any(item not in choices for item in items):
            raise UnknownArchitectureError(f"the {key} in {config.file} is not known")


_CLASSES: Mapping[str, Callable[[ModelConfig], int]] = {
    "AutoencoderKL": _autoencoder,
    "FluxTransformer2DModel": _flux,
    "SD3Transformer2DModel": _sd3,
    "UNet2DConditionModel": _unet,
}
