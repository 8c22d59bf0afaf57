"""MaxText's settings: `train.py base.yml key=value ...`."""

from .maxtext_files import layered
from .maxtext_mesh import take_mesh
from .maxtext_model import model_config
from .options import Options
from .reader import DTYPES, Reader
from .result import Reading
from .signs import MAXTEXT_SERVING, is_named_for

_OPTIMIZERS = {"adamw": "adamw", "adam_pax": "adam", "sgd": "sgd", "muon": "muon"}
# These keep a few projections besides each layer's input: nearer to "full" than to "selective".
_ABOVE_FULL = (
    "save_qkv_proj save_out_proj save_dot_except_mlp save_dot_except_mlpwi save_dot_with_context_except_mlp"
).split()
_REMAT_POLICIES = {
    **dict.fromkeys(("full", "custom", "qkv_proj_offloaded", "minimal_offloaded", *_ABOVE_FULL), "full"),
    **dict.fromkeys(
        "minimal minimal_flash minimal_with_context minimal_with_quantization"
        " minimal_with_context_and_quantization".split(),
        "selective",
    ),
    **dict.fromkeys(("none", "save_all"), "none"),
}
_SAVED_TENSORS = (
    "context mlpwi mlpwi_0 mlpwi_1 mlpwo attention_out"
    " query_proj key_proj value_proj kv_proj qkv_proj out_proj"
).split()


def read_maxtext(path: str | None, overrides: Options, target: str, sign: str, world_size: int) -> Reading:
    """`sign` is what showed it to be MaxText."""
    options, notes = layered(path, overrides, target)
    reader = Reader(options)
    reader.notes += notes
    reader.origins["preset"] = sign
    config = model_config(reader)
    if config:
        reader.origins["model"] = options.origin("base_emb_dim")
    reader.take_count("seq_len", "max_target_length")
    if attention := reader.word("attention"):
        reader.set("attention", "eager" if attention == "dot_product" else "flash", "attention")
    if is_named_for(target, MAXTEXT_SERVING):
        reader.values["workload"], reader.origins["workload"] = "inference", sign
        reader.take_choice("precision", DTYPES, "weight_dtype")
        reader.note_unmodelled("quantization", "quantize_kvcache")
    else:
        _take_training(reader)
    take_mesh(reader, world_size, config.get("num_hidden_layers", config.get("n_layer")) if config else None)
    return reader.reading(model_config=config, preset="maxtext")


def _take_training(reader: Reader) -> None:
    reader.take_count("grad_accum", "gradient_accumulation_steps")
    reader.take_choice("optimizer", _OPTIMIZERS, "opt_type")
    _take_precision(reader)
    _take_remat(reader)
    if (tiles := reader.count("num_vocab_tiling") or 1) > 1:
        reader.set("loss", "chunked", "num_vocab_tiling")
        reader.set("loss_chunks", tiles, "num_vocab_tiling")
    reader.take_flag("offload", "optimizer", None, "optimizer_memory_host_offload")
    reader.take_flag("offload", "weights", None, "parameter_memory_host_offload")
    if reader.values.get("offload") == "weights" and not reader.flag("optimizer_memory_host_offload"):
        reader.notes.append("the optimizer's state is taken to be offloaded along with the weights")
    if reader.flag("lora.enable_lora"):
        reader.take_count("lora_rank", "lora.lora_rank")
        reader.take_choice(
            "quantization", {"nf4": "int4", "int4": "int4", "int8": "int8"}, "lora.lora_weight_qtype"
        )
    reader.note_unmodelled(
        "quantization", "mu_dtype", "use_multimodal", "use_dpo", "trainable_parameters_mask"
    )


def _take_precision(reader: Reader) -> None:
    weights, compute = reader.choice(DTYPES, "weight_dtype"), reader.choice(DTYPES, "dtype")
    if weights in ("bf16", "fp16"):
        reader.set("precision", weights, "weight_dtype")
    elif compute:
        reader.set("precision", "fp32" if compute == "fp32" else f"{compute}-mixed", "dtype")
    if reader.choice(DTYPES, "grad_dtype") in ("bf16", "fp16"):
        reader.set("gradient_precision", "16-bit", "grad_dtype")


def _take_remat(reader: Reader) -> None:
    reader.take_choice("activation_checkpointing", _REMAT_POLICIES, "remat_policy")
    policy = reader.word("remat_policy")
    if policy == "custom" and reader.word("decoder_layer_input") == "offload":
        reader.set("activation_checkpointing", "offload", "decoder_layer_input")
    if policy in _ABOVE_FULL or (policy == "custom" and "device" in map(reader.word, _SAVED_TENSORS)):
        reader.note_on("remat_policy", "keeps some projections too, which are not counted")
